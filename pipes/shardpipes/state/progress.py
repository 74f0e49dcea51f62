"""How much of an epoch a loader has delivered."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from shardpipes.core.run import Run
from shardpipes.order.lanes import Lanes
from shardpipes.order.resized_batches import Resize
from shardpipes.state.counted_pass import CountedPass
from shardpipes.state.lanes import Advance, Cut, HandOver, LaneProgress, Take
from shardpipes.state.usage import Usage


class Repeat(NamedTuple):
    """The change of delivering a batch that repeats an item, so that its rank has a last step."""


Change: TypeAlias = Advance | Take | HandOver | Repeat | Cut | Usage


@dataclass
class Progress:
    """A rank's position in one epoch. `Progress(epoch)` is the start of that epoch."""

    epoch: int
    steps: int = 0  # The batches that this rank has delivered in the epoch, before any resume too.
    loaded: bool = False  # Whether this comes from `load_state_dict` or `skip`.
    # Whether the loaded state of an uncounted pipe had any rank in the middle of an epoch.
    others_have_begun: bool = field(default=False, compare=False)
    # How many of `steps` were made before the resume from which positions are counted. That is the
    # last resume of a counted pipe, and the last resume on other ranks of an uncounted pipe.
    steps_before_resume: int = 0
    # The layout on which the epoch began. It is None under `lanes=`, or if it is not yet recorded.
    lanes: Lanes | None = None
    # For a counted pipe: the position in the global order at which it resumed.
    start: int = 0
    # See the fields of `Run` with these names.
    resizes: tuple[Resize, ...] = ()
    padded: bool = False
    # For a counted pipe, once a pass has begun.
    counted_pass: CountedPass | None = field(default=None, compare=False, repr=False)
    # For an uncounted pipe, once the epoch has begun: where this rank's lanes stand.
    by_lane: LaneProgress | None = None
    # How many batches to make and discard first, because the state lacked this rank's position.
    replay: int = 0
    # Whether the epoch began under format 1, in which a pipe inside a stream never reshuffled.
    fixed_streams: bool = False
    # Whether `allow_changes` changed the mix in this epoch. For `changed_at`, see `Run`.
    changed: bool = False
    changed_at: tuple[int, tuple[tuple[str, int], ...]] | None = None
    # The totals over all epochs. If this is None, the loader carries its earlier totals over.
    usage: Usage | None = field(default=None, compare=False)
    # The progress before the last batch, if a trainer has fetched that batch ahead of training.
    before_last_batch: "Progress | None" = None

    @property
    def steps_since_resume(self) -> int:
        """The steps since the resume; see `steps_before_resume`."""
        return self.steps - self.steps_before_resume

    def rest_of(self, run: Run) -> Run:
        """A copy of `run` that continues this epoch, with the order that the epoch began with."""
        run = replace(run.seeded(epoch=self.epoch), start=self.start, changed_at=self.changed_at)
        if self.resizes or self.padded:
            run = replace(run, resizes=self.resizes, padded=self.padded or run.padded)
        if self.lanes is not None:
            run = replace(run, lanes=self.lanes, lane_bytes=None)
        return run.needing(fixed_streams=True) if self.fixed_streams else run

    def lane_progress(self, run: Run) -> LaneProgress:
        """Where this rank's lanes stand, which is at their start if the epoch has not begun."""
        consumer = run.consumer
        return self.by_lane or LaneProgress.at_start(run.lanes.count, consumer.rank, consumer.ranks)

    def record(self, changes: Iterable[Change], *, delivered: bool = False) -> None:
        """Apply one batch's changes. `usage` grows only if it was `delivered`, and not skipped."""
        for change in changes:
            if isinstance(change, Usage):
                if delivered:
                    self.usage = (self.usage or Usage()) + change
            elif self.by_lane is not None and not isinstance(change, Repeat | Cut):
                self.by_lane.record(change)

    def copy(self) -> "Progress":
        return replace(self, by_lane=self.by_lane and self.by_lane.copy(), before_last_batch=None)
