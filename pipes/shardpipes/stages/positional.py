"""Stages that go by position. After the shard, they count over all consumers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, count, islice
from typing import Any

import numpy as np

from shardpipes.order.keys import Positions, derive, draws
from shardpipes.order.routing import groups
from shardpipes.order.steps import ENDLESS
from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.cursor import Cursor, Sample, State, tally
from shardpipes.stages.run import Run
from shardpipes.stages.view import Samples, View, routed

# A consumer's share may be empty on one lap by chance, but not on this many in a row.
_MOST_EMPTY_LAPS = 32


@dataclass(frozen=True, eq=False)
class _Positional(Stage):
    @property
    def keeps_count(self) -> bool:
        return True

    def _ordered(self, run: Run) -> View:
        """The input in an order that does not depend on the layout more than it must."""
        source = self.parent.view(run)
        return source.dealt(run) if isinstance(source.lanes, int) else source

    def _seat(self, run: Run) -> tuple[int, int]:
        return (run.consumer, run.consumers) if self.sharded else (0, 1)


@dataclass(frozen=True, eq=False)
class Enumerate(_Positional):
    start: int

    name = "enumerate"

    def view(self, run: Run) -> View:
        source = self._ordered(run)
        return source.yielding(
            lambda at: zip((at + self.start).tolist(), source.take(at), strict=True)
        )

    def open(self, run: Run, state: State) -> Cursor:
        upstream, done = state or (None, 0)
        parent, (seat, seats) = self.parent.cursor(run, upstream), self._seat(run)
        items, taken = tally(parent.items, done)
        numbered = zip(count(self.start + seat + done * seats, seats), items)
        return Cursor(numbered, lambda: [parent.state(), taken()], parent.sample)


@dataclass(frozen=True, eq=False)
class Header(_Positional):
    limit: int

    name = "header"

    @property
    def regroups(self) -> bool:
        return False

    @cached_property
    def endless(self) -> bool:
        return False

    def arguments(self) -> dict[str, Any]:
        return {"limit": self.limit}

    def view(self, run: Run) -> View:
        source = self._ordered(run)
        length = min(source.length, self.limit)
        parts = (
            None
            if source.parts is None
            else np.diff(np.minimum(source.parts.cumsum(), length), prepend=0)
        )
        return replace(source, length=length, parts=parts)

    def open(self, run: Run, state: State) -> Cursor:
        upstream, done = state or (None, 0)
        parent, (seat, seats) = self.parent.cursor(run, upstream), self._seat(run)
        items, taken = tally(islice(parent.items, len(range(seat, self.limit, seats)) - done), done)
        return Cursor(items, lambda: [parent.state(), taken()], parent.sample)


@dataclass(frozen=True, eq=False)
class Cycle(_Positional):
    laps: int | None

    name = "cycle"

    @property
    def effect(self) -> Effect:
        return Effect.MERGE

    @cached_property
    def endless(self) -> bool:
        return self.laps is None or self.parent.endless

    def arguments(self) -> dict[str, Any]:
        return {"count": self.laps}

    def view(self, run: Run) -> View:
        size = self.parent.view(run).length

        @lru_cache(8)
        def of_lap(lap: int) -> View:
            period = run.lanes.count * run.lanes.batch
            lanes = replace(run.lanes, phase=(run.lanes.phase + lap * size) % period)
            on_lap = replace(run.on_lap(lap), lanes=lanes)
            return self.parent.view(on_lap).dealt(on_lap)

        def identify(positions: Positions) -> Samples:
            laps, inner = np.divmod(positions, size)
            samples = np.empty((positions.size, 2), dtype=np.uint64)
            for lap, places in groups(laps):
                samples[places] = of_lap(lap).identify(inner[places])
            samples[:, 1] = draws(1, samples[:, 1]) + laps.astype(np.uint64)
            return samples

        return of_lap(0).yielding(
            lambda at: routed(of_lap, *np.divmod(at, size)),
            length=min(size * (ENDLESS if self.laps is None else self.laps), ENDLESS),
            identify=identify,
            parts=None,
        )

    def open(self, run: Run, state: State) -> Cursor:
        first, upstream = state or (0, None)
        lap, parent = first, self.parent.cursor(run.on_lap(first), upstream)

        def laps() -> Iterator[Iterator[Any]]:
            nonlocal lap, parent
            empty = 0
            while self.laps is None or lap < self.laps:
                items, taken = tally(parent.items)
                yield items
                empty = 0 if taken() else empty + 1
                if lap + 1 == self.laps or (self.laps is None and empty > _MOST_EMPTY_LAPS):
                    return
                lap, parent = lap + 1, self.parent.cursor(run.on_lap(lap + 1), None)

        def sample() -> Sample:
            source, inner_lap = parent.sample()
            return source, derive(inner_lap, lap)

        return Cursor(chain.from_iterable(laps()), lambda: [lap, parent.state()], sample)
