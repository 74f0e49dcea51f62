"""Reassigning the remaining batches of an epoch to another number of ranks.

`bucketbatch` sorts each worker's batches in pools, so an epoch that has begun must keep the batches
of its first layout. They are handed out again so that each new worker loads few pools, and the last
ones are split so that all ranks make equally many steps. States depend on this order.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes.order.keys import Positions, span
from shardpipes.order.lanes import Lanes
from shardpipes.order.steps import ENDLESS

# One row for each batch: the number of an original batch, and the start and stop of a slice of it.
Slices: TypeAlias = NDArray[np.int64]


class Resize(NamedTuple):
    """A resume on `ranks` ranks of `workers` workers each, from the batch at `position` on."""

    position: int
    ranks: int
    workers: int


class Batches(NamedTuple):
    """An epoch's batches, of which every `consumers`-th one goes to the same worker."""

    length: int
    consumers: int
    slices: Callable[[Positions], Slices]  # Says what the batches at some positions are made of.


def original(length: int, consumers: int) -> Batches:
    """The batches as the first layout made them."""

    def slices(positions: Positions) -> Slices:
        return np.stack(np.broadcast_arrays(positions, 0, ENDLESS), axis=1)

    return Batches(length, consumers, slices)


def resized(
    batches: Batches, resize: Resize, pool: int, size_of: Callable[[int], int] | None
) -> Batches:
    """`batches` after a resize. `pool` is the number of batches that are sorted together.

    `size_of` gives the size of an original batch. If it is None, batches must stay whole, and an
    incomplete last step is dropped.
    """
    start, ranks, workers = resize
    consumers, incomplete = ranks * workers, (batches.length - start) % ranks
    end, tail = batches.length, np.empty((0, 3), np.int64)
    if incomplete and size_of is None:
        end -= incomplete
    elif incomplete and size_of is not None and end < ENDLESS:
        end = max(end - incomplete - 2 * ranks, start)
        tail = _split(batches.slices(span(end, batches.length)), ranks - incomplete, size_of)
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
        moved = (positions >= start) & ~in_tail
        earlier[moved] = earlier_positions(positions[moved])
        result = np.empty((positions.size, 3), np.int64)
        result[~in_tail] = batches.slices(earlier[~in_tail])
        result[in_tail] = tail[positions[in_tail] - end]
        return result

    return Batches(end + len(tail), consumers, slices)


def _split(slices: Slices, extra: int, size_of: Callable[[int], int]) -> Slices:
    """Halve the largest slice `extra` times, or until each slice has one sample."""
    rows = [(batch, start, min(stop, size_of(batch))) for batch, start, stop in slices.tolist()]
    for _ in range(extra):
        batch, start, stop = largest = max(reversed(rows), key=lambda row: row[2] - row[1])
        if stop - start > 1:
            rows.remove(largest)
            middle = (start + stop) // 2
            rows += [(batch, start, middle), (batch, middle, stop)]
    return np.array(rows, np.int64)
