"""sharding_filter."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, compress, cycle, islice, repeat
from typing import Any, get_args

from shardpipes import checks
from shardpipes.core.cursor import Cursor, State, tally, unpack
from shardpipes.core.graph import having, sources, written
from shardpipes.core.ranks import Ranks
from shardpipes.core.run import Run, SplitBy
from shardpipes.core.stage import Stage
from shardpipes.core.traits import READ_IN_BULK, Behaviour, Role, SourceTrait, Traits
from shardpipes.core.view import View
from shardpipes.errors import PipeOrderError
from shardpipes.order.lanes import Lanes
from shardpipes.order.steps import Remainder
from shardpipes.settings import Distribution
from shardpipes.stages.elementwise import OneToOne
from shardpipes.stages.replay import Replay, holding


@dataclass(frozen=True)
class Sharding:
    """The options of `sharding_filter`. All branches of a pipe have the same."""

    ranks: Ranks = field(default_factory=Ranks)
    remainder: Remainder = "keep"
    by: SplitBy = "auto"
    distribution: Distribution | None = None

    def __post_init__(self) -> None:
        checks.choice("remainder", self.remainder, get_args(Remainder))
        checks.choice("by", self.by, get_args(SplitBy))
        checks.choice("distribution", self.distribution, (*get_args(Distribution), None))


WORKERS_ONLY = Sharding(Ranks(0, 1), distribution="shard")


@dataclass(frozen=True, eq=False)
class Shard(Stage):
    """On a counted pipe, a marker: the split is made where the last counted stage is read."""

    options: Sharding
    prebuilt: bool = False
    # Set by the planner when a batch follows, so that a stream too is split by whole steps.
    batch: int = 1
    drop_last: bool = False

    name = "sharding_filter"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Role.SHARD, Role.SPLITS, Behaviour.PASSES_ON}

    def arguments(self) -> dict[str, Any]:
        remainder, by = self.options.remainder, self.options.by
        return {
            "remainder": None if remainder == "keep" else remainder,
            "by": None if by == "auto" else by,
        }

    def advice(self, run: Run) -> Iterator[str]:
        files = having(self, {SourceTrait.READS_FILES})
        if self.counted:
            wasteful = run.by == "sample" and bool(self.upstream & READ_IN_BULK)
        else:
            wasteful = bool(files)
        if wasteful and (run.consumer.count > 1 or self.options != WORKERS_ONLY):
            yield (
                f"every consumer of {written(self)} reads all the files, only to keep its own "
                f"samples. To split by file, chain {files[0].name}(...).shuffle()"
                ".sharding_filter() first, without by='sample', and the other stages after it."
            )

    def open_view(self, run: Run) -> View:
        return self.parent.view(run)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        rank, ranks, worker, workers = self._place(run)
        upstream, seen = unpack(state, input=None, seen=0)
        whole = replace(run, lanes=Lanes())
        unit = ranks * self.batch if self.drop_last else 1 if run.remainder == "keep" else ranks
        if unit == 1 or ranks == 1:
            parent = self.parent.cursor(whole, upstream)
        else:
            parent = self._levelled(whole, upstream, unit)
        items, count = tally(parent.items, seen)
        if ranks * workers > 1:
            step = ranks * self.batch
            mine = bytearray(step * workers)
            mine[worker * step + rank : (worker + 1) * step : ranks] = b"\1" * self.batch
            items = compress(
                items, chain(mine[seen % len(mine) :], chain.from_iterable(repeat(mine)))
            )
        return Cursor(items, lambda: {"input": parent.state(), "seen": count()}, parent.sample)

    def _place(self, run: Run) -> tuple[int, int, int, int]:
        """The rank and worker to split for, leaving out what the stream does by itself."""
        splits = {source.split_already for source in sources(self)}
        if run.consumer.count > 1 and "unknown" in splits:
            raise PipeOrderError(
                "an IterableDataset may already split itself, and a second split would lose "
                "samples. Say what it does with sp.source(dataset, presharded=...): 'none', "
                "'workers' (as Hugging Face's do) or 'all' (ranks and workers). Your own "
                "IterDataPipe says it with an attribute of that name."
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

    def _levelled(self, run: Run, state: State, unit: int) -> Cursor:
        """The input, padded or cut to a multiple of `unit`."""
        replay = Replay(self.parent.cursor, run, state)
        pad = run.remainder == "pad" and not self.drop_last
        level = holding(replay.parent, run, partial(_level, replay, unit, pad))
        return replay.cursor(level.items, level.sample)


def _level(replay: Replay, unit: int, pad: bool, items: Iterator[Any]) -> Iterator[Any]:
    for chunk in replay.chunks(items, unit):
        if pad or len(chunk) == unit:
            yield from islice(cycle(chunk), unit)


@dataclass(frozen=True, eq=False)
class Unsharded(OneToOne):
    """Notes that every rank is meant to get everything. The planner takes it out."""

    name = "unsharded"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Role.WHOLE}
