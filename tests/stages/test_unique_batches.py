"""`.batch(unique=)`: no key comes twice in a batch, and no item is lost."""

import json
from itertools import chain, islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from helpers import run_ranks


def pair(number):
    """Two keys, of which each recurs often, and in either place."""
    return {number % 11, number * 7 % 13}


def is_unique(batch, keys=pair):
    return sum(len(keys(item)) for item in batch) == len(set().union(*map(keys, batch)))


def test_an_item_that_clashes_comes_first_in_a_later_batch():
    letters = sp.source(list("aaabcbd"))
    batches = letters.batch(2, unique=str)
    assert list(map("".join, batches)) == ["ab", "ac", "ab", "d"]
    assert list(map("".join, letters.batch(2, True, unique=str))) == ["ab", "ac", "ab"]
    with pytest.raises(TypeError, match=r"batch\(unique=\) makes the count depend on the data"):
        len(batches)


def test_a_set_is_several_keys_and_a_tuple_must_say_what_it_is():
    rows = sp.source([("a", "b"), ("b", "a"), ("a", "b")])
    assert list(map(len, rows.batch(3, unique=set))) == [1, 1, 1]
    assert list(map(len, rows.batch(3, unique=lambda row: {row}))) == [2, 1]
    assert list(map(len, rows.batch(3, unique=lambda row: set()))) == [3]
    for ambiguous in (tuple, list):
        with pytest.raises(TypeError, match=r"several keys or one.*\{a, b\}.*\{\(a, b\)\}"):
            list(rows.batch(3, unique=ambiguous))


@pytest.mark.parametrize("key", [torch.tensor, np.array, lambda n: {(torch.tensor(n), "x")}])
def test_keys_are_compared_by_value(key):
    assert list(sp.source([1, 1, 2]).batch(3, unique=key)) == [[1, 2], [1]]


@pytest.mark.parametrize("key", [torch.ones(2), np.ones(2), {"a": 1}, object(), float("nan")])
def test_a_key_without_a_value_is_refused(key):
    with pytest.raises(TypeError, match="can't be compared by its value"):
        list(sp.source([1]).batch(2, unique=lambda _: key))


def test_a_key_that_floods_the_data_gives_short_batches_in_bounded_memory():
    read = []
    flooded = sp.source(range(10**6)).map(lambda n: read.append(n) or n)
    assert list(islice(flooded.batch(4, unique=lambda n: n % 2), 3)) == [[0, 1], [2, 3], [4, 5]]
    assert len(read) == 6 + 1024
    with pytest.raises(sp.DataError, match="1,024 items wait, and 1,024 of them have the key 'x'"):
        next(iter(flooded.batch(4, drop_last=True, unique=lambda n: "x")))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 30), max_size=30), st.integers(1, 5), st.booleans())
def test_every_item_comes_once_and_every_step_resumes(numbers, size, is_stream):
    def make():
        source = sp.source(lambda: iter(numbers)) if is_stream else sp.source(numbers).shuffle()
        return source.batch(size, unique=pair).random_map(lambda batch, rng: (batch, rng.random()))

    loader = sp.DataLoader(make(), batch_size=None, collate_fn=tuple)
    steps = [(step, json.dumps(loader.state_dict())) for step in loader]
    batches = [batch for (batch, _), _ in steps]
    assert sorted(chain(*batches)) == sorted(numbers)
    assert all(is_unique(batch) and len(batch) <= size for batch in batches)
    for done, (_, state) in enumerate(steps, 1):
        resumed = sp.DataLoader(make(), batch_size=None, collate_fn=tuple)
        resumed.load_state_dict(json.loads(state))
        assert list(resumed) == [step for step, _ in steps[done:]]


def test_batches_stay_unique_when_ranks_are_levelled_and_resized():
    pipe = sp.source(range(150)).shuffle().sharding_filter().filter(lambda n: n % 7)

    def passes(ranks, workers, state=None):
        def body(rank):
            batches = pipe.batch(4, unique=pair).collate()
            loader = sp.DataLoader(batches, batch_size=None, num_workers=workers)
            if state:
                loader.load_state_dict(state)
            steps = [(batch.tolist(), loader.state_dict()) for batch in loader]
            return *zip(*steps, strict=True), loader.stats()["repeated"]

        batches, states, repeated = zip(*run_ranks(ranks, body), strict=True)
        assert len(set(map(len, batches))) == 1
        assert all(map(is_unique, chain(*batches)))
        return batches, states[0], sum(repeated)

    wanted = [n for n in range(150) if n % 7]
    batches, states, repeated = passes(3, 2)
    got = list(chain(*chain(*batches)))
    assert sorted(set(got)) == wanted
    assert len(got) == len(wanted) + repeated
    for done in (3, len(states) - 2):
        rest, _, repeated = passes(2, 0, states[done - 1])
        got = list(chain(*chain(*(own[:done] for own in batches), *rest)))
        assert sorted(set(got)) == wanted
        assert len(got) == len(wanted) + repeated


def test_the_audit_follows_items_that_wait():
    pipe = sp.source(range(200)).shuffle().sharding_filter().batch(4, unique=pair).collate()
    report = sp.audit(pipe, world_size=3, num_workers=2)
    assert (report.lost, report.duplicated, len(set(report.steps_per_rank))) == (0, 0, 1)
    assert "Own share only: yes" in pipe.explain()
