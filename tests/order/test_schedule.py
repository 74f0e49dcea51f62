"""The seating of lanes on ranks, and lanes' shares of files."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardpipes.order.file_shares import lane_share
from shardpipes.order.schedule import Schedule


def test_each_turn_covers_the_next_positions_and_a_rank_meets_few_lanes():
    for lanes, ranks, start in product(range(1, 14), range(1, 30), range(4)):
        schedule = Schedule(lanes, ranks, start)
        seated = [[schedule.position(r, turn) for r in range(ranks)] for turn in range(2 * lanes)]
        for turn, positions in enumerate(seated):
            assert sorted(positions) == list(range(start + turn * ranks, schedule.first(turn + 1)))
        for rank, positions in enumerate(zip(*seated, strict=True)):
            met = sorted({position % lanes for position in positions})
            assert met == schedule.lanes_of(rank)
            assert len(met) <= (1 if rank >= lanes else -(-lanes // ranks) + 1)
        # A distributed checkpoint is read from the ranks below `lanes` alone.
        listed = {lane for rank in range(min(ranks, lanes)) for lane in schedule.lanes_of(rank)}
        assert listed == set(range(lanes))


@pytest.mark.parametrize("start", [0, 5])
def test_ranks_that_divide_the_lanes_share_none(start):
    assert [Schedule(12, 4, start).lanes_of(rank) for rank in range(4)] == [
        [rank, rank + 4, rank + 8] for rank in range(4)
    ]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 3000), max_size=12), st.integers(1, 20), st.none() | st.integers(0, 9)
)
def test_lanes_share_out_every_record_once_and_evenly(sizes, lanes, key):
    """A record is a byte here."""
    shares = [
        [
            (one.file, number)
            for one in lane_share(sizes, key, lane, lanes)
            for number in one.numbers(0, sizes[one.file]).tolist()
        ]
        for lane in range(lanes)
    ]
    everything = [(file, number) for file, size in enumerate(sizes) for number in range(size)]
    assert sorted(record for share in shares for record in share) == everything
    assert np.allclose(list(map(len, shares)), sum(sizes) / lanes, rtol=0.04, atol=8)


def test_files_that_nearly_fit_the_lanes_are_not_split():
    sizes = [1000, 1004, 993, 1001, 998, 1006, 995, 1003]
    assert [len(lane_share(sizes, 1, lane, 4)) for lane in range(4)] == [2] * 4
