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
from shardpipes.state.requests import ALL, LanePosition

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
                first,
                tuple(past for past in earlier if past.reaches(position)),
                _taken(sharers[lane], lane),
            )
            new.positions[lane] = _latest_position(unfinished, lane, first)
    return new


def _taken(sharers: Sequence[LaneProgress], lane: int) -> dict[int, int]:
    """The most that any of the ranks has recorded as taken from each batch of `lane`."""
    entries = (entry for sharer in sharers for entry in sharer.backlog(lane).taken.items())
    return dict(sorted(entries, key=lambda entry: (entry[1] == ALL, entry[1])))


def _latest_position(sharers: Sequence[LaneProgress], lane: int, limit: int) -> LanePosition:
    """The latest position that any of the ranks saved in `lane`, up to batch number `limit`."""
    positions = (sharer.positions[lane] for sharer in sharers)
    usable = (
        position for position in positions if position is not None and position.number <= limit
    )
    return max(usable, key=lambda position: position.number, default=LanePosition(0, None))
