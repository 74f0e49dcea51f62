"""Reading states of format 1, which held lists where format 2 has named fields and a checksum.

Two parts of that format live in lower layers: `Source.outline` gives its `data` text, and
`core.cursor.unpack` reads the lists that it held for stages.
"""

from collections.abc import Sequence
from typing import Any

from shardpipes.core.traits import SourceTrait
from shardpipes.order.lanes import Lanes
from shardpipes.plan.plan import Plan
from shardpipes.state.checksummed_json import parse
from shardpipes.state.lanes import LaneProgress
from shardpipes.state.progress import Progress
from shardpipes.state.requests import LanePosition
from shardpipes.state.validation import checked_int


def counted_fields(lanes: Sequence[int]) -> dict[str, Any]:
    """The `lanes` entry of a counted pipe's state, as the fields that format 2 has there."""
    return dict(zip(("ranks", "workers", "batch"), lanes, strict=False))


def rank_progress(text: str, plan: Plan, rank: int, consumers: Lanes) -> Progress:
    """One rank's record of an uncounted pipe."""
    epoch, steps, turn, states = parse(text)
    progress = Progress(checked_int(epoch), checked_int(steps))
    if not steps:
        return progress
    progress.lanes, progress.fixed_streams = consumers, _has_stream(plan)
    progress.by_lane = lanes = LaneProgress.at_start(consumers.count, rank, consumers.ranks)
    if states is None:
        progress.replay = steps
        return progress
    lanes.turn = checked_int(turn)
    # The record has no batch numbers. Any numbers that keep the order of the workers will do.
    for worker, (lane, state) in enumerate(zip(lanes.positions, states, strict=True)):
        lanes.positions[lane] = LanePosition(int(worker < turn), state)
    return progress


def dataset_fields(text: str, plan: Plan) -> dict[str, Any]:
    """The `place` entry of a state from `as_dataset` or `as_node`, as the fields of format 2."""
    epoch, state = parse(text)
    fixed_streams = {"fixed_streams": True} if state is not None and _has_stream(plan) else {}
    return {"epoch": epoch, "place": state} | fixed_streams


def _has_stream(plan: Plan) -> bool:
    """Under format 1 a pipe inside a stream never reshuffled, so a resumed epoch must not."""
    return SourceTrait.STREAM in plan.root.upstream
