"""Handing the batches of an epoch to another number of ranks than they were cut for.

The batches of `bucketbatch`, and batches of batches, are cut once for the whole epoch: for its
first layout, or for the loader's `lanes=`. On other ranks the last ones are split, so that all
ranks make equally many steps. Without `lanes=`, the others are also handed out again, so that each
worker reads few lanes and loads few pools. States depend on this order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes.order.keys import Positions, span
from shardpipes.order.lanes import Lanes
from shardpipes.order.steps import ENDLESS

# One row for each batch: the number of an original batch, and the start and stop of a slice of it.
Slices: TypeAlias = NDArray[np.int64]
# Returns the size of the original batch with this number.
SizeOf: TypeAlias = Callable[[int], int]


class Resize(NamedTuple):
    """A layout of `ranks` ranks of `workers` workers, from the batch at `position` on."""

    position: int
    ranks: int
    workers: int


class Batches(NamedTuple):
    """An epoch's batches, of which every `consumers`-th one goes to the same worker."""

    length: int
    consumers: int
    slices: Callable[[Positions], Slices]  # Says what the batches at some positions are made of.
    tail: int = 0  # The position from which the last resize split or dropped batches.


def after_resizes(
    length: int, lanes: Lanes, resizes: Sequence[Resize], pool: int, size_of: SizeOf | None
) -> Batches:
    """The `length` batches that were cut for `lanes`, as they are after `resizes`.

    `pool` is the number of batches that are sorted together. If `size_of` is None, batches must
    stay whole, and an incomplete last step is dropped.
    """
    batches = earlier = Batches(length, lanes.count, _whole)
    for resize in resizes:
        # Fixed lanes keep their order, so a layout that never reached its tail leaves no trace.
        if not (lanes.fixed and resize.position <= batches.tail):
            earlier = batches
        batches = _resized(earlier, resize, lanes, pool, size_of)
    return batches


def _whole(positions: Positions) -> Slices:
    return np.stack(np.broadcast_arrays(positions, 0, ENDLESS), axis=1)


def _resized(
    batches: Batches, resize: Resize, lanes: Lanes, pool: int, size_of: SizeOf | None
) -> Batches:
    start, ranks, workers = resize
    consumers, incomplete = ranks * workers, (batches.length - start) % ranks
    end, tail = batches.length, np.empty((0, 3), np.int64)
    if incomplete and size_of is None:
        end -= incomplete
    elif incomplete and size_of is not None and end < ENDLESS:
        # Every lane may end on a batch of one item. The batches to split then come before those.
        for steps in (2, 2 + -(-lanes.count // ranks)):
            end = max(batches.length - incomplete - steps * ranks, start)
            tail = _split(batches.slices(span(end, batches.length)), ranks - incomplete, size_of)
            if len(tail) % ranks == 0:
                break
    window = batches.consumers * consumers * pool

    def earlier_positions(positions: Positions) -> Positions:
        """Map positions after the resize to those before it.

        Within a window, the batches are listed by their earlier worker, and each worker after the
        resize gets a contiguous range of that list.
        """
        windows, offsets = np.divmod(positions - start, window)
        result: Positions = start + windows * window
        sizes = np.minimum(end - result, window)
        for size in np.unique(sizes).tolist():
            chosen, old, new = sizes == size, Lanes(batches.consumers), Lanes(consumers)
            consumer, turn = new.locate(offsets[chosen])
            listed, cuts = new.cuts(size)[consumer] + turn, old.cuts(size)
            owner = np.searchsorted(cuts, listed, side="right") - 1
            result[chosen] += old.position(owner, listed - cuts[owner])
        return result

    def slices(positions: Positions) -> Slices:
        in_tail, earlier = positions >= end, positions.copy()
        if not lanes.fixed:
            moved = (positions >= start) & ~in_tail
            earlier[moved] = earlier_positions(positions[moved])
        result = np.empty((positions.size, 3), np.int64)
        result[~in_tail] = batches.slices(earlier[~in_tail])
        result[in_tail] = tail[positions[in_tail] - end]
        return result

    return Batches(end + len(tail), consumers, slices, end)


def _split(slices: Slices, extra: int, size_of: SizeOf) -> Slices:
    """Halve the largest slice `extra` times, or until each slice has one sample."""
    rows = [(batch, start, min(stop, size_of(batch))) for batch, start, stop in slices.tolist()]
    for _ in range(extra):
        batch, start, stop = largest = max(reversed(rows), key=lambda row: row[2] - row[1])
        if stop - start > 1:
            rows.remove(largest)
            middle = (start + stop) // 2
            rows += [(batch, start, middle), (batch, middle, stop)]
    return np.array(rows, np.int64)
