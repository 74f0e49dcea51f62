"""What a stage may know about the pass that it is opened for."""

from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from shardpipes.order.keys import derive
from shardpipes.order.lanes import Lanes
from shardpipes.order.steps import Remainder

SplitBy: TypeAlias = Literal["auto", "file", "sample"]


@dataclass(frozen=True)
class Run:
    """One consumer's pass over one epoch."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1
    epoch: int = 0
    lap: int = 0
    # The pipe's seed, for stages with none of their own; failing that, a stock loader's.
    seed: int | None = None
    loader_seed: int | None = None
    # The real rank under "random_seed_offset", where `rank` is 0 of 1.
    seed_offset: int = 0
    remainder: Remainder = "keep"
    by: SplitBy = "auto"
    # The layout at the epoch's start, which outlives an elastic resume.
    lanes: Lanes = field(default_factory=Lanes)
    # The position in the global order at which a counted pipe resumes.
    start: int = 0
    # Whether anyone will call `Cursor.state`, and `Cursor.sample`.
    tracked: bool = False
    identified: bool = False

    @property
    def consumers(self) -> int:
        return self.ranks * self.workers

    @property
    def consumer(self) -> int:
        return self.worker * self.ranks + self.rank

    def key(self, seed: int | None, *purpose: int | str) -> int:
        """A key that all consumers agree on, and that is new in each epoch and lap."""
        seed = self.seed if seed is None else seed
        if seed is None and self.loader_seed is not None:
            return derive("loader", self.loader_seed, self.lap, self.seed_offset, *purpose)
        return derive(seed or 0, self.epoch, self.lap, self.seed_offset, *purpose)

    def on_lap(self, lap: int) -> "Run":
        return replace(self, lap=derive(self.lap, lap)) if lap else self
