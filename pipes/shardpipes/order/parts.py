"""Shuffles with locality: permute the parts, cut them into lanes, shuffle inside each lane."""

import numpy as np

from shardpipes.order.algorithms import InLanes, Order
from shardpipes.order.blocks import SegmentShuffle
from shardpipes.order.keys import Positions, derive
from shardpipes.order.permutation import shuffled
from shardpipes.order.routing import by_segment, edges_of, segment_of


class PartOrder:
    """An order from offsets in the lanes, laid end to end between `cuts`, to sample indices.

    `sizes` and `files` give each part's number of samples and its file.
    """

    def __init__(
        self,
        key: int,
        in_lanes: InLanes,
        sizes: Positions,
        files: Positions,
        cuts: Positions,
        block: int,
    ) -> None:
        self._key, self._in_lanes, self._cuts, self._block = key, in_lanes, cuts, block
        sequence = shuffled(derive(key, "parts"), sizes.size)
        if np.unique(files).size < files.size:
            # A consumer that took row groups from everywhere would have to fetch every file.
            file_priority = shuffled(derive(key, "files"), int(files[-1]) + 1)
            sequence = sequence[np.argsort(file_priority[files[sequence]], kind="stable")]
        self._edges = edges_of(sizes[sequence])
        self._shift = edges_of(sizes)[sequence] - self._edges[:-1]
        self._lanes: dict[int, Order] = {}
        self._whole_parts = SegmentShuffle(derive(key, "subsets"), self._edges)

    def __call__(self, offsets: Positions) -> Positions:
        offsets = by_segment(segment_of(self._cuts, offsets), offsets, self._shuffle_lane)
        if self._in_lanes.mixes_shared_parts:
            offsets = self._whole_parts(offsets)
        return offsets + self._shift[segment_of(self._edges, offsets)]

    def _shuffle_lane(self, lane: int, offsets: Positions) -> Positions:
        start, stop = self._cuts[lane : lane + 2].tolist()
        if lane not in self._lanes:
            self._lanes[lane] = self._in_lanes.order(
                derive(self._key, lane),
                stop - start,
                lambda: np.unique(np.clip(self._edges, start, stop)) - start,
                self._block,
            )
        moved: Positions = start + self._lanes[lane](offsets - start)
        return moved
