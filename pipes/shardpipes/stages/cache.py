"""The stage behind `.in_memory_cache()`.

The cache never changes what a pipe yields. Where a cached item could differ from a fresh one, it
stores less, or nothing.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any

from shardpipes.core.cursor import Cursor, Sample, State
from shardpipes.core.graph import all_sources_have, having, splits_itself, walk, written
from shardpipes.core.recipes import Memo
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, SourceTrait, Traits
from shardpipes.core.view import View
from shardpipes.errors import PipeOrderError
from shardpipes.order.keys import Positions
from shardpipes.stages.elementwise import Map, OneToOne
from shardpipes.stages.shard import Shard


class _End:
    """Marks the end of a cached pass. It is a class so that pickling preserves its identity."""


class _Held(dict[Any, Any], Memo):
    """The items in a cache."""

    def renewed(self, new: Any) -> "_Held":
        return _Held()


@dataclass(frozen=True, eq=False)
class Cache(OneToOne):
    """Implements `.in_memory_cache()`: keeps the items of its input for later epochs.

    A counted input is cached sample by sample. An uncounted input is cached as a whole pass if it
    is the same in every epoch. Otherwise only the results of the maps just before the cache are
    kept.
    """

    # The cached items. All pipes in this process that are chained on this stage share them.
    held: dict[Any, Any] = field(default_factory=_Held, repr=False)

    name = "in_memory_cache"

    @property
    def effect(self) -> Effect:
        # An input that can't be cached sample by sample is cached as a whole pass, so the planner
        # must not move a shuffle or a shard before this stage.
        by_sample = self.counted or (
            Behaviour.REGROUPS not in self.upstream
            and all_sources_have(self, SourceTrait.READS_FILES)
        )
        return Effect.ONE_TO_ONE if by_sample else Effect.BARRIER

    def own_traits(self) -> Traits:
        return {
            Behaviour.KEEPS_COUNT,
            Behaviour.REMEMBERS,
            Behaviour.NEEDS_SAMPLES,
            Behaviour.NEEDS_FIXED_SAMPLES,
        }

    def check(self) -> None:
        for stage in having(self, {Behaviour.REGROUPS}):
            if Behaviour.VARIES in stage.upstream:
                raise PipeOrderError(
                    f"the output of {stage.name} can't be cached, because its input changes with "
                    f"every epoch. Call in_memory_cache before {stage.name}."
                )

    def advice(self, run: Run) -> Iterator[str]:
        if (stage := self._uncacheable_stage) is not None:
            yield (
                f"the output of {stage.name} changes with every epoch or cycle, so the "
                f"in_memory_cache after it keeps nothing. Call in_memory_cache before {stage.name}."
            )

    @cached_property
    def _uncacheable_stage(self) -> Stage | None:
        """An earlier stage whose output for a sample differs in every epoch or lap, if any."""
        for stage in having(self, {Behaviour.DRAWS, Behaviour.PAIRS, Behaviour.REGROUPS}):
            if Behaviour.DRAWS in stage.traits or any(parent.endless for parent in stage.parents):
                return stage
            if Behaviour.PAIRS in stage.traits and not _pairs_are_stable(stage):
                return stage
        return None

    def _key_of(self, run: Run) -> Callable[[Sample], Hashable]:
        """Return the function that gives a sample's key in the cache.

        After a stage that combines items, an item also depends on its neighbours. The key then
        includes the lap or the layout, if those decide the neighbours.
        """
        combining = having(self, {Behaviour.REGROUPS, Behaviour.PAIRS})
        by_lap = any(Behaviour.REPEATS in stage.upstream for stage in combining)
        # A stream that splits itself numbers its samples within each worker's share.
        by_share = splits_itself(self) or any(
            stage.sharded for stage in having(self, {Behaviour.REGROUPS})
        )
        if not (by_lap or by_share):
            return itemgetter(0)
        consumer = run.consumer
        lanes = run.lanes if SourceTrait.HAS_PARTS in self.upstream else None
        layout_fields = (consumer.rank, consumer.ranks, consumer.workers, lanes, run.lane_bytes)
        layout = hash((*layout_fields, run.start, run.remainder, run.by))
        return lambda sample: (layout, sample[0], sample[1] * by_lap)

    def open_view(self, run: Run) -> View:
        source, held, key_of = self.parent.view(run), self.held, self._key_of(run)
        if run.needs.plain or self._uncacheable_stage:
            return source

        def take(positions: Positions) -> Iterator[Any]:
            keys = list(map(key_of, source.identify(positions).tolist()))
            missing = [key not in held for key in keys]
            fresh = source.take(positions[missing]) if any(missing) else iter(())
            return (
                held.setdefault(key, next(fresh)) if absent else held[key]
                for key, absent in zip(keys, missing, strict=True)
            )

        return source.yielding(take)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        if run.needs.plain or self._uncacheable_stage:
            return self.parent.cursor(run, state)
        if Behaviour.VARIES in self.upstream:
            return self._caching_maps(run, state)
        return self._caching_whole_pass(run) if state is None else self.parent.cursor(run, state)

    def _caching_maps(self, run: Run, state: State) -> Cursor:
        """Cache only the results of the maps just before this stage.

        The input's order changes with the epoch, so the input must still be read every time.
        """
        maps: list[Map] = []
        before_maps = self.parent
        while isinstance(before_maps, Map):
            maps, before_maps = [before_maps, *maps], before_maps.parent
        parent, key_of = before_maps.cursor(run, state), self._key_of(run)

        def cached(item: Any) -> Any:
            if (key := key_of(parent.sample())) not in self.held:
                for stage in maps:
                    item = stage.apply_to(item)
                self.held[key] = item
            return self.held[key]

        return parent.through(lambda items: map(cached, items)) if maps else parent

    def _key_of_pass(self, run: Run) -> Hashable:
        steps = tuple(
            (stage.batch, stage.drop_last) for stage in walk(self) if isinstance(stage, Shard)
        )
        layout = (run.consumer, run.lanes, run.lane_bytes)
        return written(self), steps, *layout, run.remainder, run.needs

    def held_length(self, run: Run) -> int | None:
        """Return how many items the cached pass of `run` has, or None if there is none yet."""
        entries = self.held.get(self._key_of_pass(run))
        return None if entries is None else len(entries) - 1

    def _caching_whole_pass(self, run: Run) -> Cursor:
        """Record the first complete pass, with its states and samples, and replay it later."""
        key = self._key_of_pass(run)
        current: tuple[Any, State, Sample] = (None, None, (0, 0))

        def first_pass() -> Iterator[tuple[Any, State, Sample]]:
            parent, entries = self.parent.cursor(run, None), []
            for item in parent.items:
                state = parent.state() if run.needs.states else None
                entries.append((item, state, parent.sample()))
                yield entries[-1]
            # A later stage that flushes its buffer at the end asks for the last sample that was
            # read, even if a filter dropped that sample.
            entries.append((_End, None, parent.sample()))
            self.held[key] = entries
            yield entries[-1]

        def items() -> Iterator[Any]:
            nonlocal current
            for entry in self.held.get(key) or first_pass():
                if entry[0] is _End:
                    current = None, current[1], entry[2]
                else:
                    current = entry
                    yield entry[0]

        return Cursor(items(), lambda: current[1], lambda: current[2])


def _pairs_are_stable(pairing: Stage) -> bool:
    """Whether a stage like `zip` pairs the same items in every epoch.

    Inputs that are shuffled alike do pair alike, unless a later stage shifts one input's items.
    """
    if Behaviour.VARIES not in pairing.upstream:
        return True
    inputs = (stage for parent in pairing.parents for stage in walk(parent))
    steady = (Effect.SOURCE, Effect.ONE_TO_ONE, Effect.REORDER)
    return all(
        stage.effect in steady
        or Role.SHARD in stage.traits
        or Behaviour.VARIES not in stage.upstream
        for stage in inputs
    )
