"""What a stage may know about the pass that it is opened for."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from shardpipes.order.keys import derive
from shardpipes.order.lanes import Lanes
from shardpipes.order.steps import Remainder

if TYPE_CHECKING:
    from shardpipes.core.cursor import Cursor, State
    from shardpipes.core.stage import Stage
    from shardpipes.core.view import View

SplitBy: TypeAlias = Literal["auto", "file", "sample"]


@dataclass(frozen=True)
class Consumer:
    """One worker of one rank."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1

    @property
    def count(self) -> int:
        return self.ranks * self.workers

    @property
    def number(self) -> int:
        return self.worker * self.ranks + self.rank


@dataclass(frozen=True)
class Seeds:
    """All that a pass's randomness comes from."""

    epoch: int = 0
    lap: int = 0
    pipe: int | None = None  # for stages with no seed of their own
    loader: int | None = None  # failing that, a stock loader's
    offset: int = 0  # the real rank under "random_seed_offset", where the consumer's is 0 of 1


@dataclass(frozen=True)
class Needs:
    """What the reader of a pass asks for beyond its items."""

    states: bool = False  # it calls `Cursor.state`
    samples: bool = False  # it calls `Cursor.sample`
    fixed_streams: bool = False  # a pipe inside a stream must keep its first order
    plain: bool = False  # no cache, gather or fused stage: the audit's measure


class Watcher(Protocol):
    """Opens each stage in the stage's place, to see what passes. The audit is one."""

    def view(self, stage: "Stage", run: "Run") -> "View": ...
    def cursor(self, stage: "Stage", run: "Run", state: "State") -> "Cursor": ...
    def scanned(self, part: int, records: int) -> None: ...


@dataclass(frozen=True)
class Run:
    """One consumer's pass over one epoch."""

    consumer: Consumer = field(default_factory=Consumer)
    seeds: Seeds = field(default_factory=Seeds)
    remainder: Remainder = "keep"
    by: SplitBy = "auto"
    # The layout at the epoch's start, which outlives an elastic resume.
    lanes: Lanes = field(default_factory=Lanes)
    # The position in the global order at which a counted pipe resumes.
    start: int = 0
    needs: Needs = field(default_factory=Needs)
    watcher: Watcher | None = field(default=None, compare=False)

    def key(self, seed: int | None, *purpose: int | str) -> int:
        """A key that all consumers agree on, and that is new in each epoch and lap."""
        seeds = self.seeds
        seed = seeds.pipe if seed is None else seed
        if seed is None and seeds.loader is not None:
            return derive("loader", seeds.loader, seeds.lap, seeds.offset, *purpose)
        return derive(seed or 0, seeds.epoch, seeds.lap, seeds.offset, *purpose)

    def seeded(self, **changes: int | None) -> "Run":
        return replace(self, seeds=replace(self.seeds, **changes))  # type: ignore[arg-type]

    def needing(self, **changes: bool) -> "Run":
        return replace(self, needs=replace(self.needs, **changes))

    def on_lap(self, lap: int) -> "Run":
        return self.seeded(lap=derive(self.seeds.lap, lap)) if lap else self
