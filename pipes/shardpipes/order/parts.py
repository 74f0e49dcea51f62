"""Shuffles with locality: permute the parts, cut them into lanes, shuffle inside each lane."""

from collections.abc import Callable

import numpy as np

from shardpipes.order import buffer
from shardpipes.order.blocks import PieceShuffle, SpreadShuffle, block_shuffle
from shardpipes.order.keys import Positions, derive
from shardpipes.order.permutation import shuffled
from shardpipes.order.routing import edges_of, piece_of, piecewise

BLOCK_ALGORITHMS = ("py1b", "py1br", "py1e")
# Permutes the parts and nothing else. The planner uses it; users can't ask for it.
PARTS_ONLY = "parts"


def reach(algo: str, sizes: Positions, block: int) -> int:
    """How far apart in a lane two neighbours of one part can end up."""
    if algo in ("py1s", "py2s"):
        return int(sizes.max(initial=0))
    if algo == "buffer":
        return buffer.reach(block)
    return 0 if algo == PARTS_ONLY else block + block // 4


class PartOrder:
    """Maps offsets in the lanes, laid end to end between `cuts`, to sample indices."""

    def __init__(
        self, key: int, algo: str, sizes: Positions, files: Positions, cuts: Positions, block: int
    ) -> None:
        self._key, self._algo, self._cuts, self._block = key, algo, cuts, block
        sequence = shuffled(derive(key, "parts"), sizes.size)
        if np.unique(files).size < files.size:
            # A consumer that took row groups from everywhere would have to fetch every file.
            turn = shuffled(derive(key, "files"), int(files[-1]) + 1)
            sequence = sequence[np.argsort(turn[files[sequence]], kind="stable")]
        self._edges = edges_of(sizes[sequence])
        self._shift = edges_of(sizes)[sequence] - self._edges[:-1]
        self._lanes: dict[int, Callable[[Positions], Positions]] = {}
        self._whole_parts = PieceShuffle(derive(key, "subsets"), self._edges)

    def __call__(self, offsets: Positions) -> Positions:
        if self._algo != PARTS_ONLY:
            offsets = piecewise(piece_of(self._cuts, offsets), offsets, self._in_lane)
        if self._algo == "py2s":
            offsets = self._whole_parts(offsets)
        return offsets + self._shift[piece_of(self._edges, offsets)]

    def _in_lane(self, lane: int, offsets: Positions) -> Positions:
        start, stop = self._cuts[lane : lane + 2].tolist()
        if lane not in self._lanes:
            self._lanes[lane] = self._lane_shuffle(derive(self._key, lane), start, stop)
        moved: Positions = start + self._lanes[lane](offsets - start)
        return moved

    def _lane_shuffle(self, key: int, start: int, stop: int) -> Callable[[Positions], Positions]:
        if self._algo in ("py1s", "py2s"):
            return PieceShuffle(key, np.unique(np.clip(self._edges, start, stop)) - start)
        if self._algo == "buffer":
            return buffer.BufferOrder(key, self._block, stop - start)
        if self._algo == "py1e":
            return SpreadShuffle(key, stop - start, self._block)
        return block_shuffle(key, stop - start, self._block, ragged=self._algo == "py1br")
