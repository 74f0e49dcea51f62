"""Resuming an uncounted pipe on another number of ranks.

The lanes and their global order (see `lanes.py`) stay the same; only their assignment to ranks
changes. The new schedule starts where the slowest old rank stood, and each lane gets a `Backlog`,
so that batches which faster ranks had delivered are not delivered again.

For example, with 4 lanes on 2 ranks, rank 0 has delivered the global positions 0, 2 and 4, and rank
1 only position 1. The new schedule starts at position 2. The four lanes continue with their batches
2, 1, 1 and 0, so the new ranks pass over positions 2 and 4.
"""

from collections import defaultdict
from collections.abc import Sequence

from shardpipes.order.schedule import Schedule
from shardpipes.order.steps import ENDLESS
from shardpipes.state.lanes import Backlog, EarlierDeliveries, LaneProgress
from shardpipes.state.requests import LanePosition

_NO_BATCHES = Backlog(ENDLESS)


def resized(old: Sequence[LaneProgress], rank: int, ranks: int) -> LaneProgress:
    """The progress of `rank` among `ranks` new ranks, given that of all the `old` ranks."""
    # `sharers` has, for each lane, the progress of the old ranks that read it.
    old_schedule, sharers = old[0].schedule, defaultdict(list)
    for progress in old:
        for lane in progress.positions:
            sharers[lane].append(progress)
    # The new schedule starts at the turn of the slowest rank that has batches left.
    unfinished_turns = [progress.turn for progress in old if any(progress.positions.values())]
    start = old_schedule.first(min(unfinished_turns, default=0))
    schedule = Schedule(old_schedule.lanes, ranks, start)
    new = LaneProgress(schedule, rank, {})
    for lane in schedule.lanes_of(rank):
        new.positions[lane], new.backlogs[lane] = None, _NO_BATCHES
        unfinished = [sharer for sharer in sharers[lane] if sharer.positions[lane] is not None]
        if unfinished:
            inherited = unfinished[0].backlog(lane)
            first = max(
                old_schedule.batches_before(lane, min(progress.turn for progress in unfinished)),
                inherited.first,
            )
            turns = {
                progress.rank: progress.turn if progress.positions[lane] else None
                for progress in sharers[lane]
            }
            earlier = (*inherited.earlier, EarlierDeliveries(old_schedule, turns))
            position = first * old_schedule.lanes + lane
            new.backlogs[lane] = Backlog(
                first, tuple(past for past in earlier if past.reaches(position))
            )
            new.positions[lane] = _latest_position(unfinished, lane, first)
    return new


def inferred(known: Sequence[LaneProgress], rank: int, taken: int) -> LaneProgress | None:
    """Work out the progress of a rank that has no record, from the `known` ranks of its layout.

    The rank must read a single lane, from which it has had `taken` batches. Returns None if
    that does not determine its turn, because an earlier layout left gaps in the lane.
    """
    schedule = known[0].schedule
    [lane] = schedule.lanes_of(rank)
    sharers = [other for other in known if lane in other.positions]
    backlog, turn = sharers[0].backlog(lane), 0
    progress = LaneProgress(schedule, rank, {lane: None}, 0, {lane: backlog})
    if backlog == _NO_BATCHES:
        return progress
    if backlog.earlier:
        return None
    while not backlog.contains(schedule.position(rank, turn), schedule.lanes):
        turn += 1
    progress.turn = turn + taken
    progress.positions[lane] = _latest_position(
        sharers, lane, schedule.batches_before(lane, turn + taken)
    )
    return progress


def _latest_position(sharers: Sequence[LaneProgress], lane: int, limit: int) -> LanePosition:
    """The latest position that any of the ranks saved in `lane`, up to batch number `limit`."""
    positions = (sharer.positions[lane] for sharer in sharers)
    usable = (
        position for position in positions if position is not None and position.number <= limit
    )
    return max(usable, key=lambda position: position.number, default=LanePosition(0, None))
