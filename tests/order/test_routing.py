from bisect import bisect_right

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardpipes.order.routing import edges_of, ranked, segment_of
from shardpipes.sources.files.requests import Requests


@given(st.lists(st.integers(0, 9), max_size=90), st.sampled_from([5, 3000]), st.integers(0, 99))
def test_few_and_many_positions_find_their_pieces(sizes, count, seed):
    edges = edges_of(np.array([*sizes, 1]))
    rng = np.random.default_rng(seed)
    positions = rng.integers(rng.integers(edges[-1]), edges[-1] + 1, count)
    found = segment_of(edges, positions)
    assert found.dtype == np.int64
    assert found.tolist() == [bisect_right(edges.tolist(), at) - 1 for at in positions.tolist()]


@given(st.lists(st.integers(0, 9) | st.integers(0, 2**63 - 1), max_size=20))
def test_positions_of_any_size_are_ranked(values):
    indices = ranked(np.array(values, np.int64)).tolist()
    assert sorted(indices) == list(range(len(values)))
    assert [values[index] for index in indices] == sorted(values)


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(0, 60), st.integers(0, 99))
def test_a_request_finds_just_its_parts(sizes, count, seed):
    edges = edges_of(np.array([*sizes, 1]))
    positions = np.random.default_rng(seed).integers(edges[-1], size=count)
    assert Requests(edges).parts_of(positions) == sorted({*segment_of(edges, positions).tolist()})
