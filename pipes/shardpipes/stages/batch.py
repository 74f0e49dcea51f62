"""batch and collate."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from shardpipes.order.keys import Positions, draws
from shardpipes.order.routing import edges_of
from shardpipes.order.steps import ENDLESS, Steps
from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.cursor import Cursor, State, chunks
from shardpipes.stages.elementwise import Map
from shardpipes.stages.run import Run
from shardpipes.stages.view import Samples, View


@dataclass(frozen=True, eq=False)
class Batch(Stage):
    """After the shard, its view holds the batches of all ranks, cut by the Steps rule."""

    size: int
    drop_last: bool
    # Set by the planner on the batch whose input positions a checkpoint counts.
    resumes: bool = False

    name = "batch"

    @property
    def effect(self) -> Effect:
        return Effect.GROUP

    @property
    def keeps_count(self) -> bool:
        return True

    def arguments(self) -> dict[str, Any]:
        return {"batch_size": self.size, "drop_last": self.drop_last or None}

    def steps(self, run: Run, total: int) -> Steps:
        if not self.sharded:
            return Steps(total, batch=self.size, drop_last=self.drop_last)
        start = run.start if self.resumes else 0
        return Steps(total, run.ranks, self.size, start, run.remainder, self.drop_last)

    def samples(self, run: Run) -> View:
        """The input, in the order in which it is cut into batches."""
        if not self.sharded:
            return self.parent.view(run)
        if not self.resumes:
            run = replace(run, lanes=replace(run.lanes, batch=self.size))
        return self.parent.view(run).dealt(run)

    def view(self, run: Run) -> View:
        samples = self.samples(run)
        steps = self.steps(run, samples.length)
        gather = samples.gather

        def take(batches: Positions) -> Iterator[list[Any]]:
            positions, sizes = steps.positions(batches)
            items = samples.take(positions)
            return (list(islice(items, size)) for size in sizes.tolist())

        def collated(batches: Positions) -> Iterator[Any]:
            assert gather is not None
            positions, sizes = steps.positions(batches)
            return gather(positions, sizes.tolist())

        def identify(batches: Positions) -> Samples:
            positions, sizes = steps.positions(batches)
            members, starts = samples.identify(positions), edges_of(sizes)[:-1]
            combined = np.add.reduceat(draws(1, members[:, 0]), starts)
            return np.stack((combined, members[starts, 1]), axis=1)

        return samples.yielding(
            take,
            length=ENDLESS if self.endless else steps.batches,
            identify=identify,
            collated=collated if gather else None,
            parts=None,
            grain=samples.grain * self.size,
            ordering=samples.ordering and (*samples.ordering, self.size),
        )

    def open(self, run: Run, state: State) -> Cursor:
        return self.parent.cursor(run, state).through(self._batches)

    def _batches(self, items: Iterator[Any]) -> Iterator[list[Any]]:
        batches = chunks(items, self.size)
        return (one for one in batches if len(one) == self.size) if self.drop_last else batches


@dataclass(frozen=True, eq=False)
class Collate(Map):
    name = "collate"

    def view(self, run: Run) -> View:
        batches = self.parent.view(run)
        if self.fn is default_collate and batches.collated is not None:
            return batches.yielding(batches.collated)
        return batches.transformed(self.transform)
