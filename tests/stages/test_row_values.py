"""The values that `batch_by`, `expand` and `windows` plan from."""

import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardpipes as sp
from shardpipes.core.run import Run
from shardpipes.stages import row_values
from shardpipes.stages.row_values import RowValues, source_rows

NUMBERS = [3, 0, 300, 7, 7, 1, 2]
NAMES = list("aaabbab")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(row_values, "_AT_ONCE", 2)


def values_of(given, pipe):
    return RowValues("lengths", given, pipe._graph)


def stored(kind, folder, **columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if kind == "parquet":
        pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=3)
        return sp.read_parquet(folder / "a.parquet")
    if kind == "jsonl":
        (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return sp.read_jsonl(folder / "a.jsonl")
    if kind == "datasets":
        table = pytest.importorskip("datasets").Dataset.from_list(rows[::-1])
        return sp.source(table.select(range(len(rows))[::-1]).with_transform(pytest.fail))
    if kind == "arrays":
        return sp.from_arrays(**columns)
    return sp.source([SimpleNamespace(**row) for row in rows] if kind == "objects" else rows)


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "datasets", "arrays", "dicts", "objects"])
def test_a_field_of_each_source(kind, tmp_path):
    pipe = stored(kind, tmp_path, n=NUMBERS, name=NAMES).shuffle().map(pytest.fail)
    numbers = values_of("n", pipe).numbers
    assert (numbers.tolist(), numbers.dtype) == (NUMBERS, np.uint16)
    assert values_of("name", pipe).run_edges.tolist() == [0, 3, 5, 6, 7]
    assert values_of("n", pipe).run_edges.tolist() == [0, 1, 2, 3, 5, 6, 7]


def test_a_parquet_column_follows_filters_and_need_not_be_selected(tmp_path):
    stored("parquet", tmp_path, n=NUMBERS, name=NAMES)
    pipe = sp.read_parquet(tmp_path, columns=["name"], filters=[("name", "==", "b")])
    assert values_of("n", pipe).numbers.tolist() == [7, 7, 2]


@pytest.mark.parametrize("numbers", [NUMBERS, [0.5, 1, 2, 3, 70000, 5, 6]])
def test_the_fingerprint_depends_on_the_values_and_not_on_their_type(numbers):
    def fingerprint(given):
        values = values_of(given, sp.source(range(7)))
        assert values.numbers.tolist() == [float(value) for value in given]
        return values.fingerprint(values.numbers)

    tensor = torch.tensor(numbers)
    forms = numbers, tuple(numbers), np.array(numbers, ">f8"), tensor, list(tensor)
    assert len(set(map(fingerprint, forms))) == 1
    assert fingerprint(numbers[::-1]) != fingerprint(numbers)


def test_doubles_are_not_copied():
    given = np.array([1, 2, 0.1])
    assert values_of(given, sp.source(range(3))).numbers is given
    assert values_of(given.tolist(), sp.source(range(3))).numbers.tolist() == [1, 2, 0.1]
    assert values_of(given.round(), sp.source(range(3))).numbers.dtype == np.uint8


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf"), None])
@pytest.mark.parametrize(
    ("kind", "place"),
    [("parquet", r"row 4 of .*a\.parquet"), ("jsonl", "record 4 of"), ("dicts", "index 4")],
)
def test_a_bad_value_names_its_sample(kind, place, bad, tmp_path):
    pipe = stored(kind, tmp_path, n=[1, 2, 3, 4, bad, 5])
    with pytest.raises(sp.DataError, match=f"lengths='n' has .* for {place}"):
        _ = values_of("n", pipe).numbers


def test_other_mistakes():
    pipe = sp.source([{"a": 1}, {"a": "2"}, {"a": None}])
    with pytest.raises(sp.DataError, match="has '2' for index 1 of source, which is not a number"):
        _ = values_of("a", pipe).numbers
    with pytest.raises(sp.DataError, match="has None for index 2"):
        _ = values_of("a", pipe).run_edges
    with pytest.raises(sp.DataError, match=r"index 0 of source has no field 'b'; it has \['a'\]"):
        _ = values_of("b", pipe).numbers
    with pytest.raises(sp.DataError, match=r"2 values, but source has 3 samples, so index 2"):
        _ = values_of([1, 2], pipe).numbers
    for given in (len, 3, {1, 2, 3}, iter([1, 2, 3]), np.ones((3, 1))):
        with pytest.raises(TypeError, match="lengths must be the name of a field"):
            values_of(given, pipe)
    for changed in (pipe.filter(bool), pipe.batch(2), pipe.concat(pipe), sp.source(pipe.__iter__)):
        with pytest.raises(sp.PipeOrderError, match="a value for each row of one source"):
            values_of("a", changed)
    with pytest.raises(sp.PipeOrderError, match="Go on with flatmap or max_token_bucketize"):
        values_of("a", pipe.expand([1, 1, 1], max))


def test_source_rows_follow_splits_shuffles_and_cycles():
    pipe = sp.source(range(40)).random_split([0.5, 0.5], seed=0)[1].shuffle().cycle(2)
    values_of(range(40), pipe)
    view = pipe._graph.view(Run())
    assert source_rows(view, np.arange(40)).tolist() == list(view.take(np.arange(40)))
