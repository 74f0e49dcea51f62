"""What is in the shards, and who can read it."""

import datetime
import json
import math
import os
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from writing_helpers import SUFFIXES, contents, drafts, numbers, reader, row, rows

import shardpipes as sp
from shardpipes.writing import parquet


def written(folder, samples, suffix, **options):
    return sp.write(sp.source(samples), f"{folder}/{{}}{suffix}", **options)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_shards_are_full_in_order_and_within_max_bytes(tmp_path, suffix):
    pipe = rows(300 if suffix == ".tar" else 3000).shuffle(seed=3)
    paths = sp.write(pipe, tmp_path / f"new/train-{{:05}}{suffix}", max_bytes=40_000)
    assert paths == [f"{tmp_path}/new/train-{n:05}{suffix}" for n in range(len(paths))]
    sizes = list(map(os.path.getsize, paths))
    assert len(sizes) > 3
    assert 36_000 < min(sizes[:-1]) <= max(sizes) <= 40_000
    assert numbers(tmp_path / "new", suffix) == [sample["cls"] for sample in pipe]
    assert drafts(tmp_path) == []


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=12)
@given(
    st.lists(st.sampled_from([0, 3, 200, 3000, 20_000]), max_size=25),
    st.integers(1, 30_000),
    st.booleans(),
    st.sampled_from([0, 1, 7]),
)
def test_any_sizes_come_back_and_only_a_lone_sample_is_too_large(suffix, sizes, most, dense, batch):
    random = np.random.default_rng(0)
    texts = [random.bytes(size).hex() if dense else "é" * size for size in sizes]
    samples = [{"txt": text, "cls": n} for n, text in enumerate(texts)]
    pipe = sp.source(samples)
    pipe = pipe.batch(batch).map(pa.RecordBatch.from_pylist) if batch else pipe
    read = {".tar": lambda path: sp.read_tar(path).decode(), ".parquet": sp.read_parquet}
    with tempfile.TemporaryDirectory() as folder:
        paths = sp.write(pipe, f"{folder}/{{}}{suffix}", max_bytes=most)
        shards = [list(read.get(suffix, sp.read_jsonl)(path)) for path in paths]
        for path, shard in zip(paths, shards, strict=True):
            assert len(shard) == 1 or (shard and os.path.getsize(path) <= most)
    assert [(one["cls"], one["txt"]) for shard in shards for one in shard] == list(enumerate(texts))


@pytest.mark.parametrize("batch", [500, 200_000])
def test_parquet_shards_of_many_row_groups(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 400_000)
    table = pa.table({"n": np.arange(400_000), "x": np.random.default_rng(0).random(400_000)})
    paths = written(tmp_path, table.to_batches(batch), ".parquet", max_bytes=3_000_000)
    assert pa.concat_tables(map(pq.read_table, paths)) == table
    assert 2_700_000 < os.path.getsize(paths[0]) <= 3_000_000
    assert 4 <= pq.read_metadata(paths[0]).num_row_groups <= 9


def test_pyarrow_and_hugging_face_read_them(tmp_path):
    datasets = pytest.importorskip("datasets")
    expected = list(rows(200))
    for suffix in SUFFIXES:
        folder = tmp_path / suffix.replace(".", "_")
        paths = sp.write(rows(200), folder / f"train-{{:05}}{suffix}", max_bytes=12_000)
        if suffix == ".parquet":
            assert pq.read_table(folder).to_pylist() == expected
        elif suffix != ".tar":
            assert pa.concat_tables(map(pyarrow.json.read_json, paths)).to_pylist() == expected
        if suffix != ".jsonl.zst":  # for which it needs a package of its own
            loaded = datasets.load_dataset(
                str(folder), split="train", streaming=True, cache_dir=str(tmp_path / "cache")
            )
            assert [{"cls": one["cls"], "txt": one["txt"]} for one in loaded] == expected


def test_webdataset_reads_them(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    image = torch.arange(24, dtype=torch.uint8).reshape(3, 2, 4)
    pipe = rows(20).map(lambda row: row | {"png": image, "npy": image[0], "json": row})
    paths = sp.write(pipe, tmp_path / "{}.tar", max_bytes=30_000)
    samples = webdataset.WebDataset(paths, shardshuffle=False).decode("rgb8")
    for n, one in zip(range(20), samples, strict=True):
        assert {"cls": one["cls"], "txt": one["txt"]} == one["json"] == row(n)
        assert one["png"].transpose(2, 0, 1).tolist() == image.tolist()
        assert one["npy"].tolist() == image[0].tolist()


@pytest.mark.parametrize("format", ["arrow", "numpy", "torch"])
def test_batches_of_columns_are_written_as_their_rows(tmp_path, format):
    table = pa.table(
        {
            "n": np.arange(50, dtype=np.int16),
            "text": list(map(str, range(50))),
            "grid": pa.array([[[n, 0.5]] * 3 for n in range(50)], pa.list_(pa.list_(pa.float32()))),
            "meta": [{"even": n % 2 == 0, "name": "a"} for n in range(50)],
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    pipe = sp.read_parquet(tmp_path / "in.parquet").batch(8).columns(format).map(lambda one: one)
    pipe = pipe.filter(len).header(99).prefetch(2)
    assert pq.read_table(*sp.write(pipe, tmp_path / "out/{}.parquet")) == table
    assert list(sp.read_jsonl(sp.write(pipe, tmp_path / "out/{}.jsonl"))) == table.to_pylist()


@pytest.mark.parametrize("wrap", [dict, pa.record_batch])
def test_a_batch_may_use_its_buffer_again(tmp_path, wrap):
    buffer = np.zeros(2, np.int64)

    def doubled(batch):
        return wrap({"n": np.multiply(batch["cls"], 2, out=buffer)})

    [path] = sp.write(rows(6).batch(2).columns("numpy").map(doubled), tmp_path / "{}.parquet")
    assert pq.read_table(path)["n"].to_pylist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({"a": [1, 2], "b": [1]}, "one length.*'a': 2, 'b': 1"),
        ({"a": [1, 2], "b": "xy"}, "'b' must be a list or an array"),
        ({"a": torch.tensor(1)}, "'a' must be a list or an array"),
        (pa.table([[1], [2]], ["a", "a"]), "distinct names"),
    ],
)
def test_a_batch_that_has_no_rows_to_tell_is_refused(tmp_path, suffix, batch, cause):
    with pytest.raises(sp.DataError, match=cause):
        sp.write(rows(2).batch(2).columns().map(lambda _: batch), tmp_path / f"{{}}{suffix}")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_collated_batches_are_refused_and_what_is_made_of_them_is_not(tmp_path, suffix):
    batches = rows(4).batch(2).collate()
    for pipe in (batches, batches.map(lambda batch: {"x": batch["cls"] * 2, "model": "a"})):
        with pytest.raises(sp.DataError, match=r"use \.columns\(\) in place of \.collate"):
            sp.write(pipe, tmp_path / f"a{{}}{suffix}")
    sums = batches.map(lambda batch: {"sum": batch["cls"].sum()})
    paths = sp.write(sums, tmp_path / f"a{{}}{suffix}")
    assert list(reader(paths, suffix)) == [{"sum": 1}, {"sum": 5}]
    tables = rows(4).batch(2).collate(pa.Table.from_pylist)
    assert numbers(sp.write(tables, tmp_path / f"b{{}}{suffix}"), suffix) == [0, 1, 2, 3]


def test_other_dicts_of_arrays_are_samples(tmp_path):
    paths = sp.write(rows(4).batch(2).map(torch.utils.data.default_collate), tmp_path / "a{}.jsonl")
    assert [one["cls"] for one in sp.read_jsonl(paths)] == [[0, 1], [2, 3]]
    pipe = rows(4).batch(2).columns().flatmap(lambda batch: [batch])
    assert len(sp.read_jsonl(sp.write(pipe, tmp_path / "b{}.jsonl"))) == 2
    pipe = rows(4).batch(2).columns().batch(2).map(lambda pair: pair[0])
    assert len(sp.read_jsonl(sp.write(pipe, tmp_path / "c{}.jsonl"))) == 1


def test_json_values(tmp_path):
    sample = {
        "tensor": torch.tensor([[1.5, 2]], dtype=torch.bfloat16, requires_grad=True),
        "array": np.arange(2, dtype=np.uint8),
        "scalars": (np.float32(0.5), torch.tensor(3), np.bool_(True), 10**30),
        "times": [datetime.date(2020, 1, 2), np.datetime64("2020-01-02T00:00:00.000000001")],
        "never": np.array(["NaT"], "M8[s]"),
        "text": "a\n\r\u2028é",
    }
    others = ["\ud800", [1], None, math.inf]
    [path] = written(tmp_path, [sample, *others, math.nan], ".jsonl")
    first, *rest, last = sp.read_jsonl(path)
    assert first == sample | {
        "tensor": [[1.5, 2.0]],
        "array": [0, 1],
        "scalars": [0.5, 3, True, 10**30],
        "times": ["2020-01-02", "2020-01-02T00:00:00.000000001"],
        "never": [None],
    }
    assert (rest, math.isnan(last)) == (others, True)


def test_parquet_keeps_dtypes_and_fields_that_come_later(tmp_path):
    buffer = np.zeros(2, np.int16)

    def samples():
        for n in range(5):
            buffer[:] = n
            sample = {"reused": buffer, "grid": torch.full((1, 2), n / 2), "id": torch.tensor(n)}
            yield sample | {"mixed": n / 2 if n else 0, "turns": [{"role": "a"}]} | late(n)

    def late(n):
        return {"late": b"x", "turns": [{"role": "b", "tool": np.int8(1)}]} if n == 4 else {}

    table = pq.read_table(*written(tmp_path, samples, ".parquet"))
    assert table.schema.types[:4] == [
        *(pa.list_(pa.int16()), pa.list_(pa.list_(pa.float32())), pa.int64(), pa.float64())
    ]
    assert table.to_pylist() == [
        {"reused": [n, n], "grid": [[n / 2] * 2], "id": n, "mixed": n / 2, "late": None}
        | {"turns": [{"role": "a", "tool": None}]}
        | late(n)
        for n in range(5)
    ]


@pytest.mark.parametrize(
    ("early", "late", "kind"),
    [
        ({"x": 1}, {"x": 1.5}, pa.float32()),
        ({"x": None}, {"x": "a"}, pa.string()),
        ({}, {"x": 1}, pa.int8()),
        ({"x": []}, {"x": [1]}, pa.list_(pa.int32())),
        ({"x": {"a": 1}}, {"x": {"a": 1, "b": 2}}, pa.struct({"a": pa.int8(), "b": pa.int8()})),
    ],
)
def test_a_type_that_comes_too_late_is_refused_until_a_schema_is_given(tmp_path, early, late, kind):
    samples = [row(n) | (early if n < 299 else late) for n in range(300)]
    with pytest.raises(sp.DataError, match=r"field 'x'.*schema="):
        written(tmp_path / "a", samples, ".parquet", max_bytes=9000)
    schema = pa.schema({"cls": pa.int16(), "txt": pa.string(), "x": kind})
    written(tmp_path / "b", samples, ".parquet", max_bytes=9000, schema=schema)
    table = pq.read_table(tmp_path / "b")
    assert (table.schema, len(table), table.to_pylist()[-1]) == (schema, 300, samples[-1])


@pytest.mark.parametrize("number", [pa.int8(), pa.uint64()])
@pytest.mark.parametrize("value", [[{"a": 1, "b": 2}], [{"a": -300}], [{"a": 1.5}]])
def test_a_stated_schema_loses_no_field_and_no_number(tmp_path, number, value):
    schema = pa.schema({"x": pa.list_(pa.struct({"a": number}))})
    with pytest.raises(sp.DataError, match="field 'x'"):
        written(tmp_path, [{"x": value}], ".parquet", schema=schema)


def test_rows_of_parquet_are_written_in_its_schema(tmp_path):
    table = pa.table(
        {
            "hash": pa.array([2**63 + 1, None], pa.uint64()),
            "tags": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
            "times": pa.array([[1, None], None], pa.list_(pa.timestamp("ns", "UTC"))),
        },
        metadata={"huggingface": "{}"},
    )
    [path] = written(tmp_path, table.to_pylist(), ".parquet", schema=table.schema)
    assert pq.read_table(path) == table
    assert pq.read_schema(path).metadata == table.schema.metadata


NOON = datetime.datetime(2020, 1, 2, 12)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([0, torch.tensor(0.5).half()], "a fraction"),
        ([np.array([0.5], np.float16), [0]], "a fraction"),
        ([0.5, np.uint64(2**64 - 1)], "so large a uint64"),
        ([NOON.date(), NOON], "they mix"),
        ([NOON, 5], "they mix"),
        ([NOON, NOON.replace(tzinfo=datetime.UTC)], "they mix"),
        ([datetime.time(12, tzinfo=datetime.UTC)], "time zone"),
        (pa.array([1], pa.timestamp("ns")).to_pylist(), "hold the nanoseconds"),
    ],
)
def test_values_that_arrow_would_change_are_refused(tmp_path, values, cause):
    with pytest.raises(sp.DataError, match=f"field 'x'.*{cause}"):
        written(tmp_path, [{"x": {"values": values}}], ".parquet")


def test_parquet_copies_bytes_that_are_used_again(tmp_path):
    def samples():
        buffer, seen = bytearray(1), set()
        for n in range(5):
            buffer[0] = n
            seen.add(n)
            yield {"array": buffer, "view": memoryview(buffer), "seen": seen}

    assert list(sp.read_parquet(written(tmp_path, samples, ".parquet"))) == [
        {"array": bytes([n]), "view": bytes([n]), "seen": [*range(n + 1)]} for n in range(5)
    ]


@pytest.mark.parametrize("batched", [False, True])
def test_parquet_keeps_numpy_texts_and_days(tmp_path, batched):
    sample = {"text": "a\0b", "bytes": b"a\0b", "day": NOON.date()}
    columns = {name: np.array([one]) for name, one in sample.items()}
    columns["day"] = columns["day"].astype("M8[D]")
    item = columns if batched else {name: one[0] for name, one in columns.items()}
    pipe = (rows(1).batch(1).columns() if batched else rows(1)).map(lambda _: item)
    assert list(sp.read_parquet(sp.write(pipe, tmp_path / "{}.parquet"))) == [sample]


def test_all_ranks_write_the_schema_of_the_first(tmp_path):
    samples = sp.source([{"x": 0.5, "y": "a"}, {"y": None, "x": 1}])
    for rank in range(2):
        [path] = sp.write(samples.sharding_filter(rank=rank, world_size=2), tmp_path / "{}.parquet")
        assert pq.read_schema(path) == pa.schema({"x": pa.float64(), "y": pa.string()})


def test_tar_members_decode_to_what_was_written(tmp_path):
    image = torch.arange(3 * 8 * 16, dtype=torch.int16).reshape(3, 8, 16).div(2).byte()
    wave = torch.linspace(-0.5, 0.5, 64).reshape(2, 32)
    exact = {"__key__": "déjà/" + "long" * 40, "cls": 3, "txt": "é", "a.json.gz": {"b": [1]}}
    exact |= {"bin": b"\0", "pkl": b"raw"}
    lossless = dict.fromkeys(("png", "bmp", "tiff", "webp", "ppm"), image) | {"pgm": image[:1]}
    media = {"jpg": image, "wav": (wave, 8000), "flac": (wave.numpy(), 8000), "npy": wave}
    [path] = written(tmp_path, [exact | lossless | media | {"__url__": "x"}], ".tar")
    [back] = sp.read_tar(path).decode()
    assert {name: back[name] for name in exact} == exact
    assert all(torch.equal(back[name], value) for name, value in lossless.items())
    assert (back["jpg"].float() - image).abs().max() < 8
    assert (back["wav"][0].tolist(), back["wav"][1]) == (wave.tolist(), 8000)
    assert torch.allclose(back["flac"][0], wave, atol=1e-6)
    assert (back["npy"].dtype, back["npy"].tolist()) == (np.float32, wave.tolist())
    with tarfile.open(path) as archive:
        assert len(archive.getnames()) == len(back) - 1
    [copy] = sp.write(sp.read_tar(path), tmp_path / "copy-{}.tar")
    assert Path(copy).read_bytes() == Path(path).read_bytes()


def test_a_tar_takes_its_keys_from_a_column(tmp_path):
    pipe = rows(3).batch(2).columns().map(lambda batch: batch | {"__key__": batch["cls"] + 7})
    samples = sp.read_tar(sp.write(pipe, tmp_path / "{}.tar")).decode()
    assert list(samples) == [row(n) | {"__key__": str(n + 7)} for n in range(3)]


def test_samples_without_a_key_are_numbered_apart(tmp_path):
    sp.write(rows(30), tmp_path / "{}.tar", num_workers=2, max_bytes=9000)
    keys = {one["__key__"]: int(one["cls"]) for one in sp.read_tar(tmp_path)}
    assert keys == {f"{n:09}": n for n in range(30)}


@pytest.mark.parametrize(
    ("suffix", "bad", "cause"),
    [
        (".jsonl", {"image": b"x"}, "field 'image'.*bytes"),
        (".jsonl", {"wait": np.timedelta64(1, "ns")}, "field 'wait'.*timedelta"),
        (".parquet", [{"cls": 1}], "unbatch"),
        (".parquet", {}, "no field"),
        (".parquet", {1: 2}, "field 1 must have a str"),
        (".parquet", {"cls": "one"}, "cls"),
        (".parquet", {"cls": object()}, "field 'cls'.*Convert them"),
        (".parquet", {"empty": {}}, "'empty'"),
        (".tar", 7, "not a dict"),
        (".tar", {"__key__": "b"}, "no field"),
        (".tar", {"__key__": "a", "txt": ""}, "earlier sample has the __key__ 'a'"),
        (".tar", {"__key__": None, "txt": ""}, "must be a str"),
        (".tar", {"txt": "", "TXT": ""}, "only in case"),
        (".tar", {"caption": "a"}, "'caption.txt'"),
        (".tar", {"cls": 1.5}, "field 'cls'"),
        (".tar", {"png": np.zeros((8, 8, 3), np.uint8)}, "channels x height"),
        (".tar", {"bmp": np.zeros((4, 8, 8), np.uint8)}, "lose its fourth channel"),
        (".tar", {"jpg": {"bytes": b"", "path": None}}, "give only the bytes"),
        (".tar", {"txt": None}, "'txt', a NoneType"),
        (".tar", {"wav": (np.zeros((99, 2)), 8000)}, r"channels x frames.*\(99, 2\)"),
        (".jsonl", {"x": np.ma.array([1], mask=[True])}, "lose its mask"),
        (".tar", {"a/b": b""}, "member's name"),
        *(
            (".tar", {"__key__": key, "txt": ""}, "member's name")
            for key in ("a.b", "", "a/", "../a", "/a", "a/../../b", "__meta__/a", "a\0")
        ),
    ],
)
def test_a_sample_that_would_be_lost_or_changed_is_refused(tmp_path, suffix, bad, cause):
    with pytest.raises(sp.DataError, match=f"stopped at sample 1: .*{cause}"):
        written(tmp_path, [{"__key__": "a", "cls": 0}, bad], suffix)
    assert (contents(tmp_path), drafts(tmp_path)) == ({}, [])


@pytest.mark.parametrize(
    ("pattern", "options", "cause"),
    [
        ("all.jsonl", {}, "one {} for the shard's number"),
        ("{}/a.jsonl", {}, "one {} for"),
        ("{}-{}.jsonl", {}, "one {} for"),
        ("{0.real}.jsonl", {}, "one {} for"),
        ("{:/>5}.jsonl", {}, "one {} for"),
        (".{}.jsonl", {}, "hidden"),
        ("{}.csv", {}, "must end in one of"),
        ("http://127.0.0.1:1/{}.jsonl", {}, "HTTP is read-only"),
        ("hf://datasets/me/data/{}.jsonl", {}, "a commit of every change"),
        ("memory://{}.jsonl", {}, "needs a folder"),
        ("memory://folder/{}.jsonl?key=1", {}, "with a query"),
        ("memory://folder/{}.jsonl", {"num_workers": 1}, "pass num_workers=0"),
        ("{}.jsonl", {"max_bytes": 0}, "max_bytes"),
        ("{}.jsonl", {"schema": pa.schema([])}, "schema= means nothing"),
    ],
)
def test_bad_arguments_touch_nothing(tmp_path, monkeypatch, pattern, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=cause):
        sp.write(rows(2), pattern, **options)
    assert os.listdir() == []


def test_progress_is_shown_with_its_total(tmp_path, capsys):
    [path] = sp.write(rows(37), tmp_path / "{}.jsonl")
    assert "37/37" in capsys.readouterr().err
    assert list(map(json.loads, Path(path).read_text().splitlines())) == list(rows(37))
