"""The rows that `pack` makes. `test_pack_resuming.py` has its states, lanes and workers."""

from collections import UserDict
from itertools import chain, count, islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardpipes as sp
from helpers import simulate
from shardpipes.stages.packing import best_fit

SIZES = st.lists(st.integers(0, 9), max_size=14)


def documents(sizes):
    """No two tokens are alike, and none is 0."""
    tokens = count(1)
    return [list(islice(tokens, size)) for size in sizes]


def owners_of(tokens, texts):
    """The number of the document that each token is from, or -1 for padding."""
    owners = {token: number for number, text in enumerate(texts) for token in text}
    return [owners.get(token, -1) for token in tokens]


def labelled(tokens):
    return {"input_ids": tokens, "labels": [-token for token in tokens]}


def plain(row):
    if isinstance(row, dict):
        return {name: column.tolist() for name, column in row.items()}
    return row.tolist()


def rows(items, *arguments, **options):
    return list(map(plain, sp.source(items).pack(*arguments, **options)))


def expected_row(members, length, texts):
    """`members` holds each token with its document's number."""
    tokens, owners = map(list, zip(*members, strict=True))
    padding = length - len(tokens)
    owners += [-1] * padding
    firsts = {text[0] for text in texts if text}
    positions = [owners[:place].count(owner) for place, owner in enumerate(owners)]
    labels = [-100 if token in firsts else -token for token in tokens]
    return {
        "input_ids": tokens + [0] * padding,
        "labels": labels + [-100] * padding,
        "position_ids": positions,
    }


@given(SIZES, st.integers(1, 6), st.integers(0, 5), st.sampled_from(["keep", "pad", "drop"]))
def test_rows_are_windows_over_the_documents(sizes, stride, overlap, last):
    length, texts = stride + overlap, documents(sizes)
    stream = [(token, number) for number, text in enumerate(texts) for token in text]
    starts = range(0, max(len(stream) - overlap, bool(stream)), stride)
    windows = [stream[start : start + length] for start in starts]
    options = {"pad": 0 if last == "pad" else None, "drop_last": last == "drop", "overlap": overlap}
    assert rows(list(map(labelled, texts)), length, positions=True, **options) == [
        expected_row(window, length if last == "pad" else len(window), texts)
        for window in windows
        if last != "drop" or len(window) == length
    ]


@given(SIZES, st.integers(9, 20), st.integers(1, 3))
def test_best_fit_gives_each_document_once_and_whole(sizes, length, pool):
    texts = documents(sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(best_fit, "_ROWS_PER_POOL", pool)
        got = rows(list(map(labelled, texts)), length, False, positions=True)
    members = [sorted({*owners_of(row["input_ids"], texts)} - {-1}) for row in got]
    assert sorted(chain(*members)) == [number for number, text in enumerate(texts) if text]
    assert got == [
        expected_row(
            [(token, number) for number in numbers for token in texts[number]], length, texts
        )
        for numbers in members
    ]


@pytest.mark.parametrize(
    ("length", "median", "sigma"), [(2048, 150, 1), (2048, 400, 0.5), (1024, 500, 1)]
)
def test_best_fit_fills_rows_on_log_normal_lengths(length, median, sigma):
    sizes = np.random.default_rng(0).lognormal(np.log(median), sigma, 5000).astype(int)
    pipe = sp.source(sizes[sizes <= length]).map(lambda size: np.ones(size, bool))
    assert np.mean([row.mean() for row in pipe.pack(length, split=False)]) >= 0.985


@pytest.mark.parametrize(("size", "read"), [(8, 128), (0, 300)])
def test_best_fit_reads_a_bounded_pool_ahead(size, read, monkeypatch):
    monkeypatch.setattr(best_fit, "_MOST_DOCUMENTS", 300)
    seen = []
    endless = sp.source(count).map(lambda n: seen.append(n) or [1] * (size if n else 8))
    next(iter(endless.pack(8, split=False)))
    assert len(seen) == read


def test_best_fit_does_not_order_rows_by_length():
    sizes = [5, 8, 6, 7]
    assert [np.count_nonzero(row) for row in rows(documents(sizes), 8, split=False)] == sizes


@pytest.mark.parametrize(
    "kind",
    [
        *(list, tuple, bytes, torch.tensor),
        lambda tokens: np.array(tokens, np.uint16),
        lambda tokens: np.array(tokens, np.uint64) if len(tokens) % 2 else tokens,
        lambda tokens: torch.tensor(tokens, dtype=torch.int32),
    ],
)
@pytest.mark.parametrize(
    "options", [{"pad": 0}, {"positions": True}, {"overlap": 1}, {"split": False}]
)
def test_packs_batch_to_int64_tensors(kind, options):
    bare = sp.source(documents([3, 0, 4, 2, 4])).map(kind)
    fields = bare.map(lambda ids: UserDict(input_ids=ids, loss_mask=[True] * len(ids)))
    for pipe in (bare.pack(4, **options), fields.pack(4, **options), fields.pack(4)):
        for batches in (sp.DataLoader(pipe, 2), DataLoader(pipe, 2), pipe.batch(2).collate()):
            batch = next(iter(batches))
            for column in batch.values() if isinstance(batch, dict) else [batch]:
                assert (column.shape, column.dtype) == ((2, 4), torch.int64)


def test_a_short_last_row_in_a_batch_names_the_remedies():
    with pytest.raises(sp.DataError, match=r"input_ids.*pad=.*drop_last=True"):
        list(sp.DataLoader(sp.source(documents([6])).pack(4, positions=True), 2))


def test_bare_tokens_get_a_name_only_with_positions():
    texts = documents([2, 1])
    assert rows(texts, 4, pad=9) == [[1, 2, 3, 9]]
    assert rows(texts, 4, pad={"input_ids": 9}, positions=True) == [
        {"input_ids": [1, 2, 3, 9], "position_ids": [0, 1, 0, 0]}
    ]


def test_padding_is_nothing_to_learn_or_attend_to():
    fields = {"ids": [5], "labels": [5], "attention_mask": [1], "token_type_ids": [1]}
    padded = {
        "ids": [5, 7],
        "labels": [5, -100],
        "attention_mask": [1, 0],
        "token_type_ids": [1, 0],
    }
    assert rows([fields], 2, pad=7) == rows([fields], 2, pad={"ids": 7}) == [padded]
    assert rows([fields], 2, pad={"ids": 7, "labels": -1}) == [padded | {"labels": [5, -1]}]


def test_the_first_field_holds_the_tokens_if_no_name_says_so():
    with pytest.raises(sp.DataError, match=r"pad=\{'text': 7, 'tags': 0\}"):
        rows([{"text": [5, 6], "tags": [1, 1]}], 2, pad=7)


def test_floats_stay_floats():
    fields = {"ids": [5], "frames": np.full((1, 2), 0.5, np.float32)}
    [row] = sp.source([fields]).pack(2, pad={"ids": 0, "frames": -0.25})
    assert (row["frames"].dtype, row["frames"].tolist()) == ("float32", [[0.5] * 2, [-0.25] * 2])


@pytest.mark.parametrize("split", [False, True])
def test_positions_replace_a_mask_of_ones(split):
    document = {"input_ids": [4], "attention_mask": [1]}
    for pad in (9, {"input_ids": 9, "attention_mask": 0}):
        assert rows([document] * 2, 3, split, pad, positions=True) == [
            {"input_ids": [4, 4, 9], "position_ids": [0, 0, 0]}
        ]
    assert document == {"input_ids": [4], "attention_mask": [1]}
    with pytest.raises(sp.DataError, match=r"not all ones.*padding=False"):
        rows([document, document | {"attention_mask": [0]}], 3, split, positions=True)


@pytest.mark.parametrize(
    ("name", "labels", "options", "wanted"),
    [
        ("labels", [5, 6, 7], {}, [-100, 6, 7]),
        ("lm_labels", [5, -100, 7], {}, [-100, -100, 7]),
        ("labels", [5, -1, 7], {"pad": {"input_ids": 0, "labels": -1}}, [-1, -1, 7]),
        ("labels", [6, 7, 8], {}, [6, 7, 8]),  # shifted already
        ("labels", [6, -100, 8], {}, [6, -100, 8]),
        ("tag_labels", [1, 0, 2], {}, [1, 0, 2]),
        ("labels", [0.5, 1.5, 2.5], {}, [0.5, 1.5, 2.5]),
    ],
)
def test_no_label_is_learned_from_another_document(name, labels, options, wanted):
    document = {"input_ids": np.array([5, 6, 7]), name: np.array(labels)}
    [row] = rows([document] * 2, 6, positions=True, **options)
    assert (row[name], document[name].tolist()) == (wanted * 2, labels)


@pytest.mark.parametrize("options", [{"overlap": 1}, {"split": False}])
def test_changing_a_row_changes_no_other_and_no_document(options):
    pipe = sp.source([np.arange(4), np.arange(4)]).pack(4, **options)
    doubled = pipe.map(lambda row: np.multiply(row, 2, out=row).tolist())
    assert list(doubled) == [(2 * row).tolist() for row in pipe]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"overlap": 4}, ValueError, "less than the length, 4"),
        ({"overlap": -1}, ValueError, "overlap"),
        ({"split": False, "overlap": 1}, ValueError, "overlap= has no meaning"),
        ({"split": False, "drop_last": True}, ValueError, "drop_last= has no meaning"),
        ({"split": "no"}, TypeError, "split"),
        ({"positions": "yes"}, TypeError, "positions"),
        ({"pad": True}, TypeError, "number to pad with"),
        ({"pad": {"labels": None}}, TypeError, "number to pad with"),
    ],
)
def test_wrong_arguments_raise_when_chained(options, error, message):
    with pytest.raises(error, match=message):
        sp.source([[1]]).pack(4, **options)


@pytest.mark.parametrize(
    ("items", "options", "error", "message"),
    [
        ([[7] * 5], {"split": False}, sp.DataError, "5 tokens.*length.*truncate.*drop.*split=T"),
        ([{"a": [1, 2], "b": [1]}], {}, sp.DataError, "'a': 2, 'b': 1"),
        ([{"a": [1]}, {"b": [1]}], {}, sp.DataError, r"\['b'\] after a dict of \['a'\]"),
        ([{"input_ids": [1]}, [1]], {}, sp.DataError, "bare tokens after a dict"),
        ([[1], {"input_ids": [1]}], {}, TypeError, "dict after bare tokens"),
        ([{"a": [1], "text": "x"}], {}, TypeError, "field 'text' is 'x'"),
        ([{"a": [1], "id": 3}], {}, TypeError, "field 'id' is 3"),
        ([{"a": [1, None]}], {}, TypeError, r"field 'a' is \[1, None\]"),
        ([{"a": [[1], [2, 3]]}], {}, TypeError, "field 'a' is"),
        ([{"a": torch.tensor([[1, 2]])}], {}, TypeError, r"shape \(1, 2\).*return_tensors"),
        (["text"], {"overlap": 1}, TypeError, "not a str"),
        ([["a", "b"]], {"pad": 0}, TypeError, "one number for each token"),
        ([([1], [2])], {"split": False}, TypeError, "tuple of 2 fields.*in a dict"),
        ([{"position_ids": [0]}], {"positions": True}, sp.DataError, "would replace"),
        ([{"a": [1] * 4}], {"pad": {"b": 0}}, sp.DataError, r"pad names \['b'\]"),
        ([{"a": [1], "b": [1]}], {"pad": {"a": 0}}, sp.DataError, "no value for the field 'b'"),
        ([[1]], {"pad": 0.5}, sp.DataError, "pad=0.5 does not fit"),
    ],
)
def test_wrong_documents_are_named(items, options, error, message):
    with pytest.raises(error, match=message):
        rows(items, 4, **options)


@given(SIZES.filter(any), st.booleans())
def test_cu_seqlens_are_the_edges_of_documents_rows_and_padding(sizes, split):
    texts = documents(sizes)
    [batch] = sp.source(texts).pack(9, split, 0, positions=True).batch(99).collate()
    owners = [owners_of(tokens, texts) for tokens in batch["input_ids"].tolist()]
    runs = [(row, owner) for row, some in enumerate(owners) for owner in some]
    edges = sp.cu_seqlens(batch["position_ids"])
    assert edges.tolist() == [*map(runs.index, dict.fromkeys(runs)), len(runs)]
    assert edges.dtype == torch.int32


def test_cu_seqlens_of_other_positions():
    assert sp.cu_seqlens(np.array([0, 0, 1, 0], np.uint8)).tolist() == [0, 1, 3, 4]
    assert sp.cu_seqlens([[3, 4], [5, 0]]).tolist() == [0, 2, 3, 4]
    assert sp.cu_seqlens([]).tolist() == [0]
    with pytest.raises(TypeError, match="not the whole batch"):
        sp.cu_seqlens({"position_ids": [0]})
    for wrong in ([[[0]]], [0.5], 0):
        with pytest.raises(ValueError, match=r"shape \(batch, length\)"):
            sp.cu_seqlens(wrong)


def numbered(size=90):
    return sp.source(range(size)).shuffle().sharding_filter().map(lambda n: [n] * (n % 5))


@pytest.mark.parametrize("options", [{}, {"overlap": 2}, {"split": False, "positions": True}])
@pytest.mark.parametrize("lanes", [None, 3])
def test_the_audit_counts_each_document_that_has_tokens_once(options, lanes, monkeypatch):
    monkeypatch.setattr(best_fit, "_ROWS_PER_POOL", 2)
    for size, samples in ((90, 72), (6, 4)):
        pipe = numbered(size).pack(4, **options)
        report = sp.audit(pipe, world_size=2, num_workers=3, lanes=lanes)
        assert (report.samples, report.lost, report.duplicated) == (samples, 0, 0)


def test_the_audit_knows_the_documents_of_each_fitted_row(monkeypatch):
    monkeypatch.setattr(best_fit, "_ROWS_PER_POOL", 3)
    pipe = numbered().pack(7, split=False, pad=-1)
    report = sp.audit(pipe, world_size=1, num_workers=0, epochs=1, label=lambda ids: max([0, *ids]))
    assert list(map(set, report._labels)) == [set(row) - {-1} for row in simulate(pipe)[0]]


def test_explain_shows_what_decides_the_rows():
    overlapping = numbered().pack(8, overlap=1, pad=0).explain()
    fitted = numbered().pack(8, split=False).explain()
    assert "pack(length=8, overlap=1)" in overlapping
    assert "pack(length=8, split=False)" in fitted
    for text in (overlapping, fitted):
        assert "Exactly once: yes" in text
        assert "Own share only: yes" in text
        assert "any layout: no, pack makes the count depend on the data" in text
