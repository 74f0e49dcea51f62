"""Dealing the batches of a fixed number of lanes to any number of ranks.

Batch `n` of lane `i` stands at position `n * lanes + i` of one global order. Each turn covers the
next `ranks` positions, one for each rank, and seats them so that a rank meets few lanes: at most
`ceil(lanes / ranks) + 1`. Saved states go by this seating, so it is part of their format.
"""

from dataclasses import dataclass
from math import gcd


@dataclass(frozen=True)
class Schedule:
    lanes: int
    ranks: int
    start: int = 0  # the first position of turn 0

    def first(self, turn: int) -> int:
        """The first position of a turn."""
        return self.start + turn * self.ranks

    def position(self, rank: int, turn: int) -> int:
        first = self.first(turn)
        seating = _offset if self.ranks <= self.lanes else _crowded_offset
        return first + seating(rank, self.ranks, self.lanes, first % self.lanes)

    def lanes_of(self, rank: int) -> list[int]:
        period = self.lanes // gcd(self.lanes, self.ranks)
        return sorted({self.position(rank, turn) % self.lanes for turn in range(period)})

    def may_be_shared(self, lane: int) -> bool:
        """Only the last lanes are ever seated elsewhere."""
        return self.lanes % self.ranks != 0 and lane > self.lanes - self.ranks

    def workers_of(self, rank: int, workers: int) -> dict[int, int]:
        """The worker that runs each of a rank's lanes."""
        return {lane: place % workers for place, lane in enumerate(self.lanes_of(rank))}

    def batches_before(self, lane: int, turn: int) -> int:
        """How many batches of `lane` come before a turn."""
        return -((lane - self.first(turn)) // self.lanes)


def _offset(rank: int, ranks: int, lanes: int, lead: int) -> int:
    """Where in a turn that begins with lane `lead` a rank sits, if there are lanes enough.

    Lane `i` goes to rank `i % ranks`. In a turn that wraps around, the last lanes count as
    negative, and so go to the last ranks.
    """
    return (rank - (lead - lanes if lead + ranks > lanes else lead)) % ranks


def _crowded_offset(rank: int, ranks: int, lanes: int, lead: int) -> int:
    """The same for more ranks than lanes. Only the ranks below `lanes` meet two lanes.

    Every lane gives `rounds` batches to a turn, and `spare` lanes give one more. Most ranks stay
    with one lane. The others form `spare` chains, each of which takes one of the extra batches:
    its ranks after that batch move down by one lane of the chain.
    """
    rounds, spare = divmod(ranks, lanes)
    if rank >= lanes + spare:
        round_, lane = divmod(rank - lanes - spare, lanes)
        return round_ * lanes + (lane - lead) % lanes
    lane = seat = (rank + spare) % (lanes + spare)
    if spare:
        chain = seat % spare
        extra = _offset(chain, spare, lanes, lead)
        wrapped = lead + extra < lanes < lead + spare
        taker = lanes + (chain - lanes) % spare if wrapped else (lead + extra) % lanes + spare
        if seat == taker:
            return rounds * lanes + extra
        lane -= spare * (seat > taker)
    return (rounds - 1) * lanes + (lane - lead) % lanes
