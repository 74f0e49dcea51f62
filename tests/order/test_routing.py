from bisect import bisect_right

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardpipes.order.routing import edges_of, segment_of


@given(st.lists(st.integers(0, 9), max_size=30), st.sampled_from([5, 3000]), st.integers(0, 99))
def test_few_and_many_positions_find_their_pieces(sizes, count, seed):
    edges = edges_of(np.array([*sizes, 1]))
    rng = np.random.default_rng(seed)
    positions = rng.integers(rng.integers(edges[-1]), edges[-1] + 1, count)
    found = segment_of(edges, positions)
    assert found.dtype == np.int64
    assert found.tolist() == [bisect_right(edges.tolist(), at) - 1 for at in positions.tolist()]
