"""The classic buffer shuffle, as a function of the position.

Each output is taken from a random slot of the buffer, and the next input fills that slot.
"""

import math
from functools import cached_property

import numpy as np

from shardpipes.order.keys import Positions, below, derive, span
from shardpipes.order.permutation import shuffled
from shardpipes.order.routing import by_segment, divided, inverse

# These three decide orders. `GridBufferOrder` draws this many slots independently, at first.
GRID_START = 1 << 16
# Smaller buffers get no grid, which would mix them less well and slow a stream down.
SMALLEST_GRID = 1000
# A grid's tables hold each row about this often. It is a prime, so that their length seldom
# divides that of a cycle's lap.
_DRAWS_OF_A_ROW = 127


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
        self._known: tuple[int, Positions] | None = None  # a position, and the slots' inputs there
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
        return below(self._key, span(start, stop), self._size)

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
        known = self._known
        floor, earlier = known if known and known[0] <= position else (0, span(0, self._size))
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

    From `GRID_START` on, its slots come from a `_Grid`. They don't depend on `total`, so a stream,
    whose length is unknown, gets the same order as counted data.
    """

    @cached_property
    def _grid(self) -> "_Grid":
        return _Grid(derive(self._key, "grid"), self._size)

    @cached_property
    def _held_at_grid_start(self) -> Positions:
        return self._held_at(GRID_START)

    def __call__(self, positions: Positions) -> Positions:
        on_grid = (positions >= GRID_START) & (positions < self._swaps)
        return by_segment(on_grid.astype(np.int64), positions, self._inputs)

    def slots(self, start: int, stop: int) -> Positions:
        if stop <= GRID_START:
            return super().slots(start, stop)
        later = self._grid.slots(span(max(start, GRID_START), stop) - GRID_START)
        return np.append(super().slots(start, GRID_START), later) if start < GRID_START else later

    def _inputs(self, on_grid: int, positions: Positions) -> Positions:
        if not on_grid:
            return super().__call__(positions)
        draws = positions - GRID_START
        previous = self._grid.previous(draws)
        inputs: Positions = previous + (GRID_START + self._size)
        if (first := np.flatnonzero(previous < 0)).size:
            inputs[first] = self._held_at_grid_start[self._grid.slots(draws[first])]
        return inputs


class _Grid:
    """Random draws of slots, for which a table says when the same slot was last drawn.

    The slots form a grid that is about square. A round of draws takes one slot from each column.
    It visits the columns in a shuffled order, which each round shifts at random. The rows come from
    a table, which each column reads in a circle from a start of its own. The first columns may have
    one slot more than the others, and read a second table.
    """

    def __init__(self, key: int, size: int) -> None:
        self._key, self._width = key, math.isqrt(size)
        height, taller_columns = divmod(size, self._width)
        self._period = height * _DRAWS_OF_A_ROW
        self._columns = shuffled(derive(key, "columns"), self._width)
        self._turns = inverse(self._columns)
        self._starts = below(derive(key, "starts"), span(0, self._width), self._period)
        self._table_starts = (span(0, self._width) < taller_columns) * self._period
        entries = shuffled(derive(key, "rows"), self._period)
        tables = (entries % height, entries % (height + 1))
        self._rows = np.concatenate(tables)
        self._waits = np.concatenate([_waits(rows) for rows in tables])

    def slots(self, draws: Positions) -> Positions:
        """Return the slot of each of these draws."""
        _, columns, entries = self._located(draws)
        return self._rows[entries] * self._width + columns

    def previous(self, draws: Positions) -> Positions:
        """Return the last earlier draw of the same slot, or a negative number if there is none."""
        rounds, columns, entries = self._located(draws)
        rounds -= self._waits[entries]
        turns = self._turns.take(columns - self._shift(rounds))  # A negative index wraps around.
        return rounds * self._width + turns

    def _located(self, draws: Positions) -> tuple[Positions, Positions, Positions]:
        """Return each draw's round, its column, and the entry of the tables that has its row."""
        rounds, turns = divided(draws, self._width)
        _, columns = divided(self._columns[turns] + self._shift(rounds), self._width)
        _, entries = divided(self._starts[columns] + rounds, self._period)
        return rounds, columns, self._table_starts[columns] + entries

    def _shift(self, rounds: Positions) -> Positions:
        return below(self._key, rounds, self._width)


def _waits(rows: Positions) -> Positions:
    """Return how far back each entry's row came last, if `rows` is read in a circle."""
    twice = np.tile(rows.astype(np.min_scalar_type(rows.max())), 2)
    by_row = np.argsort(twice, kind="stable")
    waits = np.empty(twice.size, np.int64)
    waits[by_row] = np.diff(by_row, prepend=0)
    return waits[rows.size :]
