"""What the loader asks of a worker, and what the worker replies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from shardpipes.core.cursor import Sample, State
from shardpipes.core.run import Run

# Stands for all the samples of a batch.
ALL = -1


class LanePosition(NamedTuple):
    """Where a lane stands: the `number` of its next batch, and the cursor's `state` before it."""

    number: int
    state: State


class Opening(NamedTuple):
    """What a worker needs in order to open a lane."""

    run: Run
    position: LanePosition
    isolated: bool  # Whether the lane needs its own copy of the sources, as others may be open too.
    # A batch comes as `Samples` if fewer than this many undelivered samples follow it in the lane.
    reserve: int = 0
    # Given a batch's number, it returns how many of its samples were delivered before a resume.
    # That may be `ALL`. It is None if none were.
    taken: Callable[[int], int] | None = None


@dataclass(frozen=True)
class Samples:
    """A batch that is not collated yet, so that the ranks can cut it anew."""

    pickled: list[bytes]  # one for each sample
    identity: Sample  # what `Cursor.sample` said of the batch
    start: int = 0  # how many earlier samples of the batch were delivered already

    def cut(self, start: int, stop: int | None) -> "Samples":
        return Samples(self.pickled[start:stop], self.identity, self.start + start)


class Request(NamedTuple):
    """Asks a worker to skip to batch `number` of a lane, and to make it unless `turn` is None."""

    worker: int
    lane: int
    number: int
    turn: int | None  # The turn that the batch is for (see `lanes.py`), or None to only skip.
    opening: Opening | None  # Only the first request for a lane has this.
    # If this is set, the worker reads no lane, and finishes this batch with the run of `opening`.
    samples: Samples | None = None


@dataclass(frozen=True)
class Ended:
    """The reply of a lane that cut documents after its last batch. It is false, as None is."""

    too_long: dict[str, int]

    def __bool__(self) -> Literal[False]:
        return False


# The batch, if one was requested; the lane's state after it; what the batch took from the inputs of
# a named mix; and its `Run.too_long`. The whole reply is false once the lane has ended.
Reply: TypeAlias = tuple[Any, State, dict[str, Any] | None, dict[str, int] | None] | Ended | None
# Has workers answer requests, and yields each with its reply. It may read ahead in the requests.
Serve: TypeAlias = Callable[[Iterator[Request]], Iterator[tuple[Request, Reply]]]
