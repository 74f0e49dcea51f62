"""Listing, opening, parsing and saving files, as torchdata documents them."""

import csv
import gzip
import hashlib
import io
import os
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.utils.common import StreamWrapper

import shardpipes as sp
import shardpipes.datapipes as dp
from file_helpers import write_shards
from helpers import flat, simulate
from shardpipes.datapipes.iter import FileLister, FileOpener, IterableWrapper, IterDataPipe
from shardpipes.testing import assert_resumable


def holding(content, name="a"):
    return IterableWrapper([(name, content)])


def test_the_tutorial(tmp_path):
    (write_shards(tmp_path, [5, 5], "csv") / "notes.txt").write_text("no data")
    datapipe = dp.iter.FileLister([str(tmp_path)]).filter(filter_fn=lambda f: f.endswith(".csv"))
    datapipe = dp.iter.FileOpener(datapipe, mode="rt")
    datapipe = datapipe.parse_csv(delimiter=",")
    train, valid = datapipe.random_split(
        total_length=12, weights={"train": 0.5, "valid": 0.5}, seed=0
    )
    assert len(list(train)) == len(list(valid)) == 6
    assert sorted([*train, *valid]) == [[str(n), "x\ny"] for n in range(10)] + [["id", "t"]] * 2


def test_listing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b.txt", "a.txt", "c.csv", "deep/d.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(FileLister()) == ["./a.txt", "./b.txt", "./c.csv"]
    assert list(FileLister(["deep", "a.txt"], abspath=True)) == [
        str(tmp_path / name) for name in ("deep/d.txt", "a.txt")
    ]
    assert (len(FileLister()), len(FileLister(length=7))) == (3, 7)
    roots = IterableWrapper([".", "c.csv"])
    expected = ["./a.txt", "./b.txt", "./deep/d.txt"]
    assert list(roots.list_files("*.txt", recursive=True)) == expected
    assert list(FileLister(roots, masks=["*.txt"], recursive=True)) == expected
    assert len(roots.list_files(length=3)) == 3
    with pytest.raises(TypeError, match="no len"):
        len(roots.list_files())
    later = FileLister(IterableWrapper(["later"]))
    with pytest.raises(sp.DataError, match="later does not exist"):
        list(later)
    os.rename("deep", "later")
    assert list(later) == ["later/d.txt"]


def test_streams(tmp_path):
    (path := tmp_path / "a").write_bytes(b"ab\r\nc")
    assert list(FileOpener([str(path)]).read_from_stream()) == [(str(path), "ab\nc")]
    twice = FileOpener([path], "b").repeat(2)
    assert [data for _, data in dp.iter.StreamReader(twice, chunk=3)] == [b"ab\r", b"\nc"] * 2
    assert list(holding(io.StringIO("xy")).read_from_stream(1)) == [("a", "x"), ("a", "y")]
    assert list(holding(io.BytesIO()).read_from_stream()) == [("a", b"")]
    assert len(FileOpener([path], length=4)) == 4
    [(_, file)] = FileOpener([path])
    assert (next(iter(file)), next(file), list(file)) == ("ab\n", "c", [])
    [rows] = FileOpener([path]).map(lambda item: csv.reader(item[1]))
    assert list(rows) == [["ab"], ["c"]]
    wrapped = StreamWrapper(gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"7"))))
    assert list(IterableWrapper([("a.gz", wrapped)], False).parse_csv()) == [["7"]]
    with pytest.raises(TypeError, match=r"expected \(path, content\), as open_files yields"):
        list(IterableWrapper([str(path)]).readlines())


@pytest.mark.parametrize(
    "content", [b"a\r\n\nb\rc", b"a\r\n", b"\n\n", b"", b"x" * (1 << 20) + b"\r\ny"], ids=len
)
def test_lines_keep_their_ends(tmp_path, content):
    def lines(pipe):
        return list(pipe.readlines(strip_newline=False, return_path=False))

    (path := tmp_path / "a").write_bytes(content)
    assert lines(IterableWrapper([path]).open_files("b")) == content.splitlines(keepends=True)
    text = content.decode()
    assert lines(IterableWrapper([("a", io.StringIO(text, ""))])) == text.splitlines(keepends=True)
    with path.open() as file:
        assert lines(IterableWrapper([path]).open_files()) == list(file)


def test_lines_that_cannot_be_decoded():
    pipe = holding(b"top\ncaf\xe9\n")
    with pytest.raises(sp.DataError, match="a, line 2: byte 0xe9"):
        list(pipe.readlines(decode=True))
    for errors in ("ignore", "replace", "surrogateescape"):
        lines = dp.iter.LineReader(pipe, skip_lines=1, decode=True, errors=errors)
        assert list(lines) == [("a", b"caf\xe9".decode(errors=errors))]
    assert list(pipe.parse_csv(errors="ignore")) == [["top"], ["caf"]]
    assert list(pipe.parse_csv(encoding="cp1252", as_tuple=True)) == [("top",), ("café",)]
    with pytest.raises(ValueError, match="errors='skip' is no error handler"):
        pipe.readlines(errors="skip")


@pytest.mark.parametrize(
    "fmtparams",
    [
        {},
        {"dialect": "excel-tab"},
        {"delimiter": "§", "quotechar": "'"},
        {"doublequote": False, "escapechar": "\\"},
        {"quoting": csv.QUOTE_NONE, "escapechar": "\\"},
        {"quoting": csv.QUOTE_NONNUMERIC, "skipinitialspace": True, "strict": True},
    ],
)
def test_csv_reads_what_the_csv_module_wrote(fmtparams):
    rows = [["key", "item"], ["a,b\t§", 'it\'s "so"'], ["two\nlines", "x" * 200_000]]
    csv.writer(text := io.StringIO(), **fmtparams).writerows(rows)
    pipe = holding(b"\xef\xbb\xbf" + text.getvalue().encode())
    assert list(dp.iter.CSVParser(pipe, **fmtparams)) == rows
    assert list(dp.iter.CSVDictParser(pipe, return_path=True, **fmtparams)) == [
        ("a", {"key": key, "item": item}) for key, item in rows[1:]
    ]


def test_long_fields_leave_the_limit_of_the_csv_module_alone():
    limit = csv.field_size_limit()
    pipe = holding(b'x\n"%s"\n' % (b"y" * (limit + 1)))
    assert len(list(pipe.parse_csv())[1][0]) == limit + 1
    assert len(next(iter(pipe.parse_csv_as_dict()))["x"]) == limit + 1
    assert csv.field_size_limit() == limit


def test_check_hash_leaves_a_file_at_its_end_unless_it_rewinds(tmp_path):
    (path := tmp_path / "a.txt").write_text("hi")
    files = dp.iter.FileLister(str(tmp_path)).open_files("b")
    hashes = {str(path): "49f68a5c8493ec2c0bf489821c21fc3b"}
    for rewind, rest in ((True, b"hi"), (False, b"")):
        checked = files.check_hash(hashes, "md5", rewind)
        assert [file.read() for _, file in checked] == [rest]
        assert list(checked.readlines(return_path=False)) == [b"hi"]


def test_csv_headers_and_odd_rows():
    pipe = IterableWrapper([("a", b"title\nx,y\n1,2\n\n3\n"), ("b", b""), ("c", b"\nz\n4")])
    assert list(pipe.parse_csv(skip_lines=1))[:4] == [["x", "y"], ["1", "2"], [], ["3"]]
    assert list(pipe.parse_csv_as_dict(skip_lines=1, restval="-")) == [
        *({"x": "1", "y": "2"}, {"x": "3", "y": "-"}, {"z": "4"})
    ]
    named = holding(b"1,2").parse_csv_as_dict(fieldnames=["x"], restkey="rest")
    assert list(named) == [{"x": "1", "rest": ["2"]}]
    assert list(holding(b"\n\nx\n1\n").parse_csv_as_dict()) == [{"x": "1"}]
    assert list(holding(b"x\n1,\n").parse_csv_as_dict()) == [{"x": "1", None: [""]}]
    assert list(holding(b"x,,\n1,,\n").parse_csv_as_dict()) == [{"x": "1", "": ""}]
    for content, error, remedy in (
        (b"x\n1\n2,3\n", "line 3: the row has more fields", {"restkey": "rest"}),
        (b"x,x\n1,2\n", "names a column twice", {"fieldnames": ["x", "y"], "skip_lines": 1}),
        (b"x;y\n1;2\n", "Pass delimiter=';'", {"delimiter": ";"}),
    ):
        with pytest.raises(sp.DataError, match=error):
            list(holding(content).parse_csv_as_dict())
        assert len(list(holding(content).parse_csv_as_dict(**remedy))[-1]) == 2
    unnamed = holding(b"x,,\n1,2,3\n")
    with pytest.raises(sp.DataError, match="line 2: the row has more fields"):
        list(unnamed.parse_csv_as_dict())
    assert list(unnamed.parse_csv_as_dict(restkey="rest")) == [{"x": "1", "": "2", "rest": ["3"]}]
    with pytest.raises(TypeError, match="delimeter"):
        pipe.parse_csv(delimeter=";")


def test_the_advice_on_quotes_helps():
    pipe = IterableWrapper([("a", b'x,y\n1,"2\n3,4\n')])
    with pytest.raises(sp.DataError, match=r"a, line 2: a quote opens.*quoting=csv\.QUOTE_NONE"):
        list(pipe.parse_csv())
    assert list(pipe.parse_csv(quoting=csv.QUOTE_NONE)) == [["x", "y"], ["1", '"2'], ["3", "4"]]


def test_quotes_are_as_strict_as_asked():
    assert list(holding(b'"a" b,"c\nd').parse_csv(strict=False)) == [["a b", "c\nd"]]
    assert list(holding(b'"a" b,"c"').parse_csv()) == [["a b", "c"]]
    with pytest.raises(sp.DataError, match="line 1"):
        list(holding(b'"a" b').parse_csv(strict=True))
    with pytest.raises(sp.DataError, match="line 1: a quote opens"):
        list(holding(b'"x,y\n1,2\n').parse_csv_as_dict())


def test_blank_lines_are_left_out_on_request():
    pipe = holding(b'a;b\n\n ;\t;\r\n"";""\n"c\n\n";d\n;')
    assert len(list(pipe.parse_csv(delimiter=";"))) == 6
    rows = pipe.parse_csv(delimiter=";", skip_blank_lines=True)
    assert list(rows) == [["a", "b"], ["", ""], ["c\n\n", "d"]]


def test_json():
    parsed = dp.iter.JsonParser(holding(io.StringIO("[1.5]"), "a.json"), parse_float=str)
    assert (list(parsed), len(parsed)) == ([("a.json", ["1.5"])], 1)
    unpacked = holding(gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"7"))), "a.json.gz")
    assert list(unpacked.parse_json_files()) == [("a.json.gz", 7)]


def test_routed_decode():
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(png := io.BytesIO(), "png")
    files = {"a.txt": b"hi", "a.cls": b"0", "a.json": b"[]", "a.pickle": pickle.dumps(1)}
    pipe = IterableWrapper([(name, io.BytesIO(data)) for name, data in files.items()])
    assert [value for _, value in pipe.routed_decode()] == ["hi", 0, [], files["a.pickle"]]
    [(_, image)] = holding(png.getvalue(), "a.PNG").routed_decode()
    assert torch.equal(image, torch.tensor([[[0.0, 1.0]]] * 3))
    decoder = dp.iter.RoutedDecoder(pipe, lambda key, data: key, key_fn=len)
    decoder.add_handler(lambda key, data: data if key == 5 else None)
    assert ([value for _, value in decoder], len(decoder)) == ([b"hi", b"0", 6, 8], 4)
    with pytest.raises(sp.DataError, match=r"b\.cls can't be read"):
        list(holding(b"cat", "b.cls").routed_decode())


def test_paragraphs():
    lines = IterableWrapper([("a", "1"), ("a", "2"), ("b", "3"), ("b", ""), ("b", ""), ("b", "4")])
    assert list(lines.lines_to_paragraphs()) == [("a", "1\n2"), ("b", "3"), ("b", "4")]
    joined = dp.iter.ParagraphAggregator(lines, joiner=" ".join)
    assert next(iter(joined)) == ("a", "1 2")
    assert list(holding(b"\n1\n2\n\n").readlines().lines_to_paragraphs()) == [("a", b"1\n2")]
    for apart in (lines.shuffle(), lines.sharding_filter().map(tuple)):
        with pytest.raises(sp.PipeOrderError, match="lines of a file side by side"):
            apart.lines_to_paragraphs()
    doubled = lines.flatmap(lambda line: [line, line]).lines_to_paragraphs()
    assert sorted(flat(simulate(doubled, 1, 2))) == sorted(doubled)


class UserLines(IterDataPipe):
    """A user's version of `readlines`."""

    def __init__(self, files):
        self.files = files

    def __iter__(self):
        return ((path, line.strip()) for path, file in self.files for line in file)


class UserMembers(UserLines):
    """A user's stage that yields the members of samples."""

    def __iter__(self):
        for path, _ in self.files:
            yield from ((f"{path}/0.{extension}", extension) for extension in "ab")


CHAINS = {
    "dicts": (lambda files: files.parse_csv_as_dict(fieldnames=["line"]), 12),
    "chunks": (lambda files: files.read_from_stream(9), 8),
    "paragraphs": (lambda files: files.readlines().lines_to_paragraphs(), 8),
    "own paragraphs": (lambda files: UserLines(files).lines_to_paragraphs(), 8),
    "own samples": (lambda files: UserMembers(files).webdataset(), 4),
}


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:shardpipes.* FileLister...map...User")
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("lister", ["eager", "lazy", "braces"])
def test_the_promises_hold(tmp_path, name, lister):
    for n in range(4):
        (tmp_path / f"{n}.txt").write_text(f"\n{n}a\n{n}b\n\n{n}c\n\n\n")
    paths = {
        "eager": FileLister(tmp_path),
        "lazy": IterableWrapper([tmp_path]).list_files(),
        "braces": dp.iter.ShardExpander(IterableWrapper([f"{tmp_path}/{{0..3}}.txt"])),
    }[lister]
    chain, count = CHAINS[name]
    expected = sorted(map(repr, chain(paths.open_files())))
    assert len(expected) == count
    early = chain(paths.shuffle().sharding_filter().open_files())
    for pipe in (early, chain(paths.open_files()).shuffle().sharding_filter()):
        assert sorted(map(repr, flat(simulate(pipe, 2, 2)))) == expected
        report = sp.audit(pipe, world_size=2, num_workers=2, epochs=1)
        assert (report.lost, report.duplicated) == (0, 0)
        assert "Exact resume: yes" in " ".join(pipe.explain().split())
        assert_resumable(lambda pipe=pipe: pipe)


def test_real_workers(tmp_path):
    rows = FileLister(write_shards(tmp_path, [3] * 3, "csv", ".gz")).open_files("b").decompress()
    pipe = rows.parse_csv_as_dict().map(lambda row: int(row["id"])).shuffle().sharding_filter()
    assert sorted(DataLoader(pipe, None, num_workers=2)) == list(range(9))


def test_shard_expand():
    names = IterableWrapper(["a-{08..10}.tar", "b.tar"]).shard_expand()
    assert list(names) == ["a-08.tar", "a-09.tar", "a-10.tar", "b.tar"]


def test_check_hash(tmp_path):
    (path := tmp_path / "a").write_bytes(content := b"x\r\n")
    right = {path: hashlib.md5(content).hexdigest()}
    checked = FileOpener([str(path)]).check_hash(right, "md5")
    assert (list(checked.readlines(return_path=False)), len(checked)) == (["x"], 1)
    hashes = {"a": hashlib.sha256(content).hexdigest()}
    for data in (content, content.decode()):
        assert list(dp.iter.HashChecker(holding(data), hashes)) == [("a", data)]
    [(_, file)] = holding(io.BytesIO(content)).check_hash(hashes)
    assert file.read() == content
    with pytest.raises(RuntimeError, match=f"a has the sha256 hash .*, and not {hashes['a']}"):
        list(holding(b"y").check_hash(hashes))
    with pytest.raises(sp.DataError, match="no hash for b"):
        list(holding(content, "b").check_hash(hashes))
    with pytest.raises(ValueError, match="hash_type must be one of"):
        checked.check_hash(hashes, "crc")


def test_saving(tmp_path):
    items = IterableWrapper([("a", b"1"), ("b", "é"), ("c", io.BytesIO(b"3"))])
    saved = dp.iter.Saver(items, "wb", lambda name: tmp_path / "new" / name)
    assert len(saved) == 3
    assert list(saved) == [str(tmp_path / "new" / name) for name in "abc"]
    list(holding("2", tmp_path / "new/a").save_to_disk("a"))
    saved = {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()}
    assert saved == {"a": b"12", "b": "é".encode(), "c": b"3"}
    with pytest.raises(ValueError, match="not a local path"):
        list(holding(b"", "memory://a").save_to_disk())


def test_a_saved_file_is_whole_or_not_there(tmp_path):
    (path := tmp_path / "a").write_text("old")

    def chunks():
        yield b"new" * 10_000
        assert (list(FileLister(tmp_path)), path.read_text()) == ([str(path)], "old")
        raise KeyError

    with pytest.raises(KeyError):
        list(IterableWrapper([path]).map(lambda target: (target, chunks())).save_to_disk("wb"))
    assert (os.listdir(tmp_path), path.read_text()) == (["a"], "old")


@pytest.mark.parametrize(
    ("name", "counterpart"),
    [
        *((name, "open_files_by_fsspec") for name in ("AISFileLister", "AISFileLoader")),
        ("GDriveReader", "open_files_by_fsspec"),
        ("HuggingFaceHubReader", "load_dataset"),
        *((name, "sp.read_parquet") for name in ("DataFrameMaker", "ParquetDataFrameLoader")),
    ],
)
def test_what_is_missing_names_its_counterpart(name, counterpart):
    with pytest.raises(NotImplementedError, match=f"{name} needs.*{counterpart}"):
        getattr(dp.iter, name)(IterableWrapper([]), url="x")
