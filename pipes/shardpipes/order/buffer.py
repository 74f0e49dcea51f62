"""The classic buffered shuffle as a function of the position."""

import numpy as np

from shardpipes.order.keys import Positions, below, derive, span
from shardpipes.order.permutation import shuffled
from shardpipes.order.routing import piecewise


def slots(key: int, size: int, start: int, stop: int) -> Positions:
    """The slot that each output from `start` to `stop` leaves, and the next input fills."""
    return below(key, span(start, stop), size)


def drain_order(key: int, size: int) -> Positions:
    """The order in which the slots are emptied once the input has ended."""
    return shuffled(derive(key, "drain"), size)


def reach(size: int) -> int:
    """A delay that hardly any item exceeds: the chance of staying falls by 1/e per buffer."""
    return size * (size.bit_length() + 8)


class BufferOrder:
    """Which input a buffer of `size` emits at each position, without running it from the start."""

    def __init__(self, key: int, size: int, total: int) -> None:
        self._key = key
        self._size = min(size, total)
        self._swaps = total - self._size
        self._stride = max(self._size, 4096)
        self._known = (0, span(0, self._size))
        self._last: tuple[int, Positions] | None = None

    def __call__(self, positions: Positions) -> Positions:
        starts = np.where(
            positions < self._swaps, positions - positions % self._stride, self._swaps
        )
        return piecewise(starts, positions, lambda start, at: self._outputs(start)[at - start])

    def _outputs(self, start: int) -> Positions:
        last = self._last  # read once, as a prefetch thread may be here too
        if last is None or last[0] != start:
            held = self._held_at(start)
            if start == self._swaps:
                outputs = held[drain_order(self._key, self._size)]
            else:
                chosen = slots(self._key, self._size, start, min(start + self._stride, self._swaps))
                outputs = held[chosen]
                by_slot = np.argsort(chosen, kind="stable")
                again = np.flatnonzero(np.diff(chosen[by_slot]) == 0)
                outputs[by_slot[again + 1]] = by_slot[again] + start + self._size
            self._last = last = (start, outputs)
        return last[1]

    def _held_at(self, position: int) -> Positions:
        """The input in each slot, found by looking back until every slot was written."""
        floor, earlier = self._known
        if floor > position:
            floor, earlier = 0, span(0, self._size)
        held = np.full(self._size, -1, dtype=np.int64)
        stop = position
        while stop > floor and held.min() < 0:
            start = max(stop - self._stride, floor)
            chosen = slots(self._key, self._size, start, stop)
            np.maximum.at(held, chosen, span(start, stop) + self._size)
            stop = start
        held = np.where(held < 0, earlier, held)
        self._known = (position, held)
        return held
