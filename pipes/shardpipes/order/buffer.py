"""The classic buffer shuffle, as a function of the position.

Each output is taken from a random slot of the buffer, and the next input fills that slot.
"""

import numpy as np

from shardpipes.order.keys import Positions, below, derive, span
from shardpipes.order.permutation import shuffled
from shardpipes.order.routing import by_segment


def slots(key: int, size: int, start: int, stop: int) -> Positions:
    """Return the slot that each output from `start` to `stop` is taken from."""
    return below(key, span(start, stop), size)


def drain_order(key: int, size: int) -> Positions:
    """The order in which the slots are emptied once the input has ended."""
    return shuffled(derive(key, "drain"), size)


def reach(size: int) -> int:
    """Return a delay, in items, that hardly any item exceeds in a buffer of `size`.

    The chance that an item is still in the buffer falls by a factor of e every `size` outputs.
    """
    return size * (size.bit_length() + 8)


class BufferOrder:
    """The order of a buffer of `size`, computed at any position without running from the start."""

    def __init__(self, key: int, size: int, total: int) -> None:
        self._key = key
        self._size = min(size, total)
        self._swaps = total - self._size  # the outputs before the input ends
        self._stride = max(self._size, 4096)  # the outputs that are computed at once
        self._known = (0, span(0, self._size))  # a position, and each slot's input there
        self._last: tuple[int, Positions] | None = None

    def __call__(self, positions: Positions) -> Positions:
        starts = np.where(
            positions < self._swaps, positions - positions % self._stride, self._swaps
        )
        return by_segment(
            starts, positions, lambda start, group: self._outputs(start)[group - start]
        )

    def _outputs(self, start: int) -> Positions:
        """Return the inputs that come out in the stride at `start`, or in the final draining."""
        last = self._last  # read once, as a prefetch thread may be here too
        if last is None or last[0] != start:
            held = self._held_at(start)
            if start == self._swaps:
                outputs = held[drain_order(self._key, self._size)]
            else:
                chosen = slots(self._key, self._size, start, min(start + self._stride, self._swaps))
                outputs = held[chosen]
                # NumPy has a radix sort for up to 16 bits.
                by_slot = np.argsort(chosen.astype(np.min_scalar_type(self._size)), kind="stable")
                again = np.flatnonzero(np.diff(chosen[by_slot]) == 0)
                outputs[by_slot[again + 1]] = by_slot[again] + start + self._size
            self._last = last = (start, outputs)
        return last[1]

    def _held_at(self, position: int) -> Positions:
        """Return the input in each slot at `position`, by looking back to the slot's last write."""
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
