"""From what the ranks of one layout had delivered to what a rank of another has left."""

from collections import defaultdict
from collections.abc import Sequence

from shardpipes.order.schedule import Schedule
from shardpipes.order.steps import ENDLESS
from shardpipes.state.lanes import Backlog, Head, LaneProgress
from shardpipes.state.requests import LanePosition

_NOTHING = Backlog(ENDLESS)


def resized(old: Sequence[LaneProgress], rank: int, ranks: int) -> LaneProgress:
    """`old` is the progress of every rank, on one schedule."""
    before, sharers = old[0].schedule, defaultdict(list)
    for one in old:
        for lane in one.places:
            sharers[lane].append(one)
    busy = [one.turn for one in old if any(one.places.values())]
    schedule = Schedule(before.lanes, ranks, before.first(min(busy, default=0)))
    new = LaneProgress(schedule, rank, {})
    for lane in schedule.lanes_of(rank):
        new.places[lane], new.backlogs[lane] = None, _NOTHING
        if going := [one for one in sharers[lane] if one.places[lane] is not None]:
            inherited = going[0].backlog(lane)
            first = max(
                before.batches_before(lane, min(one.turn for one in going)), inherited.first
            )
            turns = {one.rank: one.turn if one.places[lane] else None for one in sharers[lane]}
            heads = (*inherited.heads, Head(before, turns))
            position = first * before.lanes + lane
            new.backlogs[lane] = Backlog(
                first, tuple(one for one in heads if one.reaches(position))
            )
            new.places[lane] = _latest_place(going, lane, first)
    return new


def inferred(known: Sequence[LaneProgress], rank: int, taken: int) -> LaneProgress | None:
    """The progress of a rank with one lane, after it has taken so many batches, if that follows."""
    schedule = known[0].schedule
    [lane] = schedule.lanes_of(rank)
    sharers = [one for one in known if lane in one.places]
    backlog, turn = sharers[0].backlog(lane), 0
    progress = LaneProgress(schedule, rank, {lane: None}, 0, {lane: backlog})
    if backlog == _NOTHING:
        return progress
    if backlog.heads:
        return None
    while not backlog.holds(schedule.position(rank, turn), schedule.lanes):
        turn += 1
    progress.turn = turn + taken
    progress.places[lane] = _latest_place(
        sharers, lane, schedule.batches_before(lane, turn + taken)
    )
    return progress


def _latest_place(sharers: Sequence[LaneProgress], lane: int, limit: int) -> LanePosition:
    places = (one.places[lane] for one in sharers)
    usable = (place for place in places if place is not None and place.number <= limit)
    return max(usable, key=lambda place: place.number, default=LanePosition(0, None))
