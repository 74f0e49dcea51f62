"""Dealing files of unknown counts to consumers, balanced by bytes."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardpipes.order.keys import Positions, below, derive, span
from shardpipes.order.permutation import shuffled

# Record n of a file lies at n * _GOLDEN on a circle, which fills any arc of it evenly.
_CIRCLE = 1 << 32
_GOLDEN = 2654435769
# A cut within this share of a lane from a file's edge moves there, to save reading the file twice.
_SNAP = 50


class FileSlice(NamedTuple):
    """Records `first`, `first + stride` and so on of a file; with `arc`, only those on that arc."""

    file: int
    size: int
    first: int = 0
    stride: int = 1
    arc: tuple[int, int] | None = None  # its start and its length

    def numbers(self, start: int, stop: int) -> Positions:
        """The slice's records among those from `start` to `stop`."""
        numbers = span(start + (self.first - start) % self.stride, stop, self.stride)
        if self.arc is None:
            return numbers
        along = (numbers * _GOLDEN - self.arc[0]) & (_CIRCLE - 1)
        return numbers[np.flatnonzero(along < self.arc[1])]


def cut(sizes: Sequence[int], key: int | None, lane: int, lanes: int) -> list[FileSlice]:
    """One of `lanes` equal stretches of the files' bytes. A file on a cut is split by record."""
    slices = _in_order(sizes, key)
    # In units that the lanes divide, so that even a tiny file has a piece for each.
    edges = [0, *accumulate(one.size * lanes for one in slices)]

    def edge(number: int) -> int:
        exact = edges[-1] * number // lanes
        after = bisect_left(edges, exact)
        nearest = min(edges[max(after - 1, 0) : after + 1], key=lambda one: abs(one - exact))
        return nearest if abs(nearest - exact) * _SNAP * lanes <= edges[-1] else exact

    start, stop = edge(lane), edge(lane + 1)
    mine = []
    for place in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
        file, size = slices[place].file, slices[place].size * lanes
        low, high = max(start - edges[place], 0), min(stop - edges[place], size)
        turned = 0 if key is None else derive(key, "arc", file) % _CIRCLE
        first, last = low * _CIRCLE // size, high * _CIRCLE // size
        arc = None if high - low == size else (first + turned, last - first)
        mine.append(FileSlice(file, -((low - high) // lanes), arc=arc))
    return [one for one in mine if one.size]


def _in_order(sizes: Sequence[int], key: int | None) -> list[FileSlice]:
    slices = [FileSlice(file, size) for file, size in enumerate(sizes) if size]
    if key is None:
        return slices
    return [slices[place] for place in shuffled(derive(key, "files"), len(slices)).tolist()]


def deal(
    sizes: Sequence[int], key: int | None, rank: int, ranks: int, worker: int, workers: int
) -> list[FileSlice]:
    """One consumer's slices in reading order. With no `key`, nothing is random."""
    slices = _in_order(sizes, key)
    # Every worker gets a whole file if there are enough, even where that costs some balance.
    of_rank = _hand(slices, key, rank, ranks, min(workers, len(slices) // ranks))
    return _hand(of_rank, key if key is None else derive(key, rank), worker, workers, 1)


def _hand(
    slices: list[FileSlice], key: int | None, seat: int, seats: int, least: int
) -> list[FileSlice]:
    if seats == 1 or not slices:
        return slices
    if key is not None:
        seat = int(shuffled(derive(key, "seats"), seats)[seat])
    if len(slices) < seats:
        return [_split(slices, seats)[seat]]
    weights = [one.size for one in slices]
    if key is not None:
        # Largest first balances best. Blurring the sizes makes each epoch's hands differ.
        blur = below(derive(key, "blur"), span(0, len(slices)), 512).tolist()
        weights = [weight * (768 + by) for weight, by in zip(weights, blur, strict=True)]
    loads = [(0, number, 0) for number in range(seats)]
    owed, mine = least * seats, []
    for dealt, place in enumerate(sorted(range(len(slices)), key=lambda at: -weights[at])):
        load, number, held = heapq.heappop(loads)
        while held >= least and owed == len(slices) - dealt:
            load, number, held = heapq.heappop(loads)
        owed -= held < least
        heapq.heappush(loads, (load + slices[place].size, number, held + 1))
        if number == seat:
            mine.append(place)
    return [slices[place] for place in sorted(mine)]


def _split(slices: list[FileSlice], seats: int) -> list[FileSlice]:
    """Cut the slices into `seats` pieces, the larger ones into more."""
    pieces = [1] * len(slices)
    largest = [(-one.size, place) for place, one in enumerate(slices)]
    heapq.heapify(largest)
    for _ in range(seats - len(slices)):
        _, place = heapq.heappop(largest)
        pieces[place] += 1
        heapq.heappush(largest, (-(slices[place].size // pieces[place]), place))
    return [
        FileSlice(file, size // count, first + stride * piece, stride * count)
        for (file, size, first, stride, _), count in zip(slices, pieces, strict=True)
        for piece in range(count)
    ]
