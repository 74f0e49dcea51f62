"""Assigning files whose record counts are unknown to workers or lanes, balanced by bytes."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardpipes.order.keys import Positions, below, derive, span
from shardpipes.order.permutation import shuffled

# To split a file without knowing its count, record n is put at n * _GOLDEN on a circle, and each
# lane takes an arc. The golden ratio spreads any range of records evenly around the circle.
_CIRCLE = 1 << 32
_GOLDEN = 2654435769
# A cut within 1/_SNAP of a lane from a file's edge moves there, so that only one lane reads the
# file.
_SNAP = 50


class FileSlice(NamedTuple):
    """The records of a file that one worker or lane reads.

    They are numbers `first`, `first + stride` and so on, and with `arc` only those on that arc.
    """

    file: int
    size: int  # the slice's share of the file's bytes
    first: int = 0
    stride: int = 1
    arc: tuple[int, int] | None = None  # its start and its length

    def numbers(self, start: int, stop: int) -> Positions:
        """Return the numbers of the slice's records from `start` to `stop`."""
        numbers = span(start + (self.first - start) % self.stride, stop, self.stride)
        if self.arc is None:
            return numbers
        along = (numbers * _GOLDEN - self.arc[0]) & (_CIRCLE - 1)
        return numbers[np.flatnonzero(along < self.arc[1])]


def lane_share(sizes: Sequence[int], key: int | None, lane: int, lanes: int) -> list[FileSlice]:
    """Return one lane's slices, when the files' bytes are cut into `lanes` equal ranges.

    A file that a cut falls in is split by record.
    """
    slices = _ordered_files(sizes, key)
    # Sizes are multiplied by `lanes`, so that even a tiny file can be split among all of them.
    edges = [0, *accumulate(whole.size * lanes for whole in slices)]

    def edge(number: int) -> int:
        exact = edges[-1] * number // lanes
        after = bisect_left(edges, exact)
        nearest = min(edges[max(after - 1, 0) : after + 1], key=lambda near: abs(near - exact))
        return nearest if abs(nearest - exact) * _SNAP * lanes <= edges[-1] else exact

    start, stop = edge(lane), edge(lane + 1)
    share = []
    for index in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
        file, size = slices[index].file, slices[index].size * lanes
        low, high = max(start - edges[index], 0), min(stop - edges[index], size)
        rotation = 0 if key is None else derive(key, "arc", file) % _CIRCLE
        first, last = low * _CIRCLE // size, high * _CIRCLE // size
        arc = None if high - low == size else (first + rotation, last - first)
        share.append(FileSlice(file, -((low - high) // lanes), arc=arc))
    return [file_slice for file_slice in share if file_slice.size]


def equal_share(
    sizes: Sequence[int], key: int | None, rank: int, ranks: int, worker: int, workers: int
) -> list[FileSlice]:
    """Like `worker_share`, but files are cut so that all workers get equally many bytes."""
    if sum(map(bool, sizes)) <= 1:  # Every n-th record is exact even where there are few.
        return worker_share(sizes, key, rank, ranks, worker, workers)
    # With a random shift each worker is equally likely to get any record, so records are repeated
    # equally often even if their sizes differ from file to file.
    shift = 0 if key is None else derive(key, "shift")
    count = ranks * workers
    return lane_share(sizes, key, (rank * workers + worker + shift) % count, count)


def _ordered_files(sizes: Sequence[int], key: int | None) -> list[FileSlice]:
    """Return the files that are not empty, shuffled if there is a `key`."""
    slices = [FileSlice(file, size) for file, size in enumerate(sizes) if size]
    if key is None:
        return slices
    return [slices[index] for index in shuffled(derive(key, "files"), len(slices)).tolist()]


def worker_share(
    sizes: Sequence[int], key: int | None, rank: int, ranks: int, worker: int, workers: int
) -> list[FileSlice]:
    """Return one worker's slices in reading order. With no `key`, nothing is random."""
    slices = _ordered_files(sizes, key)
    # Every worker gets a whole file if there are enough, even where that costs some balance.
    of_rank = _share(slices, key, rank, ranks, min(workers, len(slices) // ranks))
    return _share(of_rank, key if key is None else derive(key, rank), worker, workers, 1)


def _share(
    slices: list[FileSlice], key: int | None, reader: int, readers: int, least: int
) -> list[FileSlice]:
    """Divide `slices` among `readers` ranks or workers, and return those of number `reader`.

    Each slice goes to the reader with the fewest bytes so far, but every reader gets at least
    `least` slices.
    """
    if readers == 1 or not slices:
        return slices
    if key is not None:
        reader = int(shuffled(derive(key, "seats"), readers)[reader])
    if len(slices) < readers:
        return [_split(slices, readers)[reader]]
    weights = [file_slice.size for file_slice in slices]
    if key is not None:
        # Largest first balances best. Noise on the sizes makes the shares differ between epochs.
        blur = below(derive(key, "blur"), span(0, len(slices)), 512).tolist()
        weights = [weight * (768 + noise) for weight, noise in zip(weights, blur, strict=True)]
    loads = [(0, number, 0) for number in range(readers)]
    owed, chosen = least * readers, []
    largest_first = sorted(range(len(slices)), key=lambda index: -weights[index])
    for assigned, index in enumerate(largest_first):
        load, number, held = heapq.heappop(loads)
        while held >= least and owed == len(slices) - assigned:
            load, number, held = heapq.heappop(loads)
        owed -= held < least
        heapq.heappush(loads, (load + slices[index].size, number, held + 1))
        if number == reader:
            chosen.append(index)
    return [slices[index] for index in sorted(chosen)]


def _split(slices: list[FileSlice], readers: int) -> list[FileSlice]:
    """Split the slices by record until there is one for each reader. Larger ones are split more."""
    counts = [1] * len(slices)
    largest = [(-file_slice.size, index) for index, file_slice in enumerate(slices)]
    heapq.heapify(largest)
    for _ in range(readers - len(slices)):
        _, index = heapq.heappop(largest)
        counts[index] += 1
        heapq.heappush(largest, (-(slices[index].size // counts[index]), index))
    return [
        FileSlice(file, size // count, first + stride * number, stride * count)
        for (file, size, first, stride, _), count in zip(slices, counts, strict=True)
        for number in range(count)
    ]
