"""`Run`, which holds all that a stage may know about the pass that it is opened for."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from shardpipes.core.mix_totals import Laps, MixTotals
from shardpipes.order.keys import derive
from shardpipes.order.lanes import Lanes
from shardpipes.order.resized_batches import Resize
from shardpipes.order.steps import Remainder

if TYPE_CHECKING:
    from shardpipes.core.cursor import Cursor, State
    from shardpipes.core.reopening import Reopening
    from shardpipes.core.stage import Stage
    from shardpipes.core.view import View

# The format in which checkpoints are written. It covers their fields, and the order for a seed.
FORMAT = 3

# The values of `sharding_filter(by=)`.
SplitBy: TypeAlias = Literal["auto", "file", "sample"]

# With the loader's `lanes=`: the bytes that the blocks of all lanes may hold together, and the
# least for one lane and for one input of a mix. Changing these changes orders.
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
        """The number of consumers over all ranks."""
        return self.ranks * self.workers

    @property
    def number(self) -> int:
        """This consumer's index in `range(count)`. Worker 0 of every rank comes first."""
        return self.worker * self.ranks + self.rank


@dataclass(frozen=True)
class Seeds:
    """The inputs of `Run.key`, from which all the randomness of a pass comes."""

    epoch: int = 0
    lap: int = 0  # a hash of the laps of the enclosing cycles; 0 on the first
    pipe: int | None = None  # the pipe's first seed, for stages that have none
    loader: int | None = None  # the seed of torch's DataLoader, for a pipe that has none
    # The real rank under "random_seed_offset", where `Consumer` says rank 0 of 1.
    offset: int = 0
    # The rest seed only the global generators, for users' code. See `draws.py`.
    draws: int | None = None  # None leaves them alone, unless consumers must agree
    torch: int | None = None  # the program's `torch.manual_seed`
    branch: int = 0  # a hash of which input this is, of each join that follows

    def of_lap(self, lap: int) -> int:
        """Return the value of `lap` on this lap of one more cycle."""
        return derive(self.lap, lap) if lap else self.lap


@dataclass(frozen=True)
class Needs:
    """What the reader of a pass needs besides the items, so that stages can skip the other work."""

    states: bool = False  # `Cursor.state` will be called
    samples: bool = False  # `Cursor.sample` will be called
    fixed_streams: bool = False  # a pipe inside a stream must keep its first order
    fixed_orders: bool = False  # this is such a pipe, so see `Run.has_new_orders`
    plain: bool = False  # use no cache, gather or fused stage; the audit compares with this
    runs: bool = False  # requests are for short runs of neighbouring records, and are made ahead
    references: bool = False  # yield each row of an Arrow table as (block, row number)
    token_arrays: bool = False  # `tokenize` may give arrays, as none of the user's code sees them
    origins: bool = False  # a named mix must identify a sample by its input and lap alone
    whole: bool = False  # every consumer reads all of this view, ahead of a later shard
    unfused: bool = False  # each stage must run by itself, so that it can be timed


class Watcher(Protocol):
    """Observes what passes through each stage. The audit and the profiler implement this.

    If a run has a watcher, `Stage.view` and `Stage.cursor` let it open the stage.
    """

    def view(self, stage: "Stage", run: "Run") -> "View":
        """Call `stage.open_view`, and return the view with observation added."""

    def cursor(self, stage: "Stage", run: "Run", state: "State") -> "Cursor":
        """Call `stage.open_cursor`, and return the cursor with observation added."""

    def scanned(self, part: int, records: int) -> None:
        """Record that a source read this many records of a part, whether or not it yields them."""

    def chose(self, inputs: list[int]) -> None:
        """Record that the stage's next output is made of these input items, numbered from 0."""


@dataclass(frozen=True)
class Run:
    """One worker's pass over one epoch: who is reading, with which seeds, and from where.

    `Plan.run` makes it, and each stage hands it to its parents, at times as a changed copy. A stage
    must take the rank, the worker and its randomness from here and never from the process, as one
    process may run the passes of several workers. Most stages need only `key`, `consumer` and
    `needs`.
    """

    # The rank and the worker whose share is read.
    consumer: Consumer = field(default_factory=Consumer)
    seeds: Seeds = field(default_factory=Seeds)
    # The arguments of `sharding_filter` with these names. Its "auto" is "keep" here; see `padded`.
    remainder: Remainder = "keep"
    by: SplitBy = "auto"
    # The lanes that the order is cut into: the loader's `lanes=`, or else one for each consumer at
    # the start of the epoch. They stay the same after a resume on another layout.
    lanes: Lanes = field(default_factory=Lanes)
    # The bytes that one lane's block may hold. It is None unless the loader has `lanes=`.
    lane_bytes: int | None = None
    # The position in the global order at which a counted pipe resumes.
    start: int = 0
    # If a counted pipe resumed with a changed mix: the position of the change, and how many samples
    # each input had given by then.
    changed_at: tuple[int, tuple[tuple[str, int], ...]] | None = None
    # For a counted named mix: the key of the shuffle after it, whose work the mix then does.
    mix_shuffle: int | None = None
    # For a shuffle: the laps of the cycle after it, all of which its view then holds.
    shuffle_laps: int = 1
    # Each resume on another number of ranks in this epoch, for a counted pipe that ends in
    # `bucketbatch`.
    resizes: tuple[Resize, ...] = ()
    # For a counted `cycle`: the positions at which a later `header` or `skip` cuts its output.
    cuts: tuple[int, ...] = ()
    # Whether a counted pipe repeats an item for each rank that would have no last batch.
    padded: bool = False
    # The real rank and the number of ranks, for an uncounted mix with `per="step"`. All ranks then
    # read the same share, so `consumer` says rank 0 of 1, and only `Deal` tells them apart.
    dealt: tuple[int, int] | None = None
    # The checkpoint format whose orders apply. A job that began under an earlier one keeps its
    # orders.
    order_format: int = FORMAT
    # Where a named mix publishes its totals, if a later stage saves them.
    mix_totals: MixTotals | None = field(default=None, compare=False)
    # Where an endless cycle publishes its lap, if it is an input of a named mix.
    laps: Laps | None = field(default=None, compare=False)
    # Where `pack(too_long=)` adds up the "documents" that it cuts, and the "tokens" that they lose.
    too_long: Counter[str] | None = field(default=None, compare=False)
    needs: Needs = field(default_factory=Needs)
    watcher: Watcher | None = field(default=None, compare=False)
    # Set while a resume opens these stages at several states in a row.
    reopening: "Reopening | None" = field(default=None, compare=False)

    def key(self, seed: int | None, *purpose: int | str) -> int:
        """Return a random key that is the same for all consumers, and new in each epoch and lap.

        `seed` is the stage's own seed, if it has one. `purpose`, usually the stage's name, keeps
        the keys of different stages apart. Include `consumer.number` for a key per worker.
        """
        seeds = self.seeds
        seed = seeds.pipe if seed is None else seed
        if seed is None and seeds.loader is not None:
            return derive("loader", seeds.loader, seeds.lap, seeds.offset, *purpose)
        return derive(seed or 0, seeds.epoch, seeds.lap, seeds.offset, *purpose)

    def seeded(self, **changes: int | None) -> "Run":
        """Return a copy with these fields of `seeds` changed."""
        return replace(self, seeds=replace(self.seeds, **changes))  # type: ignore[arg-type]

    def needing(self, **changes: bool) -> "Run":
        """Return a copy with these fields of `needs` changed."""
        return replace(self, needs=replace(self.needs, **changes))

    def on_lap(self, lap: int) -> "Run":
        """Return the run for one lap of a cycle. Each lap has other keys."""
        return self.seeded(lap=self.seeds.of_lap(lap)) if lap else self

    def on_branch(self, index: int) -> "Run":
        """Return the run for one input of a join, so that a function in several draws anew."""
        return self.seeded(branch=derive(self.seeds.branch, index))

    def in_lanes(self, count: int) -> "Run":
        """Return this run of an uncounted pipe with `count` lanes, whatever the layout."""
        lane_bytes = max(_BYTES_OF_ALL_LANES // count, _LEAST_LANE_BYTES)
        return replace(self, lanes=Lanes(count), lane_bytes=lane_bytes)

    def of_lane(self, number: int) -> "Run":
        """Return the run of one lane, whose `consumer` is the one that the lane was cut for."""
        worker, rank = divmod(number, self.lanes.ranks)
        return replace(self, consumer=Consumer(rank, self.lanes.ranks, worker, self.lanes.workers))

    def of_input(self, share: float) -> "Run":
        """Return the run for one input of a join, which supplies the fraction `share` of the items.

        The inputs are open at the same time, so each gets that fraction of the lane's memory.
        """
        lane_bytes = self.lane_bytes and max(int(self.lane_bytes * share), _LEAST_INPUT_BYTES)
        input_run = replace(
            self,
            lane_bytes=lane_bytes,
            changed_at=None,
            mix_shuffle=None,
            mix_totals=None,
            laps=None,
        )
        return input_run.needing(origins=False)

    @property
    def has_new_orders(self) -> bool:
        """Whether counted mixes, laps and buffers have the orders of format 3."""
        # If a stream's items are split by place, another order would give other subsets.
        return self.order_format >= 3 and not self.needs.fixed_orders

    @property
    def rank_of_ranks(self) -> tuple[int, int]:
        """The rank that gets the output, and the number of ranks that divide the epoch."""
        return self.dealt or (self.consumer.rank, self.consumer.ranks)

    @property
    def last_step_remainder(self) -> Remainder:
        """The `remainder` of the steps that the loader delivers."""
        return "auto" if self.padded and self.remainder == "keep" else self.remainder

    @property
    def named_lanes(self) -> int | None:
        """The loader's `lanes=`, or None if that does not apply to this pass."""
        return None if self.lane_bytes is None else self.lanes.count

    @property
    def lanes_differ_from_workers(self) -> bool:
        """Whether lanes and consumers differ, as with `lanes=` or after a change of layout."""
        consumer, lanes = self.consumer, self.lanes
        layout = consumer.ranks, consumer.workers
        return bool(self.named_lanes) or layout != (lanes.ranks, lanes.workers)

    @property
    def who(self) -> str:
        """This worker or lane, as messages name it."""
        consumer = self.consumer
        if self.named_lanes:
            return f"lane {consumer.rank} of {consumer.ranks}"
        return f"worker {consumer.worker} of rank {consumer.rank}"
