"""Shuffles inside one lane that move a sample no further than about one block."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from shardpipes.order.keys import Positions, below, derive, span
from shardpipes.order.permutation import Permutation, shuffled
from shardpipes.order.routing import by_segment, edges_of, segment_of

JITTER_GROUP = 16  # py1br varies the sizes of this many blocks together, keeping their sum
KEY_SCALE = 256  # sort keys are fixed-point, so that small blocks have few ties


def jitter(key: int, block: int, count: int = JITTER_GROUP) -> Positions:
    """Return `count` changes to block sizes, each within a quarter of `block`, that sum to zero."""
    half = below(key, span(0, count // 2), block // 4 + 1)
    changes = np.concatenate((half, -half, np.zeros(count % 2, dtype=np.int64)))
    return changes[shuffled(derive(key, "order"), count)]


def spread(key: int, start: int, stop: int, window: int, end: int | None) -> Positions:
    """Return sort keys that move each offset from `start` to `stop` by up to half a window.

    A key that would fall outside the lane is reflected at 0, or at `end` if that is known.
    """
    offsets = span(start, stop)
    width = window * KEY_SCALE
    keys = np.abs(offsets * KEY_SCALE + KEY_SCALE // 2 + below(key, offsets, width) - width // 2)
    return keys if end is None else np.minimum(keys, 2 * end * KEY_SCALE - keys)


def halves(keys: Positions) -> tuple[Positions, Positions]:
    """Return the indices of the smaller half of `keys` and of the larger, each sorted by key."""
    ranked = np.argsort(keys, kind="stable")
    return ranked[: ranked.size // 2], ranked[ranked.size // 2 :]


class SegmentShuffle:
    """An order that permutes inside each segment between consecutive `edges`."""

    def __init__(self, key: int, edges: Positions) -> None:
        self._edges = edges
        self._permutation = lru_cache(2)(
            lambda segment: Permutation(
                derive(key, int(edges[segment])), int(edges[segment + 1] - edges[segment])
            )
        )

    def __call__(self, offsets: Positions) -> Positions:
        return by_segment(segment_of(self._edges, offsets), offsets, self._inside)

    def _inside(self, segment: int, offsets: Positions) -> Positions:
        start = self._edges[segment]
        moved: Positions = start + self._permutation(segment)(offsets - start)
        return moved


class _EvenBlocks:
    """A lane cut into blocks of at most `block` samples.

    Their sizes differ by at most 1, as a short last block would mix badly.
    """

    def __init__(self, total: int, block: int) -> None:
        self.count = max(-(-total // block), 1)
        self.size, self._longer = divmod(total, self.count)

    def edges(self, first: int, stop: int) -> Positions:
        """Return where the blocks from `first` to `stop` start, and where the last of them ends."""
        numbers = span(first, min(stop, self.count) + 1)
        return numbers * self.size + np.minimum(numbers, self._longer)

    def number(self, offsets: Positions) -> Positions:
        """Return the block that each offset is in."""
        return np.maximum(offsets // (self.size + 1), (offsets - self._longer) // self.size)


def block_shuffle(
    key: int, total: int, block: int, *, ragged: bool
) -> Callable[[Positions], Positions]:
    """Return the order of py1b, which permutes inside each block, or of py1br if `ragged`.

    The edges are computed for one group of blocks at a time, so memory does not grow with `total`.
    """
    blocks = _EvenBlocks(total, block)

    @lru_cache(1)
    def group(number: int) -> SegmentShuffle:
        edges = blocks.edges(number * JITTER_GROUP, (number + 1) * JITTER_GROUP)
        if ragged:
            edges += edges_of(jitter(derive(key, "jitter", number), blocks.size, edges.size - 1))
        return SegmentShuffle(key, edges)

    return lambda offsets: by_segment(
        blocks.number(offsets) // JITTER_GROUP,
        offsets,
        lambda number, in_group: group(number)(in_group),
    )


class SpreadShuffle:
    """The order of py1e, which moves each sample by a random distance of up to half a block.

    Each block is halved by its sort keys. Window k of the output merges the late half of block
    k - 1 with the early half of block k.
    """

    def __init__(self, key: int, total: int, block: int) -> None:
        self._key, self._total, self._width = key, total, min(block, total)
        self._blocks = _EvenBlocks(total, block)
        # The latest window: its number, its first offset, and the input offsets that it holds.
        self._last: tuple[int, int, Positions] | None = None

    def __call__(self, offsets: Positions) -> Positions:
        return by_segment(self._blocks.number(offsets), offsets, self._in_block)

    def _in_block(self, number: int, offsets: Positions) -> Positions:
        start, stop = self._blocks.edges(number, number + 1)
        return by_segment(number + (offsets >= (start + stop) // 2), offsets, self._in_window)

    def _in_window(self, number: int, offsets: Positions) -> Positions:
        last = self._last
        if last is None or last[0] != number:
            late, early = self._half(number - 1, late=True), self._half(number, late=False)
            keys, sources = np.concatenate((late, early), axis=1)
            start = int(self._blocks.edges(number, number)[0]) - late.shape[1]
            self._last = last = (number, start, sources[np.argsort(keys, kind="stable")])
        _, start, sources = last
        return sources[offsets - start]

    def _half(self, number: int, *, late: bool) -> Positions:
        """Return the sort keys and the offsets of half a block, as two rows."""
        if not 0 <= number < self._blocks.count:
            return np.empty((2, 0), dtype=np.int64)
        start, stop = self._blocks.edges(number, number + 1).tolist()
        keys = spread(self._key, start, stop, self._width, self._total)
        chosen = halves(keys)[late]
        return np.stack((keys[chosen], chosen + start))
