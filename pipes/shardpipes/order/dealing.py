"""Dealing files of unknown counts to consumers, balanced by bytes."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from shardpipes.order.keys import below, derive, span
from shardpipes.order.permutation import shuffled


class FileSlice(NamedTuple):
    """Records `first`, `first + stride` and so on of a file."""

    file: int
    size: int
    first: int = 0
    stride: int = 1


def deal(
    sizes: Sequence[int], key: int | None, rank: int, ranks: int, worker: int, workers: int
) -> list[FileSlice]:
    """One consumer's slices in reading order. With no `key`, nothing is random."""
    slices = [FileSlice(file, size) for file, size in enumerate(sizes) if size]
    if key is not None:
        slices = [slices[place] for place in shuffled(derive(key, "files"), len(slices)).tolist()]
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
        for (file, size, first, stride), count in zip(slices, pieces, strict=True)
        for piece in range(count)
    ]
