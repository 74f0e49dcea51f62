"""in_memory_cache. It saves what work it can, and never changes what a pipe yields."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any

from shardpipes.core.cursor import Cursor, Sample, State
from shardpipes.core.graph import all_sources_have, having, splits_itself, walk, written
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, SourceTrait, Traits
from shardpipes.core.view import View
from shardpipes.errors import PipeOrderError
from shardpipes.order.keys import Positions
from shardpipes.stages.elementwise import Map, OneToOne
from shardpipes.stages.shard import Shard


class _End:
    """A class, as it must be itself again after pickling."""


@dataclass(frozen=True, eq=False)
class Cache(OneToOne):
    # Shared by all pipes that are chained on this stage, within one process.
    held: dict[Any, Any] = field(default_factory=dict, repr=False)

    name = "in_memory_cache"

    @property
    def effect(self) -> Effect:
        # What can't be cached sample by sample is kept whole, so nothing may reorder it first.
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
                    f"what {stage.name} yields changes with every epoch's order, so it can't be "
                    f"cached. Call in_memory_cache before {stage.name}."
                )

    def advice(self, run: Run) -> Iterator[str]:
        if (stage := self._renewing) is not None:
            yield (
                f"what {stage.name} yields is new in every epoch or lap, so the in_memory_cache "
                f"after it keeps nothing. Call in_memory_cache before {stage.name}."
            )

    @cached_property
    def _renewing(self) -> Stage | None:
        """A stage that makes something else of one sample each time, without end."""
        for stage in having(self, {Behaviour.DRAWS, Behaviour.PAIRS, Behaviour.REGROUPS}):
            if Behaviour.DRAWS in stage.traits or any(one.endless for one in stage.parents):
                return stage
            if Behaviour.PAIRS in stage.traits and not _keeps_partners(stage):
                return stage
        return None

    def _key_of(self, run: Run) -> Callable[[Sample], Hashable]:
        """An item may also depend on what came beside its sample, on this lap and layout."""
        combining = having(self, {Behaviour.REGROUPS, Behaviour.PAIRS})
        by_lap = any(Behaviour.REPEATS in stage.upstream for stage in combining)
        # A stream that splits itself numbers its samples within each worker's share.
        by_share = splits_itself(self) or any(
            one.sharded for one in having(self, {Behaviour.REGROUPS})
        )
        if not (by_lap or by_share):
            return itemgetter(0)
        me, lanes = run.consumer, run.lanes if SourceTrait.HAS_PARTS in self.upstream else None
        seat = (me.rank, me.ranks, me.workers, lanes, run.lane_bytes)
        layout = hash((*seat, run.start, run.remainder, run.by))
        return lambda sample: (layout, sample[0], sample[1] * by_lap)

    def open_view(self, run: Run) -> View:
        source, held, key_of = self.parent.view(run), self.held, self._key_of(run)
        if run.needs.plain or self._renewing:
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
        if run.needs.plain or self._renewing:
            return self.parent.cursor(run, state)
        if Behaviour.VARIES in self.upstream:
            return self._saving_maps(run, state)
        return self._saving_the_pass(run) if state is None else self.parent.cursor(run, state)

    def _saving_maps(self, run: Run, state: State) -> Cursor:
        """The order has to be read anew, but the maps just before the cache need not run again."""
        maps: list[Map] = []
        below = self.parent
        while isinstance(below, Map):
            maps, below = [below, *maps], below.parent
        parent, key_of = below.cursor(run, state), self._key_of(run)

        def cached(item: Any) -> Any:
            if (key := key_of(parent.sample())) not in self.held:
                for stage in maps:
                    item = stage.of_one(item)
                self.held[key] = item
            return self.held[key]

        return parent.through(lambda items: map(cached, items)) if maps else parent

    def _saving_the_pass(self, run: Run) -> Cursor:
        steps = tuple((one.batch, one.drop_last) for one in walk(self) if isinstance(one, Shard))
        seat = (run.consumer, run.lanes, run.lane_bytes)
        which = (written(self), steps, *seat, run.remainder, run.needs)
        current: tuple[Any, State, Sample] = (None, None, (0, 0))

        def first_pass() -> Iterator[tuple[Any, State, Sample]]:
            parent, entries = self.parent.cursor(run, None), []
            for item in parent.items:
                state = parent.state() if run.needs.states else None
                entries.append((item, state, parent.sample()))
                yield entries[-1]
            # A stage that flushes at the end asks for the last sample that was read, kept or not.
            entries.append((_End, None, parent.sample()))
            self.held[which] = entries
            yield entries[-1]

        def items() -> Iterator[Any]:
            nonlocal current
            for entry in self.held.get(which) or first_pass():
                if entry[0] is _End:
                    current = None, current[1], entry[2]
                else:
                    current = entry
                    yield entry[0]

        return Cursor(items(), lambda: current[1], lambda: current[2])


def _keeps_partners(pairing: Stage) -> bool:
    """Inputs that are shuffled alike still pair alike, unless something shifts one of them."""
    if Behaviour.VARIES not in pairing.upstream:
        return True
    inputs = (stage for parent in pairing.parents for stage in walk(parent))
    steady = (Effect.SOURCE, Effect.ONE_TO_ONE, Effect.REORDER)
    return all(
        one.effect in steady or Role.SHARD in one.traits or Behaviour.VARIES not in one.upstream
        for one in inputs
    )
