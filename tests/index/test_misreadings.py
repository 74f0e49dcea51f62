"""Indexes and counts that a release made from files that it misread."""

import json
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import shardpipes as sp
from file_helpers import COMPRESSORS, count, index, tar_bytes
from servers import http_server
from shardpipes.formats import csv, lines, tar, tar_headers
from shardpipes.index.folder import StoredOffsets

STATES = Path(__file__).parents[1] / "fixtures/misread_states.json"  # saved by 0.1.0
MEMBERS = tar_bytes((f"{n}.a", b"x") for n in range(100))
FOLDER = tarfile.TarInfo("d")
FOLDER.type, FOLDER.size = tarfile.DIRTYPE, 4096
CASES = {
    "title": ("a.csv", sp.read_csv, b"Sales,,\n,,\na,b,c\n1,2,3\n", "title"),
    "folder": ("a.tar", sp.read_tar, MEMBERS[:2048] + FOLDER.tobuf() + MEMBERS[2048:], "folder"),
    "zeros": ("a.tar", sp.read_tar, MEMBERS[:2048].ljust(len(MEMBERS), b"\0"), "zeros"),
    "all zeros": ("a.tar", sp.read_tar, bytes(len(MEMBERS)), "zeros"),
}


@contextmanager
def as_released():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv, "title_lines", lambda *_: 0)
        patch.setattr(tar_headers, "CONTENTLESS", ())
        patch.setattr(tar, "_check_padding", lambda *_: None)
        for format in lines.Lines, tar.Tar:
            patch.setattr(format, "scan_version", 1)
        yield


def misread(command, path, output):
    with as_released():
        return command(path, output, *["--jobs=1"] * (command is index))


@pytest.mark.parametrize("compression", ["", ".gz"])
@pytest.mark.parametrize(("name", "read", "data", "cause"), CASES.values(), ids=CASES)
def test_they_are_refused(tmp_path, compression, name, read, data, cause):
    (path := tmp_path / (name + compression)).write_bytes(COMPRESSORS[compression](data))
    with pytest.raises(sp.DataError, match=r"Delete the index|zeros" if compression else cause):
        list(read(path, index=misread(index, path, tmp_path / "index")))
    with pytest.raises(sp.DataError, match=r"shardpipes count|zeros"):
        list(read(path, counts=misread(count, path, tmp_path / "counts.json")))
    if cause != "zeros":
        assert list(read(path, index=index(path, tmp_path / "new"))) == list(read(path))


@pytest.mark.parametrize("case", ["title", "folder"])
def test_the_automatic_index_is_built_again(tmp_path, case):
    name, read, data, _ = CASES[case]
    (path := tmp_path / name).write_bytes(data)
    with as_released():
        assert len(read(path)) == {"title": 2, "folder": 96}[case]
    assert len(read(path)) == {"title": 1, "folder": 100}[case]


def test_an_index_of_text_that_ends_in_zeros_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_bytes(b"a\n1\n2345")
    folder = misread(index, path, tmp_path / "index")
    monkeypatch.setattr(StoredOffsets, "trusts", lambda *_: True)
    path.write_bytes(b"a\n1\n2\0\0\0")
    with pytest.raises(sp.DataError, match="ends in zeros"):
        list(sp.read_lines(path, index=folder).shuffle())


def test_only_a_released_index_is_examined(tmp_path):
    members = tar_bytes([("a.x", b"1"), ("README", bytes(2000)), ("b.x", b"2")])
    (path := tmp_path / "a.tar").write_bytes(members)
    folders = index(path, tmp_path / "new"), misread(index, path, tmp_path / "old")
    index(path, folders[1])  # a rerun keeps the released packs
    requests = []
    for folder in folders:
        with http_server(tmp_path) as served:
            assert len(list(sp.read_tar(f"{served.url}/a.tar", index=folder, cache_limit=0))) == 2
            requests.append(len(served.requests))
    assert requests == [3, 5]


@pytest.mark.parametrize("place", ["local", "remote"])
@pytest.mark.parametrize(
    ("name", "read", "data", "cause"),
    [
        ("a.tar", sp.read_tar, FOLDER.tobuf() + MEMBERS, "left out samples of"),
        ("a.csv", sp.read_csv, b"Sales\nin 2024\n\na;b\n1;2\n", "took the title of"),
    ],
    ids=["tar", "csv"],
)
def test_a_released_state_of_a_misread_file_is_refused(tmp_path, place, name, read, data, cause):
    (tmp_path / name).write_bytes(data)
    with http_server(tmp_path) as served:
        path = f"{served.url if place == 'remote' else tmp_path}/{name}"
        loader = sp.DataLoader(read(path).map(len), 2)

        def resume():
            loader.load_state_dict(json.loads(STATES.read_text())[f"{place} {name}"])
            next(iter(loader))

        with pytest.raises(sp.StateError, match=f"{cause} .*{name}"):
            resume()
