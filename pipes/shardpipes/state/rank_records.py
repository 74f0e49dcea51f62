"""One rank's progress through an uncounted pipe, as the plain fields that are saved."""

from collections.abc import Callable
from typing import Any

from shardpipes.core.run import Run
from shardpipes.order.lanes import Lanes
from shardpipes.order.schedule import Schedule
from shardpipes.state.lanes import Backlog, EarlierDeliveries, LaneProgress
from shardpipes.state.progress import Progress
from shardpipes.state.requests import LanePosition
from shardpipes.state.usage import Usage
from shardpipes.state.validation import checked_int


def fields_of(
    progress: Progress, of_lane: Callable[[LaneProgress, int], Any] | None = None
) -> dict[str, Any]:
    """The fields to save, with `of_lane` or else `lane_fields` for each lane.

    Optional fields that are 0 or empty are left out.
    """
    fields: dict[str, Any] = {"epoch": progress.epoch, "steps": progress.steps}
    fields |= _nonempty(usage=progress.usage and progress.usage.fields())
    lanes, consumers = progress.by_lane, progress.lanes
    if not progress.steps or lanes is None:
        return fields
    return fields | _nonempty(
        consumers=consumers and {"ranks": consumers.ranks, "workers": consumers.workers},
        resized_at=progress.steps_before_resume,
        start=lanes.schedule.start,
        turn=lanes.turn,
        lanes={str(lane): (of_lane or lane_fields)(lanes, lane) for lane in lanes.positions},
        shared=lanes.handed != (),
        replay=progress.replay,
        fixed_streams=progress.fixed_streams,
        changed=progress.changed,
    )


def workers_of(progress: Progress, run: Run) -> dict[str, int]:
    """The field with the number of workers, which may differ by rank. `lanes=` needs none."""
    # Before its first step, a resumed epoch may already be bound to the saved number.
    layout = run.lanes if progress.steps else progress.lanes or run.lanes
    return {} if run.named_lanes else {"workers": layout.workers}


def progress_of(fields: dict[str, Any], rank: int, ranks: int, named_lanes: int | None) -> Progress:
    """The inverse of `fields_of`. `named_lanes` is the `lanes=` of the loader that saved."""
    progress = Progress(fields["epoch"], fields["steps"], changed=fields.get("changed", False))
    progress.usage = Usage.loaded(fields.get("usage", {}))
    if not progress.steps:
        return progress
    progress.steps_before_resume, progress.replay = (
        fields.get("resized_at", 0),
        fields.get("replay", 0),
    )
    progress.fixed_streams = fields.get("fixed_streams", False)
    progress.lanes = Lanes(**fields["consumers"]) if "consumers" in fields else None
    count = progress.lanes.count if progress.lanes else checked_int(named_lanes, 1)
    schedule = Schedule(count, ranks, fields.get("start", 0))
    progress.by_lane = lanes = LaneProgress(schedule, rank, {}, fields.get("turn", 0))
    lanes.handed = fields.get("handed", None if fields.get("shared") else ())
    for name, lane in fields["lanes"].items():
        earlier = tuple(_earlier_of(entry, count) for entry in lane.get("heads", ()))
        taken = {int(number): count for number, count in lane.get("taken", {}).items()}
        lanes.backlogs[int(name)] = Backlog(lane.get("first", 0), earlier, taken)
        position = LanePosition(lane.get("number", 0), lane.get("place"))
        lanes.positions[int(name)] = None if lane.get("ended") else position
    return progress


def lane_fields(lanes: LaneProgress, lane: int) -> dict[str, Any]:
    position, (first, earlier, taken) = lanes.positions[lane], lanes.backlog(lane)
    fields = (
        _nonempty(ended=True)
        if position is None
        else _nonempty(number=position.number, place=position.state)
    )
    return fields | _nonempty(first=first, heads=list(map(_earlier_fields, earlier)), taken=taken)


def _earlier_fields(deliveries: EarlierDeliveries) -> dict[str, Any]:
    return {
        "ranks": deliveries.schedule.ranks,
        "start": deliveries.schedule.start,
        "turns": deliveries.turns,
    }


def _earlier_of(fields: dict[str, Any], lanes: int) -> EarlierDeliveries:
    turns = {int(rank): turn for rank, turn in fields["turns"].items()}
    return EarlierDeliveries(Schedule(lanes, fields["ranks"], fields["start"]), turns)


def _nonempty(**fields: Any) -> dict[str, Any]:
    """Drop the fields that are 0 or empty, except "place": a cursor's state may be either."""
    return {name: value for name, value in fields.items() if value or name == "place"}
