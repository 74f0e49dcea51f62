"""How much of an epoch a loader has delivered."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from shardpipes.core.run import Run
from shardpipes.order.lanes import Lanes
from shardpipes.order.resized_batches import Resize
from shardpipes.state.lanes import Advance, HandOver, LaneProgress
from shardpipes.state.usage import Usage

Change: TypeAlias = Advance | HandOver | Usage


@dataclass
class Progress:
    epoch: int
    steps: int = 0
    loaded: bool = False  # whether it comes from a state, or from `skip`
    # The steps before this layout took the epoch up, and the consumers that the epoch began on.
    steps_before: int = 0
    lanes: Lanes | None = None
    # Counted pipes: the position at which this layout took the epoch up.
    start: int = 0
    # See the fields of `Run` with these names.
    resizes: tuple[Resize, ...] = ()
    padded: bool = False
    # Other pipes, once begun. `replay` is a number of batches that are still to be passed over.
    by_lane: LaneProgress | None = None
    replay: int = 0
    # Whether the epoch was begun under format 1, where a pipe inside a stream kept one order.
    fixed_streams: bool = False
    # Whether its mix was changed in this epoch; for a counted pipe, as `Run.changed_at` says.
    changed: bool = False
    changed_at: tuple[int, tuple[tuple[str, int], ...]] | None = None
    # Over all epochs. None until the loader moves here, and hands on what it has.
    usage: Usage | None = field(default=None, compare=False)
    # The progress before the last batch, while a trainer holds that batch in reserve.
    before_reserve: "Progress | None" = None

    @property
    def steps_here(self) -> int:
        """The steps since this layout took the epoch up."""
        return self.steps - self.steps_before

    def rest_of(self, run: Run) -> Run:
        """`run`, made to go on from here."""
        run = replace(run.seeded(epoch=self.epoch), start=self.start, changed_at=self.changed_at)
        if self.resizes or self.padded:
            run = replace(run, resizes=self.resizes, padded=self.padded)
        if self.lanes is not None:
            run = replace(run, lanes=self.lanes, lane_bytes=None)
        return run.needing(fixed_streams=True) if self.fixed_streams else run

    def lanes_on(self, run: Run) -> LaneProgress:
        me = run.consumer
        return self.by_lane or LaneProgress.at_start(run.lanes.count, me.rank, me.ranks)

    def record(self, changes: Iterable[Change], *, delivered: bool = False) -> None:
        for change in changes:
            if isinstance(change, Usage):
                if delivered:
                    self.usage = (self.usage or Usage()) + change
            elif self.by_lane is not None:
                self.by_lane.record(change)

    def copy(self) -> "Progress":
        return replace(self, by_lane=self.by_lane and self.by_lane.copy(), before_reserve=None)
