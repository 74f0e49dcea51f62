"""The shuffles that keep locality, on data whose parts are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from helpers import consumer, flat, most_open, simulate

ALGORITHMS = ["py1s", "py2s", "py1b", "py1br", "py1e"]


def shuffled(sizes, algo, block_size, **options):
    if algo in ("py1b", "py1br", "py1e"):
        options["block_size"] = block_size
    source = sp.source(range(sum(sizes)), part_sizes=sizes)
    return source.shuffle(algo=algo, **options).sharding_filter()


@given(
    st.lists(st.integers(0, 30), max_size=8),
    st.sampled_from([*ALGORITHMS, "buffer"]),
    st.integers(1, 40),
    st.none() | st.integers(1, 5),
    st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(2, 6)),
)
def test_cover_and_equal_steps(sizes, algo, block_size, lanes, layout):
    ranks, workers, batch = layout
    by_rank = simulate(shuffled(sizes, algo, block_size, lanes=lanes).batch(batch), ranks, workers)
    assert sorted(flat(by_rank)) == list(range(sum(sizes)))
    assert sum(sizes) < ranks or len(set(map(len, by_rank))) == 1


@pytest.mark.parametrize(
    ("algo", "expected"),
    [
        ("py1s", [2, 11, 0, 10, 1, 12, 3, 9, 4, 13, 7, 14, 6, 15, 5, 16, 8, 17]),
        ("py2s", [0, 10, 3, 13, 2, 11, 1, 9, 4, 8, 7, 17, 5, 15, 6, 14, 12, 16]),
        ("py1b", [2, 11, 0, 10, 1, 12, 3, 9, 4, 13, 7, 14, 6, 15, 8, 16, 5, 17]),
        ("py1br", [2, 11, 5, 10, 0, 12, 1, 9, 3, 13, 4, 14, 7, 15, 6, 16, 8, 17]),
        ("py1e", [0, 11, 2, 12, 3, 9, 1, 10, 4, 15, 5, 14, 6, 13, 8, 16, 7, 17]),
    ],
)
def test_pinned_orders(algo, expected):
    assert list(shuffled([5, 3, 6, 4], algo, 6, seed=7, lanes=2)) == expected


@pytest.mark.parametrize(
    ("algo", "bound"), [("py1s", 1), ("py2s", 1), ("py1b", 11), ("py1br", 14), ("py1e", 13)]
)
def test_bound_on_open_parts(algo, bound):
    pipe = shuffled([100] * 203, algo, 1000).batch(10)
    for rank in range(2):
        for worker in range(2):
            mine = flat(consumer(pipe, rank, 2, worker, 2))
            assert bound * 0.7 <= most_open(mine, 100) <= bound
            assert len({sample // 100 for sample in mine}) <= 203 // 4 + 2


@pytest.mark.parametrize("algo", ["py1b", "py1br", "py1e"])
def test_the_end_of_an_epoch_mixes_like_the_middle(algo):
    batches = list(shuffled([100] * 105, algo, 1000).batch(50))
    mixing = [len({sample // 100 for sample in batch}) for batch in batches]
    assert np.mean(mixing[-10:]) > 0.7 * np.mean(mixing[80:130])
    assert all(batch != sorted(batch) for batch in batches)


def test_py2s_cuts_a_shared_part_at_random_and_py1s_at_one_place():
    assert sorted(consumer(shuffled([100], "py1s", 0), 0, 2)) == list(range(50))
    assert max(consumer(shuffled([100], "py2s", 0), 0, 2)) > 90


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_fixed_lanes_give_the_same_global_batches_on_any_layout(algo):
    def global_batches(ranks, workers):
        pipe = shuffled([50] * 12, algo, 60, lanes=4).batch(24 // ranks)
        return [
            sorted(flat(list(step))) for step in zip(*simulate(pipe, ranks, workers), strict=True)
        ]

    assert global_batches(1, 1) == global_batches(2, 3) == global_batches(3, 2)


@pytest.mark.parametrize("algo", [None, *ALGORITHMS])
def test_four_equal_parts_on_four_consumers_are_one_each(algo):
    pipe = shuffled([25] * 4, algo or "py1b", 100).set_shuffle(algo is not None)
    shares = [consumer(pipe, rank, 2, worker, 2) for rank in range(2) for worker in range(2)]
    assert sorted(tuple({sample // 25 for sample in share}) for share in shares) == [
        (0,),
        (1,),
        (2,),
        (3,),
    ]


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_planning_does_not_grow_with_the_samples(algo):
    batch = next(iter(shuffled([10**9] * 1000, algo, 10_000).batch(64)))
    assert len(set(batch)) == 64
