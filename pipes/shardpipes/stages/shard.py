"""The stages behind `.sharding_filter()` and `.unsharded()`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, compress, cycle, islice, repeat
from typing import Any, get_args

from shardpipes import checks
from shardpipes.core.cursor import Cursor, State, tally, unpack
from shardpipes.core.graph import having, share_number, sources, written
from shardpipes.core.ranks import Ranks
from shardpipes.core.run import Run, SplitBy
from shardpipes.core.stage import Stage
from shardpipes.core.traits import READ_IN_BULK, Behaviour, Role, SourceTrait, Traits
from shardpipes.core.view import View
from shardpipes.errors import PipeOrderError
from shardpipes.order.lanes import Lanes
from shardpipes.order.steps import Remainder
from shardpipes.settings import Distribution
from shardpipes.stages import repeated_work
from shardpipes.stages.elementwise import OneToOne
from shardpipes.stages.replay import Replay, delaying


@dataclass(frozen=True)
class Sharding:
    """The arguments of `sharding_filter`. They must be the same on all branches of a pipe."""

    ranks: Ranks = field(default_factory=Ranks)
    remainder: Remainder = "auto"
    by: SplitBy = "auto"
    distribution: Distribution | None = None

    def __post_init__(self) -> None:
        checks.choice("remainder", self.remainder, get_args(Remainder))
        checks.choice("by", self.by, get_args(SplitBy))
        checks.choice("distribution", self.distribution, (*get_args(Distribution), None))

    @property
    def sample_remainder(self) -> Remainder:
        """What the shard itself does with the last samples. Only a loader acts on "auto"."""
        return "keep" if self.remainder == "auto" else self.remainder


# Splits the data over this rank's workers, and not over the ranks.
WORKERS_ONLY = Sharding(Ranks(0, 1), distribution="shard")


@dataclass(frozen=True, eq=False)
class Shard(Stage):
    """Implements `.sharding_filter()`: gives each worker of each rank its own share of the items.

    On a counted pipe it is only a marker, and the split happens where the last counted stage is
    read. On an uncounted pipe, each consumer reads every item and keeps its own.
    """

    options: Sharding
    prebuilt: bool = False  # whether a data set in `sp.datasets` added it, rather than the user
    # The planner copies these from a `batch` that follows, so a stream is split by whole steps.
    batch: int = 1
    drop_last: bool = False

    name = "sharding_filter"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Role.SHARD, Role.SPLITS, Behaviour.PASSES_ON}

    def arguments(self) -> dict[str, Any]:
        remainder, by = self.options.sample_remainder, self.options.by
        return {
            "remainder": None if remainder == "keep" else remainder,
            "by": None if by == "auto" else by,
        }

    def code(self) -> str:
        return f"{self.name}()" if self.options == Sharding() else super().code()

    def advice(self, run: Run) -> Iterator[str]:
        files = having(self, {SourceTrait.READS_FILES})
        if self.counted:
            wasteful = run.by == "sample" and bool(self.upstream & READ_IN_BULK)
        else:
            wasteful = bool(files)
        if wasteful and (run.consumer.count > 1 or self.options != WORKERS_ONLY):
            yield (
                f"every worker of {written(self)} reads all the files, only to keep its own "
                f"samples. To split by file, chain {files[0].name}(...).shuffle()"
                ".sharding_filter() first, without by='sample', and the other stages after it."
            )
        elif self._may_repeat_work(run):
            yield from repeated_work.advice(self)

    def _may_repeat_work(self, run: Run) -> bool:
        """Whether several consumers run through the same input, and the user did not ask for it.

        Readers of files are left out, as they have a warning of their own.
        """
        if self.counted or run.by == "sample" or SourceTrait.READS_FILES in self.upstream:
            return False
        return run.consumer.count > share_number(self.parent, run.consumer)[1]

    def open_view(self, run: Run) -> View:
        return self.parent.view(run)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        rank, ranks, worker, workers = self._rank_and_worker(run)
        upstream, seen = unpack(state, input=None, seen=0)
        single_lane = replace(run, lanes=Lanes())
        unit = ranks * self.batch if self.drop_last else 1 if run.remainder == "keep" else ranks
        if unit == 1 or ranks == 1:
            parent = self._input(single_lane, upstream)
        else:
            parent = self._padded_or_cut(single_lane, upstream, unit)
        items, count = tally(parent.items, seen)
        if ranks * workers > 1:
            step = ranks * self.batch
            keep = bytearray(step * workers)
            keep[worker * step + rank : (worker + 1) * step : ranks] = b"\1" * self.batch
            items = compress(
                items, chain(keep[seen % len(keep) :], chain.from_iterable(repeat(keep)))
            )
        return Cursor(items, lambda: {"input": parent.state(), "seen": count()}, parent.sample)

    def _input(self, run: Run, state: State) -> Cursor:
        if not run.seeds.lap and self._may_repeat_work(run) and not repeated_work.opens_paths(self):
            return repeated_work.timed_input(self, run, state)
        return self.parent.cursor(run, state)

    def _rank_and_worker(self, run: Run) -> tuple[int, int, int, int]:
        """Return `(rank, ranks, worker, workers)` to split for.

        If the source already splits itself over the workers or the ranks, that pair is `(0, 1)`.
        """
        splits = {source.split_already for source in sources(self)}
        if run.consumer.count > 1 and "unknown" in splits:
            raise PipeOrderError(
                "an IterableDataset may already split itself, and sharding_filter would then lose "
                "samples. Say what it splits over with sp.source(dataset, presharded=...): 'none', "
                "'workers' (as Hugging Face's do) or 'all' (ranks and workers). On your own "
                "IterDataPipe, set an attribute named presharded."
            )
        if run.consumer.count > 1 and len(splits) > 1:
            raise PipeOrderError(
                f"{written(self)} joins sources that differ in presharded=; "
                "call .sharding_filter() on each of them before joining them"
            )
        ranks = (0, 1) if "all" in splits else (run.consumer.rank, run.consumer.ranks)
        workers = (
            (0, 1) if splits & {"all", "workers"} else (run.consumer.worker, run.consumer.workers)
        )
        return *ranks, *workers

    def _padded_or_cut(self, run: Run, state: State, unit: int) -> Cursor:
        """A cursor over the input, padded or cut to a multiple of `unit` items."""
        replay = Replay(self._input, run, state)
        pad = run.remainder == "pad" and not self.drop_last
        cursor = delaying(replay.parent, run, partial(_full_chunks, replay, unit, pad))
        return replay.cursor(cursor.items, cursor.sample)


def _full_chunks(replay: Replay, unit: int, pad: bool, items: Iterator[Any]) -> Iterator[Any]:
    """Yield `items`. An incomplete last chunk is repeated to `unit` items if `pad`, or dropped."""
    for chunk in replay.chunks(items, unit):
        if pad or len(chunk) == unit:
            yield from islice(cycle(chunk), unit)


@dataclass(frozen=True, eq=False)
class Unsharded(OneToOne):
    """Implements `.unsharded()`: records that every rank is meant to get all the data.

    The planner removes this stage, so it never runs.
    """

    name = "unsharded"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Role.WHOLE}
