"""Dealing files of unknown counts to consumers, balanced by bytes."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from shardpipes.order.keys import below, derive, span
from shardpipes.order.permutation import shuffled


class Share(NamedTuple):
    """Records `first`, `first + stride` and so on of a file."""

    file: int
    size: int
    first: int = 0
    stride: int = 1


def deal(
    sizes: Sequence[int], key: int | None, rank: int, ranks: int, worker: int, workers: int
) -> list[Share]:
    """One consumer's shares in reading order. With no `key`, nothing is random."""
    shares = [Share(file, size) for file, size in enumerate(sizes) if size]
    if key is not None:
        shares = [shares[place] for place in shuffled(derive(key, "files"), len(shares)).tolist()]
    # Every worker gets a whole file if there are enough, even where that costs some balance.
    of_rank = _hand(shares, key, rank, ranks, min(workers, len(shares) // ranks))
    return _hand(of_rank, key if key is None else derive(key, rank), worker, workers, 1)


def _hand(shares: list[Share], key: int | None, seat: int, seats: int, least: int) -> list[Share]:
    if seats == 1 or not shares:
        return shares
    if key is not None:
        seat = int(shuffled(derive(key, "seats"), seats)[seat])
    if len(shares) < seats:
        return [_split(shares, seats)[seat]]
    weights = [share.size for share in shares]
    if key is not None:
        # Largest first balances best. Blurring the sizes makes each epoch's hands differ.
        blur = below(derive(key, "blur"), span(0, len(shares)), 512).tolist()
        weights = [weight * (768 + by) for weight, by in zip(weights, blur, strict=True)]
    loads = [(0, number, 0) for number in range(seats)]
    owed, mine = least * seats, []
    for dealt, place in enumerate(sorted(range(len(shares)), key=lambda at: -weights[at])):
        load, number, held = heapq.heappop(loads)
        while held >= least and owed == len(shares) - dealt:
            load, number, held = heapq.heappop(loads)
        owed -= held < least
        heapq.heappush(loads, (load + shares[place].size, number, held + 1))
        if number == seat:
            mine.append(place)
    return [shares[place] for place in sorted(mine)]


def _split(shares: list[Share], seats: int) -> list[Share]:
    """Cut the shares into `seats` pieces, the larger ones into more."""
    pieces = [1] * len(shares)
    largest = [(-share.size, place) for place, share in enumerate(shares)]
    heapq.heapify(largest)
    for _ in range(seats - len(shares)):
        _, place = heapq.heappop(largest)
        pieces[place] += 1
        heapq.heappush(largest, (-(shares[place].size // pieces[place]), place))
    return [
        Share(file, size // count, first + stride * piece, stride * count)
        for (file, size, first, stride), count in zip(shares, pieces, strict=True)
        for piece in range(count)
    ]
