"""Values come through reading, batching and collating unchanged, in any order of the rows."""

import csv
import json
from itertools import permutations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp

WAYS = {
    "loader": sp.DataLoader,
    "collate": lambda pipe, size: pipe.batch(size).collate(),
    "pad_collate": lambda pipe, size: pipe.batch(size).collate(sp.pad_collate),
    "columns": lambda pipe, size: pipe.batch(size).columns(),
}
NUMBER = st.integers(-(2**53), 2**53) | st.floats(allow_nan=False, allow_infinity=False)
ROW = st.fixed_dictionaries(
    {
        "id": st.integers(-(2**63), 2**63 - 1),
        "x": NUMBER,
        "flag": st.booleans(),
        "text": st.text('ab ,"é', min_size=1),
        "vector": st.lists(NUMBER, min_size=3, max_size=3),
    }
)
SCHEMA = pa.schema(
    {
        "id": "int64",
        "x": "float64",
        "flag": "bool",
        "text": "string",
        "vector": pa.list_(pa.float64()),
    }
)


def from_jsonl(rows, path):
    (path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return sp.read_jsonl(path / "a.jsonl")


def from_csv(rows, path):
    with (path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({name: json.dumps(value) for name, value in row.items()} for row in rows)
    cells = sp.read_csv(path / "a.csv")
    return cells.map(lambda row: {name: json.loads(cell) for name, cell in row.items()})


def from_parquet(rows, path):
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), path / "a.parquet")
    return sp.read_parquet(path / "a.parquet")


def rows_of(batches):
    for batch in batches:
        columns = (one if isinstance(one, list) else one.tolist() for one in batch.values())
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True))


@pytest.mark.parametrize("read", [from_jsonl, from_csv, from_parquet])
@settings(max_examples=15)
@given(rows=st.lists(ROW, min_size=1, max_size=5), size=st.integers(1, 5), seed=st.integers(0, 99))
def test_values_come_through_unchanged(tmp_path_factory, read, rows, size, seed):
    pipe = read(rows, tmp_path_factory.mktemp("values"))
    for way in WAYS.values():
        assert list(rows_of(way(pipe, size))) == rows
        shuffled = list(rows_of(way(pipe.shuffle(seed=seed), size)))
        assert len(shuffled) == len(rows)
        assert all(shuffled.count(row) == rows.count(row) for row in rows)


@given(st.lists(st.lists(NUMBER, max_size=4), min_size=1, max_size=4))
def test_padding_changes_no_value(lists):
    rows = [{"x": one} for one in lists]
    for batch in (
        sp.pad_collate(rows, lengths=True),
        *sp.source([rows]).columns(pad=0, lengths=True),
    ):
        assert [
            one[:n].tolist() for one, n in zip(batch["x"], batch["x_length"], strict=True)
        ] == lists


def collated(way, values):
    [batch] = WAYS[way](sp.source([{"x": value} for value in values]), len(values))
    return batch["x"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1700000001, 1700000002.5, True], torch.float64),
        ([[1700000001], [1700000002.5]], torch.float64),
        ([True, 2], torch.int64),
        ([1, 2**64 - 1], torch.uint64),
        ([2**63, 2**64 - 1], torch.uint64),
        ([[2**63], [2**64 - 1]], torch.uint64),
        ([np.uint64(2**60 + 1), -1], torch.int64),
        ([np.float32(0.5), 0], torch.float32),
        ([np.float32(0.1), 0.0], torch.float32),
        ([torch.ones(2), [0.0, 0.0]], torch.float32),
        ([torch.ones(1), [0.1]], torch.float64),
        ([np.array([50_000], "u2"), [-1]], torch.int64),
        ([np.float32(0.5), 0.1], torch.float64),
        ([torch.tensor(0.5), 1700000001], torch.float64),
        ([torch.ones(1), torch.tensor([0.1], dtype=torch.float64)], torch.float64),
        ([torch.ones(1), torch.tensor([1700000001])], torch.float64),
        ([np.array([1.5], ">f4"), np.array([2.5], ">f4")], torch.float32),
        ([np.arange(3)[::-1], [4, 5, 6]], torch.int64),
    ],
)
def test_the_dtype_holds_every_value_in_any_order(way, values, dtype):
    for order in permutations(values):
        batch = collated(way, order)
        wanted = [one.tolist() if hasattr(one, "tolist") else one for one in order]
        assert (batch.tolist(), batch.dtype) == (wanted, dtype)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("values", "cause"), [([2**53 + 1, 0.5], "would round"), ([2**63, -1], "64 bits")]
)
def test_values_that_no_dtype_holds_are_refused(way, values, cause):
    for order in permutations(values):
        with pytest.raises(sp.DataError, match=f"'x'.*{cause}"):
            collated(way, order)


def test_lists_that_came_from_float32_still_fit_a_float32_model():
    rows = [torch.rand(n, 3).tolist() for n in (2, 1)]
    for batch in (rows, [rows[0], torch.tensor(rows[1])]):
        assert torch.nn.Linear(3, 1)(sp.pad_collate(batch)).shape == (2, 2, 1)


@pytest.mark.parametrize("width", [2, 1 << 16])
def test_big_endian_arrays_are_batched(width):
    array = np.arange(2 * width, dtype=">i4").reshape(2, width)
    pipe = sp.from_arrays(x=array)
    for way in WAYS.values():
        [batch] = way(pipe, 2)
        assert np.array_equal(batch["x"].numpy(), array)
    assert [row["x"][1] for row in sp.DataLoader(pipe, None)] == [1, width + 1]
    assert np.array_equal(next(iter(sp.DataLoader(array, 2))), array)
    [table] = pipe.filter(bool).batch(2).columns("arrow")
    assert table["x"][0][1].as_py() == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", [*WAYS.values(), lambda pipe, size: sp.DataLoader(pipe, None)])
@pytest.mark.parametrize("size", [3, 1 << 18])
def test_no_tensor_is_made_of_read_only_memory(way, size):
    row = {"x": np.frombuffer(content := bytes(size), np.uint8)}
    was_on = torch.is_warn_always_enabled()
    torch.set_warn_always(True)  # Otherwise torch warns only once in a process.
    try:
        for batch in way(sp.source([row, row]), 2):
            batch["x"] += 1
    finally:
        torch.set_warn_always(was_on)
    assert not any(content)
