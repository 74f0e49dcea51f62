"""Shuffles inside one lane that move a sample no further than about one block."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from shardpipes.order.keys import Positions, below, derive, span
from shardpipes.order.permutation import Permutation, shuffled
from shardpipes.order.routing import edges_of, piece_of, piecewise

JITTER_GROUP = 16
KEY_SCALE = 256  # sort keys are fixed-point, so that small blocks have few ties


def jitter(key: int, block: int, count: int = JITTER_GROUP) -> Positions:
    """`count` changes of length, each within a quarter of `block`, that sum to zero."""
    half = below(key, span(0, count // 2), block // 4 + 1)
    changes = np.concatenate((half, -half, np.zeros(count % 2, dtype=np.int64)))
    return changes[shuffled(derive(key, "order"), count)]


def spread(key: int, start: int, stop: int, window: int, end: int | None) -> Positions:
    """Sort keys that move each offset by up to half a window, bouncing off the lane's ends."""
    offsets = span(start, stop)
    width = window * KEY_SCALE
    keys = np.abs(offsets * KEY_SCALE + KEY_SCALE // 2 + below(key, offsets, width) - width // 2)
    return keys if end is None else np.minimum(keys, 2 * end * KEY_SCALE - keys)


def halves(keys: Positions) -> tuple[Positions, Positions]:
    """The places of the smaller half of `keys` and of the larger, each in the keys' order."""
    ranked = np.argsort(keys, kind="stable")
    return ranked[: ranked.size // 2], ranked[ranked.size // 2 :]


class PieceShuffle:
    """Permutes inside each of the consecutive pieces between `edges`."""

    def __init__(self, key: int, edges: Positions) -> None:
        self._edges = edges
        self._permutation = lru_cache(2)(
            lambda piece: Permutation(
                derive(key, int(edges[piece])), int(edges[piece + 1] - edges[piece])
            )
        )

    def __call__(self, offsets: Positions) -> Positions:
        return piecewise(piece_of(self._edges, offsets), offsets, self._inside)

    def _inside(self, piece: int, offsets: Positions) -> Positions:
        start = self._edges[piece]
        moved: Positions = start + self._permutation(piece)(offsets - start)
        return moved


class _EvenBlocks:
    """A lane cut into blocks of at most `block`, all alike, so that the last mixes as well."""

    def __init__(self, total: int, block: int) -> None:
        self.count = max(-(-total // block), 1)
        self.size, self._longer = divmod(total, self.count)

    def edges(self, first: int, stop: int) -> Positions:
        numbers = span(first, min(stop, self.count) + 1)
        return numbers * self.size + np.minimum(numbers, self._longer)

    def number(self, offsets: Positions) -> Positions:
        return np.maximum(offsets // (self.size + 1), (offsets - self._longer) // self.size)


def block_shuffle(
    key: int, total: int, block: int, *, ragged: bool
) -> Callable[[Positions], Positions]:
    """py1b, or py1br if `ragged`. Edges are made a group at a time, to keep memory flat."""
    blocks = _EvenBlocks(total, block)

    @lru_cache(1)
    def group(number: int) -> PieceShuffle:
        edges = blocks.edges(number * JITTER_GROUP, (number + 1) * JITTER_GROUP)
        if ragged:
            edges += edges_of(jitter(derive(key, "jitter", number), blocks.size, edges.size - 1))
        return PieceShuffle(key, edges)

    return lambda offsets: piecewise(
        blocks.number(offsets) // JITTER_GROUP, offsets, lambda number, at: group(number)(at)
    )


class SpreadShuffle:
    """py1e. Window k is the late half of block k - 1 and the early half of block k, merged."""

    def __init__(self, key: int, total: int, block: int) -> None:
        self._key, self._total, self._width = key, total, min(block, total)
        self._blocks = _EvenBlocks(total, block)
        self._last: tuple[int, int, Positions] | None = None

    def __call__(self, offsets: Positions) -> Positions:
        return piecewise(self._blocks.number(offsets), offsets, self._in_block)

    def _in_block(self, number: int, offsets: Positions) -> Positions:
        start, stop = self._blocks.edges(number, number + 1)
        return piecewise(number + (offsets >= (start + stop) // 2), offsets, self._in_window)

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
        """The sort keys and the offsets of half a block."""
        if not 0 <= number < self._blocks.count:
            return np.empty((2, 0), dtype=np.int64)
        start, stop = self._blocks.edges(number, number + 1).tolist()
        keys = spread(self._key, start, stop, self._width, self._total)
        chosen = halves(keys)[late]
        return np.stack((keys[chosen], chosen + start))
