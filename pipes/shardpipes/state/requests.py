"""What the loader asks of a worker, and what the worker replies."""

from typing import Any, NamedTuple, TypeAlias

from shardpipes.core.cursor import State
from shardpipes.core.run import Run


class LanePosition(NamedTuple):
    """A lane's state before its batch `number`."""

    number: int
    state: State


class Opening(NamedTuple):
    run: Run
    place: LanePosition
    isolated: bool  # whether the process may have other passes of the pipe open


class Request(NamedTuple):
    """Move a lane on to its batch `number`, and make that batch if it is for some `turn`."""

    worker: int
    lane: int
    number: int
    turn: int | None
    opening: Opening | None  # with the first request for a lane


# The batch, if one was asked for; the lane's state after it; and what it took from the inputs of a
# mix. None once the lane has ended.
Reply: TypeAlias = tuple[Any, State, dict[str, Any] | None] | None
