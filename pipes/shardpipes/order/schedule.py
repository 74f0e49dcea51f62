"""Assigning the batches of a fixed number of lanes to any number of ranks.

Batch `n` of lane `i` is at position `n * lanes + i` of one global order. Each turn covers the next
`ranks` positions, one for each rank. They are assigned so that a rank reads few lanes: at most
`ceil(lanes / ranks) + 1`. Saved checkpoints depend on this assignment, so it must never change.
"""

from dataclasses import dataclass
from math import gcd


@dataclass(frozen=True)
class Schedule:
    """Says which rank delivers which batch of which lane, in each turn."""

    lanes: int
    ranks: int
    start: int = 0  # the first position of turn 0

    def first(self, turn: int) -> int:
        """The first position of a turn."""
        return self.start + turn * self.ranks

    def position(self, rank: int, turn: int) -> int:
        """Return the global position of the batch that `rank` delivers in `turn`."""
        first = self.first(turn)
        offset_in_turn = _offset if self.ranks <= self.lanes else _offset_with_few_lanes
        return first + offset_in_turn(rank, self.ranks, self.lanes, first % self.lanes)

    def lanes_of(self, rank: int) -> list[int]:
        """Return the lanes from which `rank` ever delivers a batch."""
        period = self.lanes // gcd(self.lanes, self.ranks)
        return sorted({self.position(rank, turn) % self.lanes for turn in range(period)})

    def may_be_shared(self, lane: int) -> bool:
        """Whether several ranks may deliver batches of `lane`. Only the last lanes are shared."""
        return self.lanes % self.ranks != 0 and lane > self.lanes - self.ranks

    def workers_of(self, rank: int, workers: int) -> dict[int, int]:
        """The worker that runs each of a rank's lanes."""
        return {lane: index % workers for index, lane in enumerate(self.lanes_of(rank))}

    def batches_before(self, lane: int, turn: int) -> int:
        """How many batches of `lane` come before a turn."""
        return -((lane - self.first(turn)) // self.lanes)


def _offset(rank: int, ranks: int, lanes: int, lead: int) -> int:
    """Return a rank's offset in a turn that begins with lane `lead`, if `ranks <= lanes`.

    Lane `i` goes to rank `i % ranks`. In a turn that wraps around, the last lanes count as
    negative, and so go to the last ranks.
    """
    return (rank - (lead - lanes if lead + ranks > lanes else lead)) % ranks


def _offset_with_few_lanes(rank: int, ranks: int, lanes: int, lead: int) -> int:
    """Like `_offset`, for more ranks than lanes. Only the ranks below `lanes` read two lanes.

    Every lane gives `rounds` batches to a turn, and `spare` lanes give one more. Most ranks stay
    with one lane. The others form `spare` chains. Each chain takes one of the extra batches, and
    the ranks after that batch move down by one lane of the chain.
    """
    rounds, spare = divmod(ranks, lanes)
    if rank >= lanes + spare:
        round_, lane = divmod(rank - lanes - spare, lanes)
        return round_ * lanes + (lane - lead) % lanes
    lane = slot = (rank + spare) % (lanes + spare)
    if spare:
        chain = slot % spare
        extra = _offset(chain, spare, lanes, lead)
        wrapped = lead + extra < lanes < lead + spare
        taker = lanes + (chain - lanes) % spare if wrapped else (lead + extra) % lanes + spare
        if slot == taker:
            return rounds * lanes + extra
        lane -= spare * (slot > taker)
    return (rounds - 1) * lanes + (lane - lead) % lanes
