"""The warning about slow stages before a shard, which every worker runs on all the data.

The shard stays after stages such as `flatmap` and `filter` unless they read files, as that gives
all ranks equally many items. This costs little if the stages are fast, so they are timed. So
are the inputs of an uncounted mix with `per="step"`, which every rank runs up to their batching.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from time import perf_counter
from typing import Any

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import rewrite, sources, suggested, walk, written
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, SourceTrait, Traits
from shardpipes.errors import warn
from shardpipes.stages.shuffle import LocalShuffle, Shuffle

# Stages are slow once they have taken this long in all, and this long for each item. The slowest
# item is left out, as it may include a one-time set-up. Only the first items are timed.
_SLOW_SECONDS = 2.0
_SLOW_SECONDS_PER_ITEM = 0.0004
_TIMED_ITEMS = 100_000
_END = object()


def opens_paths(shard: Stage) -> bool:
    """Whether a stage before `shard` expands a list of files' paths, and so reads every file."""
    expanding = (stage for stage in _movable(shard) if stage.effect is Effect.EXPAND)
    return any(source.files_read(expanded=True) for stage in expanding for source in sources(stage))


def advice(shard: Stage) -> Iterator[str]:
    """Yield the warning at once, with no timing, if every worker would read every file."""
    if opens_paths(shard):
        yield _message(shard.parent, _earlier_shard(shard))


def _message(work: Stage, remedy: str) -> str:
    return (
        f"every worker of every rank runs all of {written(work)}, only to keep its own items. To "
        f"divide that work, {remedy}"
    )


def _earlier_shard(shard: Stage) -> str:
    """The remedy that shows a chain in which each worker runs only its own share."""
    movable = _movable(shard)
    better = rewrite(
        shard.parent, _localised, lambda stage: None if stage in movable else shard.on(stage)
    )
    return (
        f"shard earlier:\n    {suggested(better)}\n"
        "The ranks may then get unequal numbers of items, which sp.DataLoader evens out. To keep "
        "the chain as it is, write sharding_filter(by='sample')."
    )


def _localised(stage: Stage) -> Stage:
    """A stage as it must be written after the shard."""
    if isinstance(stage, Shuffle):
        return LocalShuffle(stage.parents, buffer_size=stage.buffer_size, seed=stage.seed)
    return stage


def timed_input(shard: Stage, run: Run, state: State) -> Cursor:
    """Open the input of `shard`, and warn if an earlier shard would save much time."""
    if not any(map(_calls_user_code, _movable(shard))):
        return shard.parent.cursor(run, state)
    return _timed(shard.parent, run, state, lambda _: 1, lambda: _earlier_shard(shard))


def timed_batches(batches: Stage, run: Run, state: State, size: Callable[[Any], int]) -> Cursor:
    """Open an input of an uncounted mix with `per="step"`, and warn if its stages are slow."""
    may_be_slow = any(
        stage.effect is Effect.ONE_TO_ONE or _calls_user_code(stage) for stage in walk(batches)
    )
    if run.rank_of_ranks[1] == 1 or run.seeds.lap or not may_be_slow:
        return batches.cursor(run, state)
    remedy = (
        "batch light rows, and decode or tokenise them afterwards, as in rows.batch(64)"
        ".map(decode_batch). In a mix with per='step' and no len(), each rank makes the batches of "
        "all ranks, and only the maps after the batching are divided."
    )
    return _timed(batches, run, state, size, lambda: remedy)


def _timed(
    work: Stage, run: Run, state: State, size: Callable[[Any], int], remedy: Callable[[], str]
) -> Cursor:
    """Open `work`, and warn once if it is slow. `size` gives the number of samples in an item."""
    if run.watcher:
        return work.cursor(run, state)
    # Every worker reads all of a stream wherever the shard is, so the stream's time is left out.
    in_streams = _Stopwatch()
    graph = rewrite(
        work,
        lambda stage: _Timed((stage,), in_streams) if SourceTrait.STREAM in stage.traits else stage,
    )
    cursor = graph.cursor(run, state)

    def first_items() -> Iterator[Any]:
        in_all, before, slowest, count = _Stopwatch(), 0.0, 0.0, 0
        for item in islice(in_all.timing(cursor.items), _TIMED_ITEMS):
            count += size(item)
            seconds = in_all.seconds - in_streams.seconds
            before, slowest = seconds, max(slowest, seconds - before)
            if is_slow := seconds - slowest > max(_SLOW_SECONDS, count * _SLOW_SECONDS_PER_ITEM):
                warn(_message(work, remedy()))
            yield item
            if is_slow:
                break
        in_streams.running = False

    return replace(cursor, items=chain(first_items(), cursor.items))


def _calls_user_code(stage: Stage) -> bool:
    """Whether the stage is a `flatmap`, a `filter`, an `apply` or the like."""
    return stage.effect in (Effect.EXPAND, Effect.FILTER) or Behaviour.MAY_STOP in stage.traits


def _movable(shard: Stage) -> list[Stage]:
    """The uncounted stages before `shard` that could as well come after it."""

    def may_follow(stage: Stage) -> bool:
        fixed = stage.effect in (Effect.SOURCE, Effect.BARRIER) and not _calls_user_code(stage)
        return not (stage.counted or fixed)

    return list(walk(shard.parent, may_follow))


@dataclass
class _Stopwatch:
    """Adds up the time that iterators take to give their items, for as long as it is `running`."""

    seconds: float = 0
    running: bool = True

    def timing(self, items: Iterator[Any]) -> Iterator[Any]:
        while self.running:
            start = perf_counter()
            item = next(items, _END)
            self.seconds += perf_counter() - start
            if item is _END:
                return
            yield item


@dataclass(frozen=True, eq=False)
class _Timed(Stage):
    """Passes on its parent's items and states, and adds the parent's time to a stopwatch."""

    stopwatch: _Stopwatch

    name = "timed"

    @property
    def effect(self) -> Effect:
        return Effect.ONE_TO_ONE

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Behaviour.PASSES_ON, Role.UNWRITTEN}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        cursor = self.parent.cursor(run, state)
        return cursor.through(lambda items: chain(self.stopwatch.timing(items), items))
