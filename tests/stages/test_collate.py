"""Collating loses no field, and a stage takes no wrong result apart."""

from collections import Counter, UserDict, namedtuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import shardpipes as sp
from shardpipes.datapipes.iter import IterableWrapper

WAYS = {
    "collate": lambda rows: sp.source(rows).batch(2).collate(),
    "stream": lambda rows: sp.source(lambda: rows).batch(2).collate(),
    "named": lambda rows: sp.source(rows).batch(2).collate(default_collate),
    "padded": lambda rows: sp.source(rows).batch(2).collate(sp.pad_collate),
    "loader": lambda rows: sp.DataLoader(rows, 2),
    "prepared": lambda rows: sp.prepare(DataLoader(sp.source(rows), 2)),
    "gathered": lambda rows: sp.from_arrays(rows).batch(2).collate(),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"a": 1}, {"a": 2, "b": 3}], r"\['b'\]: row 0 of the batch lacks"),
        ([{"a": 1, "b": 3}, {"a": 2}], r"\['b'\]: row 1 of the batch lacks"),
        ([{"a": 1}, {"b": 2}], r"\['a'\]: row 1 of the batch lacks"),
        ([(0, {"m": {"a": 1}}), (0, {"m": {"a": 1, "b": 2}})], r"\[1\]\['m'\]\['b'\]"),
        ([{"a": 1, "b": 1}, {"a": 2, "b": None}], r"\['b'\]: it is None in row 1"),
        ([{"a": 1, "b": None}, {"a": 2, "b": 1}], r"\['b'\]: it is None in row 0"),
        ([{"a": [1]}, {"a": None}], r"\['a'\]: it is None in row 1"),
        ([{"a": torch.ones(1, 2)}, {"a": torch.ones(2, 3)}], r"\['a'\]: .*(size|shapes)"),
    ],
)
def test_rows_that_differ_are_an_error_that_names_the_field(way, rows, message):
    with pytest.raises(sp.DataError, match=message):
        list(WAYS[way](rows))


def test_rows2columnar_loses_no_key():
    batches = sp.source([{"a": 1}, {"a": 2, "b": 3}]).batch(2)
    for names in (None, ["b"]):
        with pytest.raises(sp.DataError, match=r"\['b'\]: row 0"):
            list(batches.rows2columnar(names))
    assert list(batches.rows2columnar(["a"])) == [{"a": [1, 2]}]


def test_a_null_in_a_gathered_column_is_named(tmp_path):
    pq.write_table(pa.table({"id": [1, 2], "age": [3, None]}), tmp_path / "a.parquet")
    for pipe in (sp.read_parquet(tmp_path), sp.from_arrays(age=[3, None])):
        with pytest.raises(sp.DataError, match=r"\['age'\]: it is None in row 1"):
            list(pipe.batch(2).collate())


def test_gathered_strings_are_what_torch_makes_of_the_rows():
    for pipe in (sp.from_arrays(["a", "b"]), sp.from_arrays(name=["a", "b"])):
        assert list(pipe.batch(2).collate()) == [default_collate(list(pipe))]


TEXTS = sp.source(["a b", "c", "d e f"])


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        (TEXTS.map_batches(lambda texts: UserDict(ids=texts), 3), r"keys.*\.batch\(3\)\.map\(fn\)"),
        (TEXTS.map_batches(lambda texts: pa.table({"t": texts}), 3), r"\.batch\(3\)\.map\(fn\)"),
        (TEXTS.map_batches(" ".join, 2), r"characters.*\.batch\(2\)\.map\(fn\)"),
        (TEXTS.flatmap(lambda text: {"ids": text}), r"keys.*\.map\(fn\)"),
        (TEXTS.apply(lambda texts: {"ids": list(texts)}), "keys"),
        (sp.source([([1, 2], [3, 4])]).pack(2), r"tuple of 2 fields.*row\[0\]"),
        (sp.source([(0, torch.tensor([3, 4]))]).pack(2), "tuple of 2 fields"),
        (sp.source([[np.array([1, 2]), np.array([3, 4])]]).pack(2), "list of 2 fields"),
    ],
)
def test_a_wrong_result_is_not_taken_apart(pipe, message):
    with pytest.raises(TypeError, match=message):
        list(pipe)


def test_a_counter_still_gives_its_items():
    assert list(sp.source(["aab"]).flatmap(Counter)) == ["a", "b"]


@pytest.mark.parametrize("document", [(1, 2), [[0.5], [1.5]], [("a", "DT"), ("b", "NN")], b"ab"])
def test_what_is_a_document_still_packs(document):
    assert list(sp.source([document]).pack(2)) == [list(document)]


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize("pair", [None, tuple, list])
def test_packed_rows_are_batched_as_rows_by_length(kind, pair):
    rows = sp.source([kind(range(6))]).pack(3)
    rows = rows.map(lambda row: pair((row, row))) if pair else rows
    loaders = sp.DataLoader(rows, 2), DataLoader(rows, 2), sp.prepare(DataLoader(rows, 2))
    for [batch] in (*loaders, rows.batch(2).collate()):
        assert (batch[0] if pair else batch).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_torchs_persistent_workers_batch_packed_lists_alike_in_every_epoch():
    rows = sp.source([list(range(6))]).pack(3)
    loader = DataLoader(rows, 2, num_workers=1, persistent_workers=True)
    assert [batch.shape for _ in range(2) for batch in loader] == [(2, 3)] * 2
    assert list(rows) == [[0, 1, 2], [3, 4, 5]]


Point = namedtuple("Point", "x y")


@pytest.mark.parametrize(
    "row",
    [
        (1, 0.5, "a", True),
        [1, 2],
        ([640, 480], np.float32(1), np.ones(2, "u1")),
        Point(1, {"size": (640, 480)}),
        UserDict(views=[torch.ones(2), torch.ones(3)], pair=["a", 1], boxes=[{"x": 1}]),
        {"range": range(2), "shape": torch.Size([2, 3])},
    ],
)
def test_records_are_collated_as_torch_does(row):
    [batch], wanted = sp.DataLoader([row] * 3, 3), default_collate([row] * 3)
    assert (type(batch), repr(batch)) == (type(wanted), repr(wanted))


def test_a_list_in_a_dict_stays_together_unless_torchs_collate_is_named(tmp_path):
    columns = {"x": [[1, 2, 3], [4, 5, 6]], "words": [["a"], ["b"]]}
    pq.write_table(table := pa.table(columns), tmp_path / "a.parquet")
    rows = table.to_pylist()
    for pipe in sp.source(rows), sp.from_arrays(**columns), sp.read_parquet(tmp_path):
        loader = sp.DataLoader(pipe, 2)
        for [batch] in loader, sp.prepare(loader), pipe.batch(2).collate():
            assert (batch["x"].tolist(), batch["words"]) == (columns["x"], columns["words"])
        for [batch] in sp.prepare(DataLoader(pipe, 2)), pipe.batch(2).collate(default_collate):
            assert repr(batch) == repr(default_collate(rows))
    assert repr(list(IterableWrapper(rows).batch(2).collate())) == repr([default_collate(rows)])
    with pytest.raises(sp.DataError, match=r"\['x'\].*from 1 to 2.*sp\.pad_collate"):
        list(sp.DataLoader([{"x": [1]}, {"x": [1, 2]}], 2))


def test_a_function_in_torchs_table_still_decides(monkeypatch):
    table = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(table, float, lambda rows, collate_fn_map: torch.tensor(rows))
    monkeypatch.setitem(table, Point, lambda rows, collate_fn_map: len(rows))
    [batch] = sp.DataLoader([{"x": 0.1, "at": Point(1, 2)}] * 2, 2)
    assert (batch["x"].dtype, batch["at"]) == (torch.float32, 2)


def test_pad_collate_pads_the_frames_of_waveforms():
    clips = [(torch.ones(2, 1), 8000), (np.full((2, 3), 2, np.float32), 8000)]
    waveforms, rates = sp.pad_collate(clips, -1)
    assert waveforms.tolist() == [[[1, -1, -1]] * 2, [[2, 2, 2]] * 2]
    assert (waveforms.is_contiguous(), rates.tolist()) == (True, [8000, 8000])
    assert sp.pad_collate([torch.ones(1, 3), torch.ones(1, 1)]).tolist() == [[[1] * 3], [[1, 0, 0]]]
    assert sp.pad_collate([torch.ones(1, 2), torch.ones(3, 2)]).shape == (2, 3, 2)
    with pytest.raises(sp.DataError, match=r"\['x'\].*shapes \[\(1, 5\), \(2, 3\)\]"):
        sp.pad_collate([{"x": torch.ones(1, 5)}, {"x": torch.ones(2, 3)}])
