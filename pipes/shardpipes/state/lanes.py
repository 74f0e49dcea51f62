"""How far one rank has come through the lanes of an uncounted pipe, and what it requests next.

A lane is one independent stream of batches. With `lanes=L` there are L of them. Otherwise there is
one for each worker of each rank of the layout on which the epoch began.

Taking one batch from each lane, round-robin, gives the global order. A turn is the next `ranks`
positions of that order, one for each rank; `order/schedule.py` says which rank gets which. With 4
lanes on 2 ranks:

    global position   0  1 | 2  3 | 4  5
    turn              0  0 | 1  1 | 2  2
    rank              0  1 | 0  1 | 0  1
    lane              0  1 | 2  3 | 0  1
    batch number      0  0 | 0  0 | 1  1

A turn is not always a step: a rank passes over a turn whose lane has ended, or whose batch was
delivered before a resize. If the number of ranks does not divide the number of lanes, some lanes
are shared: several ranks run the same lane, and each discards the batches that are for the others.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from shardpipes.core.run import Run
from shardpipes.order.schedule import Schedule
from shardpipes.state.requests import ALL, LanePosition, Opening, Request, Serve
from shardpipes.state.usage import Usage

# A shared lane is skipped forward once this many of its batches have gone to other ranks.
_MOST_BEHIND = 2


class EarlierDeliveries(NamedTuple):
    """Which batches of a shared lane were delivered on an earlier layout.

    Ranks may save at different steps. Suppose that two ranks share a single lane, and rank 1 has
    delivered batches 0, 2 and 4 while rank 0 has delivered only batch 1. No single batch number
    says that, but the old schedule and `turns={0: 1, 1: 3}` do. A state stores these under "heads".
    """

    schedule: Schedule
    # Each rank's next turn, or None if that rank had delivered all its batches of the lane.
    turns: dict[int, int | None]

    def delivered(self, position: int) -> bool:
        """Whether the lane's batch at this global position was delivered."""
        turn = (position - self.schedule.start) // self.schedule.ranks
        return any(
            (reached is None or turn < reached) and self.schedule.position(rank, turn) == position
            for rank, reached in self.turns.items()
        )

    def reaches(self, position: int) -> bool:
        """Whether any batch at or after this global position may have been delivered."""
        firsts = (
            None if turn is None else self.schedule.first(turn) for turn in self.turns.values()
        )
        return any(first is None or first > position for first in firsts)


class Backlog(NamedTuple):
    """The batches of a lane that were still undelivered when this layout resumed the epoch."""

    first: int = 0  # All of the lane's batches before this one were delivered.
    earlier: tuple[EarlierDeliveries, ...] = ()  # Which of the later batches were delivered too.
    # By batch number, how many samples were delivered out of turn, when the epoch's last steps were
    # cut anew. They are the first of their batch. The value is `ALL` if none is left.
    taken: Mapping[int, int] = {}

    def contains(self, position: int, lanes: int) -> bool:
        """Whether the batch at this global position is among them."""
        if (number := position // lanes) < self.first or self.taken.get(number) == ALL:
            return False
        return not (self.earlier and any(past.delivered(position) for past in self.earlier))

    def taken_from(self, lane: int, lanes: int, number: int) -> int:
        """How many samples of a batch of this `lane` were delivered, or `ALL`."""
        return self.taken.get(number, 0) if self.contains(number * lanes + lane, lanes) else ALL


class Advance(NamedTuple):
    """The change that delivering one batch makes to a `LaneProgress`.

    It travels with the batch and is recorded only on delivery, because batches are fetched ahead.
    """

    turn: int  # The rank's next turn.
    positions: dict[int, LanePosition | None]  # The lanes that moved; None if a lane ended.
    lane: int  # The lane that the batch is from.
    number: int  # The batch's number in that lane.


class Take(NamedTuple):
    """The change of delivering a batch's first `samples`, or `ALL`, out of turn."""

    lane: int
    number: int
    samples: int


class HandOver(NamedTuple):
    """The change of a step in which ranks gave each other samples, so that none can replay it."""


class Cut(NamedTuple):
    """The change of delivering a batch for which `pack(too_long=)` cut or dropped documents."""

    documents: int
    tokens: int


@dataclass
class LaneProgress:
    """One rank's next turn, and its position in each of the lanes that it reads."""

    schedule: Schedule
    rank: int
    positions: dict[int, LanePosition | None]  # This rank's lanes; None once a lane has ended.
    turn: int = 0  # The next turn to deliver.
    backlogs: dict[int, Backlog] = field(default_factory=dict)  # By lane, after a resize.
    # How many batches each rank has sent to others on this layout. None means that some were sent,
    # and that the number is unknown; only a state of format 2 has the numbers.
    handed: Sequence[int] | None = ()
    # What lanes cut after their last batches. It counts with the next batch, or at the epoch's end.
    late_cuts: tuple[Cut, ...] = field(default=(), compare=False)

    @classmethod
    def at_start(cls, lanes: int, rank: int, ranks: int) -> "LaneProgress":
        schedule = Schedule(lanes, ranks)
        return cls(schedule, rank, dict.fromkeys(schedule.lanes_of(rank), LanePosition(0, None)))

    def backlog(self, lane: int) -> Backlog:
        return self.backlogs.get(lane, _ALL_BATCHES)

    def record(self, change: Advance | Take | HandOver) -> None:
        if isinstance(change, HandOver):
            self.handed = None
        elif isinstance(change, Take):
            backlog = self.backlog(change.lane)
            taken = {**backlog.taken, change.number: change.samples}
            self.backlogs = self.backlogs | {change.lane: backlog._replace(taken=taken)}
        else:
            self.turn = change.turn
            self.positions.update(change.positions)

    def handed_by(self, rank: int) -> int | None:
        """How many batches `rank` has sent to other ranks, or None if that is unknown."""
        return None if self.handed is None else sum(self.handed[rank : rank + 1])

    def copy(self) -> "LaneProgress":
        return replace(self, positions=dict(self.positions))

    def deliveries(
        self,
        run: Run,
        serve: Serve,
        reserve: int = 0,
    ) -> Iterator[tuple[Any, Sequence[Advance | Usage | Cut]]]:
        """Yield this rank's remaining batches, each with the changes to record on its delivery.

        For `reserve`, see `Opening`.
        """
        active = {
            lane: position for lane, position in self.positions.items() if position is not None
        }
        # The lanes that have moved since the last delivered batch.
        moved: dict[int, LanePosition | None] = {}
        for request, reply in serve(self.copy()._requests(run, active, reserve)) if active else ():
            if not reply:
                if reply is not None:
                    self.late_cuts += (Cut(**reply.too_long),)
                moved[request.lane] = None
                active.pop(request.lane, None)
                if not active:
                    return
            elif request.turn is None:  # The lane was only skipped forward.
                moved[request.lane] = LanePosition(request.number, reply[1])
            else:
                moved[request.lane] = LanePosition(request.number + 1, reply[1])
                used = (Usage.loaded(reply[2]),) if reply[2] else ()
                cuts, self.late_cuts = self.late_cuts, ()
                cuts += (Cut(**reply[3]),) if reply[3] else ()
                yield (
                    reply[0],
                    (Advance(request.turn + 1, moved, request.lane, request.number), *used, *cuts),
                )
                moved = {}

    def _requests(
        self, run: Run, active: dict[int, LanePosition], reserve: int
    ) -> Iterator[Request]:
        """Yield the requests for this rank's turns, until no lane is `active`.

        This generator runs ahead of the replies. Meanwhile the caller removes each lane that turns
        out to have ended from `active`.
        """
        schedule, lanes, isolated = (
            self.schedule,
            self.schedule.lanes,
            run.lanes_differ_from_workers,
        )
        worker_of = schedule.workers_of(self.rank, run.consumer.workers)
        shared = list(filter(schedule.may_be_shared, active))
        next_batch: dict[int, int] = {}  # Each open lane's next batch, after the requests so far.

        def request(lane: int, number: int, turn: int | None) -> Request:
            opening = None
            if lane not in next_batch:
                backlog, taken = self.backlog(lane), None
                if backlog.taken or (reserve and backlog.earlier):
                    taken = partial(backlog.taken_from, lane, lanes)
                opening = Opening(run.of_lane(lane), active[lane], isolated, reserve, taken)
            next_batch[lane] = number + (turn is not None)
            return Request(worker_of[lane], lane, number, turn, opening)

        for turn in count(self.turn):
            position = schedule.position(self.rank, turn)
            number, lane = divmod(position, lanes)
            if lane in active and number >= (backlog := self.backlog(lane)).first:
                yield request(lane, number, turn if backlog.contains(position, lanes) else None)
            # Keep the shared lanes in pace. Other ranks may get many of a lane's batches in a row,
            # and skipping all of those at once would stall this rank.
            for other in shared:
                if other != lane and other in active:
                    due = schedule.batches_before(other, turn)
                    if due - next_batch.get(other, active[other].number) >= _MOST_BEHIND:
                        yield request(other, due, None)
            if not active:
                return


_ALL_BATCHES = Backlog()
