"""What the loader asks of a worker, and what the worker replies."""

from typing import Any, NamedTuple, TypeAlias

from shardpipes.core.cursor import State
from shardpipes.core.run import Run


class LanePosition(NamedTuple):
    """Where a lane stands: the `number` of its next batch, and the cursor's `state` before it."""

    number: int
    state: State


class Opening(NamedTuple):
    """What a worker needs in order to open a lane."""

    run: Run
    position: LanePosition
    isolated: bool  # Whether the lane needs its own copy of the sources, as others may be open too.


class Request(NamedTuple):
    """Asks a worker to skip to batch `number` of a lane, and to make it unless `turn` is None."""

    worker: int
    lane: int
    number: int
    turn: int | None  # The turn that the batch is for (see `lanes.py`), or None to only skip.
    opening: Opening | None  # Only the first request for a lane has this.


# The batch, if one was requested; the lane's state after it; and what the batch took from the
# inputs of a named mix. The whole reply is None once the lane has ended.
Reply: TypeAlias = tuple[Any, State, dict[str, Any] | None] | None
