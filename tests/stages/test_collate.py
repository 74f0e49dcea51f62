"""Collating loses no field, and a stage takes no wrong result apart."""

from collections import Counter, UserDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import shardpipes as sp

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


@pytest.mark.parametrize("in_pairs", [False, True])
def test_packs_that_would_be_transposed_warn(in_pairs):
    def packs(kind):
        rows = sp.source([kind(range(6))]).pack(3)
        return rows.map(lambda row: (row, row)) if in_pairs else rows

    for batched in (sp.DataLoader, DataLoader, lambda pipe, size: pipe.batch(size).collate()):
        with pytest.warns(sp.ShardpipesWarning, match=r"sp\.pad_collate"):
            list(batched(packs(list), 2))
        [batch] = batched(packs(np.array), 2)
        assert (batch[0] if in_pairs else batch).shape == (2, 3)
    [batch] = sp.DataLoader(packs(list), 2, collate_fn=sp.pad_collate)
    assert (batch[0] if in_pairs else batch).shape == (2, 3)


def test_pad_collate_pads_the_frames_of_waveforms():
    clips = [(torch.ones(2, 1), 8000), (np.full((2, 3), 2, np.float32), 8000)]
    waveforms, rates = sp.pad_collate(clips, -1)
    assert waveforms.tolist() == [[[1, -1, -1]] * 2, [[2, 2, 2]] * 2]
    assert (waveforms.is_contiguous(), rates.tolist()) == (True, [8000, 8000])
    assert sp.pad_collate([torch.ones(1, 3), torch.ones(1, 1)]).tolist() == [[[1] * 3], [[1, 0, 0]]]
    assert sp.pad_collate([torch.ones(1, 2), torch.ones(3, 2)]).shape == (2, 3, 2)
    with pytest.raises(sp.DataError, match=r"\['audio'\].*shapes \[\(1, 5\), \(2, 3\)\]"):
        sp.pad_collate([{"audio": torch.ones(1, 5)}, {"audio": torch.ones(2, 3)}])
