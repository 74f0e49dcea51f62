"""The integer arithmetic. Pinned values are part of the state format: never change one."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from shardpipes.order.buffer import BufferOrder
from shardpipes.order.keys import derive, span
from shardpipes.order.lanes import Lanes
from shardpipes.order.permutation import TABLE_LIMIT, Permutation
from shardpipes.order.steps import Steps


def assert_uniform(counts, cells):
    """Chi-squared, within five standard deviations."""
    observed = np.array([*counts.values(), *[0] * (cells - len(counts))])
    statistic = ((observed - observed.mean()) ** 2 / observed.mean()).sum()
    assert statistic < cells - 1 + 5 * math.sqrt(2 * (cells - 1))


@pytest.mark.parametrize(
    "size", [0, 1, 2, 3, 257, TABLE_LIMIT, TABLE_LIMIT + 1, 2**17 + 1, 300_007]
)
def test_permutation_is_a_bijection(size):
    values = Permutation(derive(size), size)(span(0, size))
    assert np.array_equal(np.sort(values), span(0, size))


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_all_small_permutations_are_equally_likely(size):
    orders = Counter(
        tuple(Permutation(derive(seed), size)(span(0, size)).tolist()) for seed in range(12_000)
    )
    assert_uniform(orders, math.factorial(size))


@pytest.mark.parametrize("size", [TABLE_LIMIT + 1, 10**6, 10**12])
@pytest.mark.parametrize("gap", [1, 256, 1024])
def test_near_positions_of_a_large_permutation_are_independent(size, gap):
    positions = span(0, 60_000)
    order = Permutation(derive("pairs", size), size)
    for digit in (lambda values: values * 16 // size, lambda values: values % 16):
        pairs = digit(order(positions)) * 16 + digit(order(positions + gap))
        assert_uniform(Counter(pairs.tolist()), 256)


def test_seed_and_epoch_are_hashed_not_added():
    one, other = (sp.source(range(50)).shuffle(seed=seed) for seed in (0, 1))
    one.set_epoch(1)
    assert list(one) != list(other)


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [
        (10, {}, [3, 6, 4, 7, 5, 8, 9, 0]),
        (100_000, {}, [29505, 38166, 32129, 12069, 43809, 42738, 93016, 94152]),
        (
            10**12,
            {},
            [
                533758819258,
                78986447988,
                984682727557,
                153421626655,
                514111956987,
                285349465386,
                91993413901,
                104209295361,
            ],
        ),
        (20, {"buffer_size": 4}, [3, 2, 0, 1, 6, 5, 4, 10]),
    ],
)
def test_pinned_orders(size, options, expected):
    assert next(iter(sp.source(range(size)).shuffle(seed=7, **options).batch(8))) == expected


@given(st.integers(0, 300), st.integers(1, 40))
def test_a_buffer_gives_one_order_on_indices_and_on_a_stream(size, buffer_size):
    indexed = list(sp.source(range(size)).shuffle(buffer_size=buffer_size))
    assert indexed == list(sp.source(lambda: range(size)).shuffle(buffer_size=buffer_size))
    assert sorted(indexed) == list(range(size))
    assert all(value < place + buffer_size for place, value in enumerate(indexed))


def test_a_buffer_order_can_be_entered_anywhere():
    whole = BufferOrder(3, 500, 30_000)(span(0, 30_000))
    seeking = BufferOrder(3, 500, 30_000)
    for start in (25_000, 100, 29_400, 8192):
        assert np.array_equal(seeking(span(start, start + 600)), whole[start : start + 600])


@given(st.integers(0, 90), st.integers(1, 6), st.integers(1, 7))
def test_resuming_steps_gives_the_steps_that_were_left(total, ranks, batch):
    whole = Steps(total, ranks, batch)
    for step in range(whole.count + 1):
        rest = Steps(total, ranks, batch, whole.position(step))
        expected = whole.positions(span(step * ranks, whole.batches))
        assert all(map(np.array_equal, rest.positions(span(0, rest.batches)), expected))


@given(st.integers(0, 90), st.builds(Lanes, *[st.integers(1, 4)] * 3, st.integers(0, 50)))
def test_lanes_hold_every_position_once(total, lanes):
    lane, offset = lanes.locate(span(0, total))
    assert np.array_equal(np.sort(lanes.cuts(total)[lane] + offset), span(0, total))
    assert np.array_equal(lanes.position(lane, offset), span(0, total))
