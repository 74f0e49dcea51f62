"""What `bucketbatch` and `max_token_bucketize` do by default."""

import gzip
from collections import namedtuple
from functools import partial
from itertools import islice

import pytest
import torch

import shardpipes as sp
from shardpipes.datapipes.iter import IterableWrapper

WORDS = ["x" * (1 + n * 7 % 30) for n in range(120)]
Pair = namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    ("item", "example"),
    [
        ({"id": 1, "text": "a", "input_ids": [1]}, r"len\(row\['input_ids'\]\)"),
        ((3, [1, 2]), r"len\(row\[1\]\)"),
        (("a text", "its translation"), r"len\(row\[0\]\)"),
        (Pair("a", "b"), r"len\(row\[0\]\)"),
        (torch.zeros(1, 16_000), r"shape\[-1\]"),
        (object(), "row.length"),
    ],
)
def test_fields_and_channels_are_not_counted_as_tokens(item, example):
    with pytest.raises(TypeError, match=f"len_fn=.*{example}"):
        list(sp.source([item]).max_token_bucketize(1024))
    with pytest.raises(TypeError, match=f"sort_key=.*{example}"):
        list(sp.source([item]).bucketbatch(8))


@pytest.mark.parametrize("item", [(1, 2), ("a", "b"), [[1], [2]], b"ab", torch.ones(2, 768)])
def test_sequences_are_measured_by_len(item):
    assert list(map(len, sp.source([item] * 3).max_token_bucketize(4))) == [2, 1]


@pytest.mark.parametrize("token", ["New York", ("word", "tag")])
def test_tuples_that_differ_in_length_are_sequences(token):
    sentences = sp.source([(token,) * n for n in (3, 1, 3, 1)])
    for batches in sentences.max_token_bucketize(6), sentences.bucketbatch(2):
        assert sorted(list(map(len, batch)) for batch in batches) == [[1, 1], [3, 3]]


@pytest.mark.parametrize("data", [WORDS, lambda: WORDS])
def test_bucketbatch_sorts_by_length(data):
    words = sp.source(data).shuffle().sharding_filter()
    batches = list(words.bucketbatch(4))
    assert all(len(set(batch)) == 1 for batch in batches)
    assert batches == list(words.bucketbatch(4, sort_key=partial(sorted, key=len)))


def test_the_datapipe_sorts_nothing_unasked_as_in_torchdata():
    rows = [{"n": n} for n in range(4)]
    assert sorted(IterableWrapper(rows).bucketbatch(2).unbatch(), key=str) == rows


@pytest.mark.parametrize("source", ["memory", "stream", "gzip"])
def test_token_batches_are_shuffled_if_the_pipe_is(source, tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(WORDS).encode()))
    sources = {"memory": sp.source(WORDS), "stream": sp.source(lambda: WORDS)}
    words = sources[source] if source in sources else sp.read_lines(tmp_path)

    def is_shuffled(pipe, by_loader=None, **options):
        batches = pipe.sharding_filter().max_token_bucketize(60, **options)
        loader = sp.DataLoader(batches, None, shuffle=by_loader)
        longest = [len(batch[-1]) for batch in loader]
        return longest != sorted(longest)

    assert is_shuffled(words.shuffle())
    assert is_shuffled(words, by_loader=True)
    assert is_shuffled(words, shuffle=True)
    assert not is_shuffled(words)
    assert not is_shuffled(words.shuffle(), by_loader=False)
    assert not is_shuffled(words.shuffle(), shuffle=False)


def test_a_state_of_shuffled_token_batches_does_not_fit_sorted_ones():
    def batches(**options):
        return sp.source(WORDS).shuffle().sharding_filter().max_token_bucketize(60, **options)

    sp.testing.assert_resumable(batches)
    loader = sp.DataLoader(batches(), None)
    list(islice(loader, 3))
    with pytest.raises(sp.StateError):
        sp.DataLoader(batches(shuffle=False), None).load_state_dict(loader.state_dict())
