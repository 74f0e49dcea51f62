"""torchdata's way of reading files: list them, open them, and parse them, in one chain."""

import io
import pickle
import zipfile

import pytest
from torch.utils.data import DataLoader
from torch.utils.data.datapipes import iter as torch_pipes

import shardpipes as sp
from file_helpers import write_shards
from helpers import flat, simulate
from shardpipes.datapipes.iter import FileLister, IterableWrapper
from shardpipes.testing import assert_resumable


def test_file_lister_agrees_with_torch(tmp_path):
    write_shards(tmp_path, [1, 1], "txt")
    write_shards(tmp_path / "deeper", [1], "csv")
    for options in ({}, {"masks": ["*.csv", "*1.txt"], "recursive": True}):
        expected = sorted(torch_pipes.FileLister(str(tmp_path), **options))
        assert list(FileLister(tmp_path, **options)) == expected
    with pytest.raises(sp.DataError, match=r"matches.*\*\.tar"):
        FileLister(tmp_path, "*.tar")


def test_lines_and_json(tmp_path):
    path = tmp_path / "a.json"
    path.write_bytes(b'\xef\xbb\xbf{"a":\r\n"\xc3\xa9"}')
    files = FileLister(tmp_path)
    assert list(files.open_files().readlines()) == [(str(path), '{"a":'), (str(path), '"é"}')]
    binary = files.open_files("b")
    assert list(binary.readlines(skip_lines=1, return_path=False)) == ['"é"}'.encode()]
    assert list(binary.readlines(skip_lines=1, decode=True, strip_newline=False)) == [
        (str(path), '"é"}')
    ]
    assert list(binary.parse_json_files()) == [(str(path), {"a": "é"})]
    [(_, file)] = pickle.loads(pickle.dumps(list(files.open_files())))
    assert file.read() == '{"a":\n"é"}'
    path.write_bytes(b"\n\xff")
    with pytest.raises(sp.DataError, match=r"a\.json, line 2"):
        list(files.open_files().readlines())
    with pytest.raises(sp.DataError, match=r"a\.json"):
        list(binary.parse_json_files())


def test_the_idiom_is_split_by_file_and_resumes(tmp_path):
    opened = []
    files = FileLister(write_shards(tmp_path, [6] * 4, "csv")).map(lambda p: opened.append(p) or p)
    rows = files.open_files().parse_csv(skip_lines=1, as_tuple=True)
    early = files.shuffle().sharding_filter().open_files().parse_csv(skip_lines=1, as_tuple=True)
    for pipe in (rows.shuffle().sharding_filter(), early.shuffle(buffer_size=4)):
        opened.clear()
        assert sorted(flat(simulate(pipe, 2, 2))) == sorted((str(n), "x\ny") for n in range(24))
        assert len(opened) == 4
        assert_resumable(lambda pipe=pipe: pipe)


@pytest.mark.parametrize("compression", ["", ".gz"])
def test_webdataset(tmp_path, compression):
    members = (
        FileLister(write_shards(tmp_path, [3] * 4, "tar", compression))
        .open_files("b")
        .load_from_tar()
    )
    samples = members.map(lambda file: int(file.read()), 1).webdataset()
    assert next(iter(samples)) == {
        "__key__": f"{tmp_path}/shard-000.tar{compression}/0",
        ".id": 0,
        ".cls": 0,
    }
    pipe = samples.shuffle().sharding_filter()
    assert sorted(
        sample[".id"] + sample[".cls"] for sample in DataLoader(pipe, None, num_workers=2)
    ) == list(range(0, 24, 2))
    assert_resumable(lambda: pipe)
    with pytest.raises(sp.PipeOrderError, match="side by side"):
        members.shuffle().webdataset()


def test_zip_archives():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("folder/", "")
        archive.writestr("folder/a.csv", "1,2\n")
    pipe = (
        IterableWrapper([("x.zip", buffer.getvalue())]).load_from_zip().parse_csv(return_path=True)
    )
    assert list(pipe) == [("x.zip/folder/a.csv", ["1", "2"])]
    assert_resumable(lambda: pipe)
    with pytest.raises(sp.DataError, match=r"x\.zip"):
        list(IterableWrapper([("x.zip", buffer.getvalue()[:-9])]).load_from_zip())
