"""How far one rank has come through the lanes of an uncounted pipe, and what it asks for next.

Without `lanes=`, there is a lane for each consumer of the layout on which the epoch began.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, zip_longest
from typing import Any, NamedTuple

from shardpipes.core.run import Run
from shardpipes.order.schedule import Schedule
from shardpipes.state.requests import LanePosition, Opening, Reply, Request
from shardpipes.state.usage import Usage

# How many of another rank's batches a shared lane may fall behind before it is moved on.
_MOST_BEHIND = 2


class Head(NamedTuple):
    """How far the ranks that shared a lane had each come, on an earlier layout."""

    schedule: Schedule
    turns: dict[int, int | None]  # by rank; None if it had delivered all its batches of the lane

    def delivered(self, position: int) -> bool:
        turn = (position - self.schedule.start) // self.schedule.ranks
        return any(
            (reached is None or turn < reached) and self.schedule.position(rank, turn) == position
            for rank, reached in self.turns.items()
        )

    def reaches(self, position: int) -> bool:
        """Whether anything at or after this position was delivered."""
        firsts = (None if one is None else self.schedule.first(one) for one in self.turns.values())
        return any(first is None or first > position for first in firsts)


class Backlog(NamedTuple):
    """What earlier layouts left of a lane: its batches from `first`, less those of `heads`."""

    first: int = 0
    heads: tuple[Head, ...] = ()

    def holds(self, position: int, lanes: int) -> bool:
        if position // lanes < self.first:
            return False
        return not (self.heads and any(head.delivered(position) for head in self.heads))


class Advance(NamedTuple):
    """What delivering a batch changes. It travels with the batch, which may yet be withheld."""

    turn: int
    places: dict[int, LanePosition | None]


class HandOver(NamedTuple):
    """How many batches each rank gave to others in one step."""

    counts: Sequence[int]


@dataclass
class LaneProgress:
    schedule: Schedule
    rank: int
    places: dict[int, LanePosition | None]  # of this rank's lanes; None once a lane has ended
    turn: int = 0
    backlogs: dict[int, Backlog] = field(default_factory=dict)
    # The batches that each rank has given away on this layout. None if some did, but not how many.
    handed: Sequence[int] | None = ()

    @classmethod
    def at_start(cls, lanes: int, rank: int, ranks: int) -> "LaneProgress":
        schedule = Schedule(lanes, ranks)
        return cls(schedule, rank, dict.fromkeys(schedule.lanes_of(rank), LanePosition(0, None)))

    def backlog(self, lane: int) -> Backlog:
        return self.backlogs.get(lane, _WHOLE)

    def record(self, change: Advance | HandOver) -> None:
        if isinstance(change, HandOver):
            if self.handed is not None:
                self.handed = list(map(sum, zip_longest(self.handed, change.counts, fillvalue=0)))
        else:
            self.turn = change.turn
            self.places.update(change.places)

    def handed_by(self, rank: int) -> int | None:
        return None if self.handed is None else sum(self.handed[rank : rank + 1])

    def copy(self) -> "LaneProgress":
        return replace(self, places=dict(self.places))

    def deliveries(
        self, run: Run, serve: Callable[[Iterator[Request]], Iterator[tuple[Request, Reply]]]
    ) -> Iterator[tuple[Any, Sequence[Advance | Usage]]]:
        """This rank's batches from here on, until all its lanes have ended."""
        going = {lane: place for lane, place in self.places.items() if place is not None}
        moved: dict[int, LanePosition | None] = {}
        for request, reply in serve(self.copy()._requests(run, going)) if going else ():
            if reply is None:
                moved[request.lane] = None
                going.pop(request.lane, None)
                if not going:
                    return
            elif request.turn is None:
                moved[request.lane] = LanePosition(request.number, reply[1])
            else:
                moved[request.lane] = LanePosition(request.number + 1, reply[1])
                used = (Usage.loaded(reply[2]),) if reply[2] else ()
                yield reply[0], (Advance(request.turn + 1, moved), *used)
                moved = {}

    def _requests(self, run: Run, going: dict[int, LanePosition]) -> Iterator[Request]:
        """`going` loses the lanes that are found to have ended, while this runs ahead."""
        schedule, lanes, isolated = self.schedule, self.schedule.lanes, run.hosts_lanes
        hosts = schedule.workers_of(self.rank, run.consumer.workers)
        shared = list(filter(schedule.may_be_shared, going))
        asked: dict[int, int] = {}

        def request(lane: int, number: int, turn: int | None) -> Request:
            opening = None if lane in asked else Opening(run.of_lane(lane), going[lane], isolated)
            asked[lane] = number + (turn is not None)
            return Request(hosts[lane], lane, number, turn, opening)

        for turn in count(self.turn):
            position = schedule.position(self.rank, turn)
            number, lane = divmod(position, lanes)
            if lane in going and number >= (backlog := self.backlog(lane)).first:
                yield request(lane, number, turn if backlog.holds(position, lanes) else None)
            # Others may have a long run of a shared lane, which would stall this rank if it then
            # had to pass over all of it at once.
            for other in shared:
                if other != lane and other in going:
                    due = schedule.batches_before(other, turn)
                    if due - asked.get(other, going[other].number) >= _MOST_BEHIND:
                        yield request(other, due, None)
            if not going:
                return


_WHOLE = Backlog()
