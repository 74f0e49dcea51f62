"""The classic buffer shuffle, as a function of the position.

Each output is taken from a random slot of the buffer, and the next input fills that slot.
"""

import math

import numpy as np

from shardpipes.order.keys import Positions, below, derive, span
from shardpipes.order.permutation import shuffled
from shardpipes.order.routing import by_segment, divided, inverse

# A counted input that is longer than this gets `GridBufferOrder`. It decides orders.
SIMULATION_LIMIT = 1 << 16
# The table of `GridBufferOrder` holds each row this often. It is a prime, so that the table's
# length seldom divides that of a cycle's lap.
_DRAWS_OF_A_ROW = 127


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

    def slots(self, start: int, stop: int) -> Positions:
        """Return the slot that each output from `start` to `stop` is taken from."""
        return slots(self._key, self._size, start, stop)

    def _outputs(self, start: int) -> Positions:
        """Return the inputs that come out in the stride at `start`, or in the final draining."""
        last = self._last  # read once, as a prefetch thread may be here too
        if last is None or last[0] != start:
            held = self._held_at(start)
            if start == self._swaps:
                outputs = held[drain_order(self._key, self._size)]
            else:
                chosen = self.slots(start, min(start + self._stride, self._swaps))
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
            chosen = self.slots(start, stop)
            np.maximum.at(held, chosen, span(start, stop) + self._size)
            stop = start
        held = np.where(held < 0, earlier, held)
        self._known = (position, held)
        return held


class GridBufferOrder(BufferOrder):
    """A buffer shuffle in which an output costs the same, however few of the others are needed.

    The slots form a grid that is about square, and `size` is rounded down to fill it. A round of
    outputs takes one slot from each column. It visits the columns in a shuffled order, which each
    round shifts at random. The rows are drawn from one table, which each column reads in a circle
    from a start of its own. So a second table can say how many rounds ago a slot was last filled.
    """

    def __init__(self, key: int, size: int, total: int) -> None:
        self._width = math.isqrt(size)
        height = size // self._width
        super().__init__(key, self._width * height, total)
        self._columns = shuffled(derive(key, "columns"), self._width)
        self._turns = inverse(self._columns)
        period = height * _DRAWS_OF_A_ROW
        self._starts = below(derive(key, "starts"), span(0, self._width), period)
        self._rows = shuffled(derive(key, "rows"), period) % height
        draws_by_row = np.argsort(self._rows, kind="stable").reshape(height, -1)
        self._waits = np.empty_like(self._rows)
        self._waits[draws_by_row] = (draws_by_row - np.roll(draws_by_row, 1, axis=1)) % period

    def __call__(self, positions: Positions) -> Positions:
        rounds, columns, entries = self._drawn(positions)
        filled = rounds - self._waits[entries]
        turns = self._turns.take(columns - self._shift(filled))  # A negative index wraps around.
        inputs: Positions = self._size + filled * self._width + turns
        if (first := np.flatnonzero(filled < 0)).size:
            inputs[first] = self._rows[entries[first]] * self._width + columns[first]
        if (last := np.flatnonzero(positions >= self._swaps)).size:
            inputs[last] = super().__call__(positions[last])
        return inputs

    def slots(self, start: int, stop: int) -> Positions:
        _, columns, entries = self._drawn(span(start, stop))
        return self._rows[entries] * self._width + columns

    def _drawn(self, positions: Positions) -> tuple[Positions, Positions, Positions]:
        """Return each output's round, its column, and the entry of the table that has its row."""
        rounds, turns = divided(positions, self._width)
        _, columns = divided(self._columns[turns] + self._shift(rounds), self._width)
        return rounds, columns, divided(self._starts[columns] + rounds, self._rows.size)[1]

    def _shift(self, rounds: Positions) -> Positions:
        return below(self._key, rounds, self._width)
