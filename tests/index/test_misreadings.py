"""Indexes and counts that a release made from files that it misread."""

import tarfile
from contextlib import contextmanager

import pytest

import shardpipes as sp
from file_helpers import COMPRESSORS, count, index, tar_bytes
from shardpipes.formats import csv, tar, tar_headers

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
        for format in csv.Csv, tar.Tar:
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


def test_a_released_state_of_a_misread_archive_is_refused(tmp_path):
    (tmp_path / "a.tar").write_bytes(
        FOLDER.tobuf() + tar_bytes((f"{n}.a", b"x") for n in range(20))
    )
    state = {
        "format": 2,
        "seed": 0,
        "distribution": "shard",
        "data": "1 files of 31232 bytes #22d303c6ed85ade3, indexed",
        "pipe": "read_tar.sharding_filter.map",
        "epoch": 0,
        "position": 6,
        "steps": 3,
        "ranks": 1,
        "lanes": '{"ranks":1,"workers":1,"batch":2,"checksum":"7a0d5848b0525f11"}',
    }

    def resume():
        loader = sp.DataLoader(sp.read_tar(tmp_path / "a.tar").map(len), 2)
        loader.load_state_dict(state)
        next(iter(loader))

    with pytest.raises(sp.StateError, match=r"left out samples of .*a\.tar"):
        resume()
