"""What a stage may know about the pass that it is opened for."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from shardpipes.core.ledger import Laps, Ledger
from shardpipes.order.keys import derive
from shardpipes.order.lanes import Lanes
from shardpipes.order.resized_batches import Resize
from shardpipes.order.steps import Remainder

if TYPE_CHECKING:
    from shardpipes.core.cursor import Cursor, State
    from shardpipes.core.stage import Stage
    from shardpipes.core.view import View

# The format of new states. It covers their fields, and the order that a seed gives.
FORMAT = 3

SplitBy: TypeAlias = Literal["auto", "file", "sample"]

# What the blocks of all named lanes may hold together, and the least for one. Orders go by these.
_BYTES_OF_ALL_LANES = 64 << 20
_LEAST_LANE_BYTES = 4 << 20
_LEAST_INPUT_BYTES = 1 << 20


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
    runs: bool = False  # it asks for short runs from all over the data, and announces them
    references: bool = False  # a row of an Arrow table comes as its block and its number there
    origins: bool = False  # a named mix identifies a sample by its input and lap alone
    unfused: bool = False  # each stage runs by itself, so that it can be timed


class Watcher(Protocol):
    """Opens each stage in the stage's place, to see what passes. The audit is one."""

    def view(self, stage: "Stage", run: "Run") -> "View": ...
    def cursor(self, stage: "Stage", run: "Run", state: "State") -> "Cursor": ...
    def scanned(self, part: int, records: int) -> None: ...
    def chose(self, inputs: list[int]) -> None:
        """The stage's next output is made of just these of its inputs, numbered from 0."""


@dataclass(frozen=True)
class Run:
    """One consumer's pass over one epoch."""

    consumer: Consumer = field(default_factory=Consumer)
    seeds: Seeds = field(default_factory=Seeds)
    remainder: Remainder = "keep"
    by: SplitBy = "auto"
    # The layout at the epoch's start, which outlives an elastic resume.
    lanes: Lanes = field(default_factory=Lanes)
    # Set where the lanes were named with `lanes=`: the bytes that one lane's block may hold.
    lane_bytes: int | None = None
    # The position in the global order at which a counted pipe resumes.
    start: int = 0
    # Where its mix was changed: the position, and what each input had given by then.
    changed_at: tuple[int, tuple[tuple[str, int], ...]] | None = None
    # Where a counted pipe that ends in `bucketbatch` went on with another number of ranks.
    resizes: tuple[Resize, ...] = ()
    # Whether a resize left too few samples for all ranks, so that the last step repeats some.
    padded: bool = False
    # A run that began under an earlier state format keeps that format's orders.
    order_format: int = FORMAT
    ledger: Ledger | None = field(default=None, compare=False)
    laps: Laps | None = field(default=None, compare=False)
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

    def in_lanes(self, count: int) -> "Run":
        """This pass of an uncounted pipe in `count` lanes, whatever the layout."""
        lane_bytes = max(_BYTES_OF_ALL_LANES // count, _LEAST_LANE_BYTES)
        return replace(self, lanes=Lanes(count), lane_bytes=lane_bytes)

    def of_lane(self, number: int) -> "Run":
        """The pass of the consumer that a lane stands for."""
        worker, rank = divmod(number, self.lanes.ranks)
        return replace(self, consumer=Consumer(rank, self.lanes.ranks, worker, self.lanes.workers))

    def of_input(self, share: float) -> "Run":
        """The pass of an input that is open beside others, and gives this share of the items."""
        lane_bytes = self.lane_bytes and max(int(self.lane_bytes * share), _LEAST_INPUT_BYTES)
        own = replace(self, lane_bytes=lane_bytes, changed_at=None, ledger=None, laps=None)
        return own.needing(origins=False)

    @property
    def last_step_remainder(self) -> Remainder:
        """The `remainder` of the steps that the loader delivers."""
        return "pad" if self.padded else self.remainder

    @property
    def named_lanes(self) -> int | None:
        """The loader's `lanes=`, if this pass runs in them."""
        return None if self.lane_bytes is None else self.lanes.count

    @property
    def hosts_lanes(self) -> bool:
        """Whether the lanes are something other than this layout's own consumers."""
        me, lanes = self.consumer, self.lanes
        return bool(self.named_lanes) or (me.ranks, me.workers) != (lanes.ranks, lanes.workers)

    @property
    def who(self) -> str:
        me = self.consumer
        if self.named_lanes:
            return f"lane {me.rank} of {me.ranks}"
        return f"worker {me.worker} of rank {me.rank}"
