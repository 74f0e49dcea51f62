"""Which rank delivers which batches or samples, once some ranks of an uncounted pipe run short.

Every rank computes the same `Step` from what all ranks have left. A step depends on nothing else,
except its number, so a resumed run makes the same steps as an unbroken one.
"""

from collections import deque
from collections.abc import Sequence
from heapq import heapify, heapreplace
from typing import NamedTuple, TypeAlias

from shardpipes.order.steps import Remainder

# For each rank, the sizes of the batches that it has left, in order. The size of a batch that can't
# be cut, because it is collated already, is `WHOLE`.
Sizes: TypeAlias = Sequence[Sequence[int]]
WHOLE = 0


class Piece(NamedTuple):
    """Samples `start` to `stop` of the batch with this index among those that `owner` has left."""

    owner: int
    batch: int
    start: int = 0
    stop: int | None = None  # None stands for the end of the batch.


class Step(NamedTuple):
    """What each rank delivers in one step."""

    batches: list[list[Piece]]  # by rank; empty for a rank that has no batch in this step
    repeating: frozenset[int] = frozenset()  # the ranks whose batch repeats another's, as padding


def batches_to_give(counts: Sequence[int], step: int) -> list[int]:
    """How many of its `counts` batches each rank puts into a step, so that all ranks get one.

    The result adds up to less than the number of ranks only if `counts` does.
    """
    ranks = len(counts)
    asked = [1] * ranks
    while True:
        given = list(map(min, asked, counts))
        givers = [rank for rank in range(ranks) if given[rank] == asked[rank]]
        if not (givers and (lacking := ranks - sum(given))):
            return given
        # The givers take turns, so that none runs out earlier than it must.
        for number in range(step * lacking, (step + 1) * lacking):
            asked[givers[number % len(givers)]] += 1


def handed_over(given: Sequence[int]) -> Step:
    """The step in which each rank keeps the first of its `given` batches, and sends the others."""
    batches = [
        [Piece(rank, index)]
        for rank, count in enumerate(given)
        for index in (0, *range(count - 1, 0, -1))[:count]
    ]
    return Step(_assigned(batches, len(given)))


def closing_step(sizes: Sizes, step: int, batch_size: int | None, remainder: Remainder) -> Step:
    """The next of an epoch's last steps, given all the batches that are left.

    The batches stay as they are for as long as possible, and are then cut anew. Without a
    `batch_size` they are only split, as joining two might exceed a budget. `remainder` says what
    happens if no cut gives every rank a batch.
    """
    ranks, counts = len(sizes), list(map(len, sizes))
    count, can_level = sum(counts), _can_level(sizes, batch_size)
    if not count:
        return Step([[] for _ in sizes])
    if count >= ranks:
        given = batches_to_give(counts, step)
        rest = [own[taken:] for own, taken in zip(sizes, given, strict=True)]
        is_early = count > (2 if batch_size else 1) * ranks and _can_level(rest, batch_size)
        if is_early or count % ranks == 0 or not can_level:
            return handed_over(given)
    if not can_level:
        return _short_step(sizes, remainder)
    batches = _regrouped(sizes, batch_size) if batch_size else split_largest(sizes, -count % ranks)
    return Step(_assigned(batches, ranks))


def _can_level(sizes: Sizes, batch_size: int | None) -> bool:
    """Whether the batches can be cut into a multiple of the number of ranks."""
    whole, samples = _totals(sizes)
    fewest = whole + -(-samples // batch_size) if batch_size else sum(map(len, sizes))
    return fewest + -fewest % len(sizes) <= whole + samples


def _totals(sizes: Sizes) -> tuple[int, int]:
    """The number of batches that can't be cut, and the number of samples in the others."""
    return sum(own.count(WHOLE) for own in sizes), sum(map(sum, sizes))


def _pieces(sizes: Sizes) -> list[tuple[Piece, int]]:
    """Each batch as one piece, with its size."""
    return [
        (Piece(rank, index), size)
        for rank, own in enumerate(sizes)
        for index, size in enumerate(own)
    ]


def _regrouped(sizes: Sizes, batch_size: int) -> list[list[Piece]]:
    """One step's batches: those that can't be cut, and then new ones of nearly equal sizes."""
    ranks, (whole, samples) = len(sizes), _totals(sizes)
    batches = [[piece] for piece, size in _pieces(sizes) if size == WHOLE]
    if (now := ranks - whole) <= 0:
        return batches
    needed = -(-samples // batch_size)
    later = needed + -(whole + needed) % ranks - now
    each, extra = divmod(min(now * batch_size, samples - later), now)
    quotas = [each + (number < extra) for number in range(now)]
    left: list[deque[tuple[Piece, int]]] = [deque() for _ in sizes]
    for piece, size in _pieces(sizes):
        if size != WHOLE:
            left[piece.owner].append((piece, size))
    # Each new batch begins with one rank's own samples, so that few samples have to be sent.
    busy = {batch[0].owner for batch in batches}
    owners = sorted(range(ranks), key=lambda rank: (rank in busy, not left[rank]))
    new = [_take(left[owner], quota) for owner, quota in zip(owners, quotas, strict=False)]
    pool = deque(entry for own in left for entry in own)
    return batches + [pieces + _take(pool, lacking)[0] for pieces, lacking in new]


def _take(pool: deque[tuple[Piece, int]], count: int) -> tuple[list[Piece], int]:
    """Remove up to `count` samples from `pool`. Also returns how many of them it lacked."""
    pieces = []
    while pool and count:
        piece, size = pool.popleft()
        if size > count:
            pool.appendleft((piece._replace(start=piece.start + count), size - count))
            piece, size = piece._replace(stop=piece.start + count), count
        pieces.append(piece)
        count -= size
    return pieces, count


def split_largest(sizes: Sizes, more: int) -> list[list[Piece]]:
    """The batches, of which the largest are split so that there are `more` more."""
    pieces = _pieces(sizes)
    parts = [1] * len(pieces)
    largest = [(-float(size), number) for number, (_, size) in enumerate(pieces)]
    heapify(largest)
    for _ in range(more):
        number = largest[0][1]
        parts[number] += 1
        heapreplace(largest, (-pieces[number][1] / parts[number], number))
    batches = []
    for (piece, size), count in zip(pieces, parts, strict=True):
        starts = [size * part // count for part in range(count)]
        for start, stop in zip(starts, [*starts[1:], None], strict=True):
            batches.append([piece._replace(start=start, stop=stop)])
    return batches


def _short_step(sizes: Sizes, remainder: Remainder) -> Step:
    """The last step, if there are too few samples to give every rank a batch."""
    ranks, (whole, samples) = len(sizes), _totals(sizes)
    if remainder == "drop":
        return Step([[] for _ in sizes])
    batches = split_largest(sizes, whole + samples - sum(map(len, sizes)))
    by_rank = _assigned(batches, ranks)
    if remainder != "pad":
        return Step(by_rank)
    single = [batch for batch in batches if sizes[batch[0].owner][batch[0].batch] != WHOLE]
    padding, idle = single or batches, [rank for rank in range(ranks) if not by_rank[rank]]
    for number, rank in enumerate(idle):
        by_rank[rank] = padding[number % len(padding)]
    return Step(by_rank, frozenset(idle))


def _assigned(batches: list[list[Piece]], ranks: int) -> list[list[Piece]]:
    """Give each rank its own first batch, and the others in order to the ranks that have none."""
    by_rank: list[list[Piece]] = [[] for _ in range(ranks)]
    others = []
    for batch in batches:
        if by_rank[batch[0].owner]:
            others.append(batch)
        else:
            by_rank[batch[0].owner] = batch
    idle = [rank for rank in range(ranks) if not by_rank[rank]]
    for rank, batch in zip(idle, others, strict=False):
        by_rank[rank] = batch
    return by_rank
