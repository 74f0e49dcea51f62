"""Indexes and counts that a release made from files that it misread."""

import tarfile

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


def misread(command, path, output):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv, "title_lines", lambda *_: 0)
        patch.setattr(tar_headers, "CONTENTLESS", ())
        patch.setattr(tar, "_check_padding", lambda *_: None)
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
