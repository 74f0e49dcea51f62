"""One rank's progress through an uncounted pipe, as the plain fields that are saved."""

from typing import Any

from shardpipes.order.lanes import Lanes
from shardpipes.order.schedule import Schedule
from shardpipes.state.lanes import Backlog, Head, LaneProgress
from shardpipes.state.progress import Progress
from shardpipes.state.requests import LanePosition
from shardpipes.state.states import whole
from shardpipes.state.usage import Usage


def fields_of(progress: Progress) -> dict[str, Any]:
    """Fields that have their usual value are left out."""
    fields: dict[str, Any] = {"epoch": progress.epoch, "steps": progress.steps}
    fields |= _given(usage=progress.usage and progress.usage.fields())
    lanes, consumers = progress.by_lane, progress.lanes
    if not progress.steps or lanes is None:
        return fields
    return fields | _given(
        consumers=consumers and {"ranks": consumers.ranks, "workers": consumers.workers},
        resized_at=progress.steps_before,
        start=lanes.schedule.start,
        turn=lanes.turn,
        lanes={str(lane): _lane_fields(lanes, lane) for lane in lanes.places},
        # One rank's copy is enough, and all ranks' would grow with the square of their number.
        shared=lanes.handed != (),
        handed=lanes.rank == 0 and lanes.handed,
        replay=progress.replay,
        fixed_streams=progress.fixed_streams,
        changed=progress.changed,
    )


def progress_of(fields: dict[str, Any], rank: int, ranks: int, named: int | None) -> Progress:
    """`named` is the `lanes=` of the loader that saved it."""
    progress = Progress(fields["epoch"], fields["steps"], changed=fields.get("changed", False))
    progress.usage = Usage.loaded(fields.get("usage", {}))
    if not progress.steps:
        return progress
    progress.steps_before, progress.replay = fields.get("resized_at", 0), fields.get("replay", 0)
    progress.fixed_streams = fields.get("fixed_streams", False)
    progress.lanes = Lanes(**fields["consumers"]) if "consumers" in fields else None
    count = progress.lanes.count if progress.lanes else whole(named, 1)
    schedule = Schedule(count, ranks, fields.get("start", 0))
    progress.by_lane = lanes = LaneProgress(schedule, rank, {}, fields.get("turn", 0))
    lanes.handed = fields.get("handed", None if fields.get("shared") else ())
    for name, lane in fields["lanes"].items():
        heads = tuple(_head_of(head, count) for head in lane.get("heads", ()))
        lanes.backlogs[int(name)] = Backlog(lane.get("first", 0), heads)
        place = LanePosition(lane.get("number", 0), lane.get("place"))
        lanes.places[int(name)] = None if lane.get("ended") else place
    return progress


def _lane_fields(lanes: LaneProgress, lane: int) -> dict[str, Any]:
    place, (first, heads) = lanes.places[lane], lanes.backlog(lane)
    here = _given(ended=True) if place is None else _given(number=place.number, place=place.state)
    return here | _given(first=first, heads=list(map(_head_fields, heads)))


def _head_fields(head: Head) -> dict[str, Any]:
    return {"ranks": head.schedule.ranks, "start": head.schedule.start, "turns": head.turns}


def _head_of(fields: dict[str, Any], lanes: int) -> Head:
    turns = {int(rank): turn for rank, turn in fields["turns"].items()}
    return Head(Schedule(lanes, fields["ranks"], fields["start"]), turns)


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value or name == "place"}
