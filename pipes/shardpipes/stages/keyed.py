"""Stages that go by a sample's identity, and so mean the same on any layout."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardpipes.errors import PipeOrderError
from shardpipes.order import splitting
from shardpipes.order.keys import Positions, derive
from shardpipes.order.routing import edges_of
from shardpipes.stages.base import Effect
from shardpipes.stages.calling import call, label
from shardpipes.stages.cursor import Cursor, Sample, State
from shardpipes.stages.elementwise import Map, OneToOne
from shardpipes.stages.run import Run
from shardpipes.stages.view import View


@dataclass(frozen=True, eq=False)
class Keyed(OneToOne):
    @property
    def regroups(self) -> bool:
        return False

    @property
    def needs_samples(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class RandomMap(Keyed):
    fn: Callable[[Any, np.random.Generator], Any]

    name = "random_map"

    @property
    def varies(self) -> bool:
        return True

    def view(self, run: Run) -> View:
        source, apply = self.parent.view(run), self._applier(run)
        return source.yielding(lambda at: apply(source.take(at), source.identify(at).tolist()))

    def open(self, run: Run, state: State) -> Cursor:
        parent, apply = self.parent.cursor(run, state), self._applier(run)
        return parent.through(lambda items: apply(items, iter(parent.sample, None)))

    def _applier(self, run: Run) -> Callable[[Iterator[Any], Iterable[Sample]], Iterator[Any]]:
        key = run.key(None, self.name, sum(isinstance(one, RandomMap) for one in self.walk()))
        stage = label(self.name, self.fn)
        return lambda items, samples: (
            call(stage, self.fn, item, np.random.default_rng(derive(key, *sample)))
            for item, sample in zip(items, samples, strict=False)
        )


@dataclass(frozen=True, eq=False)
class Split(Keyed):
    """One of `random_split`'s subsets: exact over indices, and by a hash of the sample if not."""

    weights: Sequence[float]
    which: int
    split_seed: int
    by_index: bool

    name = "random_split"

    @property
    def effect(self) -> Effect:
        return Effect.OPAQUE if self.by_index else Effect.FILTER

    @property
    def keeps_count(self) -> bool:
        return self.by_index

    def arguments(self) -> dict[str, Any]:
        return {"weights": list(self.weights), "split_seed": self.split_seed, "subset": self.which}

    @property
    def _key(self) -> int:
        return derive(
            self.name, self.split_seed, sum(isinstance(one, Split) for one in self.walk())
        )

    def view(self, run: Run) -> View:
        source = self.parent.view(run)
        subset = splitting.Subset(self._key, source.length, self.weights, self.which)
        parts = (
            None if source.parts is None else np.diff(subset.count_below(edges_of(source.parts)))
        )
        return source.reindexed(subset, length=subset.length, parts=parts)

    def open(self, run: Run, state: State) -> Cursor:
        parent, key = self.parent.cursor(run, state), self._key
        edges = splitting.cuts(1 << 64, self.weights)
        return parent.through(
            lambda items: (
                item
                for item in items
                if bisect_right(edges, derive(key, parent.sample()[0])) - 1 == self.which
            )
        )


@dataclass(frozen=True, eq=False)
class Cache(Keyed):
    # Shared by all pipes that are chained on this stage, within one process.
    held: dict[Any, Any] = field(default_factory=dict)

    name = "in_memory_cache"

    @property
    def effect(self) -> Effect:
        # What can't be cached sample by sample is kept whole, so nothing may reorder it first.
        of_files = all(one.reads_files for one in self.sources())
        by_sample = self.counted or (of_files and not any(one.regroups for one in self.walk()))
        return Effect.ONE_TO_ONE if by_sample else Effect.OPAQUE

    def check(self) -> None:
        for stage in self.walk():
            if stage.regroups and any(one.varies for one in stage.walk()):
                raise PipeOrderError(
                    f"what {stage.name} yields changes with every epoch's order, so it can't be "
                    f"cached. Call in_memory_cache before {stage.name}."
                )

    def view(self, run: Run) -> View:
        source, held = self.parent.view(run), self.held

        def take(positions: Positions) -> Iterator[Any]:
            samples = source.identify(positions)[:, 0].tolist()
            missing = [sample not in held for sample in samples]
            fresh = source.take(positions[missing]) if any(missing) else iter(())
            return (
                held.setdefault(sample, next(fresh)) if absent else held[sample]
                for sample, absent in zip(samples, missing, strict=True)
            )

        return source.yielding(take)

    def open(self, run: Run, state: State) -> Cursor:
        if any(stage.varies for stage in self.walk()):
            return self._saving_maps(run, state)
        if state is not None:
            return self.parent.cursor(run, state)
        return self._saving_the_pass(run)

    def _saving_maps(self, run: Run, state: State) -> Cursor:
        """The order has to be read anew, but the maps just before the cache need not run again."""
        maps: list[Map] = []
        below = self.parent
        while isinstance(below, Map):
            maps, below = [below, *maps], below.parent
        parent = below.cursor(run, state)

        def cached(item: Any) -> Any:
            if (sample := parent.sample()[0]) not in self.held:
                for stage in maps:
                    item = stage.of_one(item)
                self.held[sample] = item
            return self.held[sample]

        return parent.through(lambda items: map(cached, items)) if maps else parent

    def _saving_the_pass(self, run: Run) -> Cursor:
        which = (self.chain(), replace(run, epoch=0, lap=0, loader_seed=None))
        current: tuple[Any, State, Sample] = (None, None, (0, 0))

        def first_pass() -> Iterator[tuple[Any, State, Sample]]:
            parent, entries = self.parent.cursor(run, None), []
            for item in parent.items:
                entries.append((item, parent.state() if run.tracked else None, parent.sample()))
                yield entries[-1]
            self.held[which] = entries

        def items() -> Iterator[Any]:
            nonlocal current
            for entry in self.held.get(which) or first_pass():
                current = entry
                yield entry[0]

        return Cursor(items(), lambda: current[1], lambda: current[2])
