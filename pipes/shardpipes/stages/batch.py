"""The stage behind `.batch()`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor, State, chunks
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, Trait, Traits
from shardpipes.core.view import Samples, Shortcuts, View
from shardpipes.order.keys import Positions, draws
from shardpipes.order.resized_batches import Resize, SizeOf, after_resizes
from shardpipes.order.routing import edges_of
from shardpipes.order.steps import ENDLESS, Steps

_BATCHES_PER_REQUEST = 4


@dataclass(frozen=True, eq=False)
class Batch(Stage):
    """Implements `.batch()`: groups consecutive items into lists.

    After `sharding_filter`, its view holds the batches of all ranks. `Steps` decides which
    positions go into each batch.
    """

    size: int
    drop_last: bool
    # The planner sets this if checkpoints count this stage's input items, rather than batches.
    resumes: bool = False
    # The planner sets this if checkpoints count these batches; see `for_these_ranks`.
    is_last: bool = False

    name = "batch"

    @property
    def effect(self) -> Effect:
        return Effect.GROUP

    def own_traits(self) -> Traits:
        traits: set[Trait] = {
            Behaviour.KEEPS_COUNT,
            Behaviour.REGROUPS,
            Behaviour.PASSES_ON,
            Role.BATCH,
        }
        if self.drop_last:
            traits.add(Behaviour.DROPS_LAST)
        return traits

    def arguments(self) -> dict[str, Any]:
        return {"batch_size": self.size, "drop_last": self.drop_last or None}

    def code(self) -> str:
        return self.call()

    def steps(self, run: Run, total: int) -> Steps:
        """Return how `total` input positions are cut into batches, and which rank gets each."""
        if not self.sharded:
            return Steps(total, batch=self.size, drop_last=self.drop_last)
        if self.resumes:
            ranks, start, remainder = run.consumer.ranks, run.start, run.last_step_remainder
        else:  # Checkpoints count these batches, so keep the lanes that the epoch began with.
            ranks, start, remainder = run.lanes.ranks, 0, run.remainder
        return Steps(total, ranks, self.size, start, remainder, self.drop_last)

    def samples(self, run: Run) -> View:
        """The input, in the order in which it is cut into batches."""
        if not self.sharded:
            return self.parent.view(run)
        if not self.resumes:
            run = replace(run, lanes=replace(run.lanes, batch=self.size))
        return self.parent.view(run).interleaved(run)

    def open_view(self, run: Run) -> View:
        samples = self.samples(run)
        steps = self.steps(run, samples.length)

        def size_of(batch: int) -> int:
            return int(steps.positions(np.array([batch]))[1][0])

        permutations = samples.arrangement.permutations
        view = batched(samples, steps.batches, steps.positions, self.size).arranged(
            permutations=permutations and (*permutations, self.size)
        )
        if not self.is_last:
            return view
        return for_these_ranks(view, run, 1, None if self.drop_last else size_of)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        return self.parent.cursor(run, state).through(self._batches)

    def _batches(self, items: Iterator[Any]) -> Iterator[list[Any]]:
        batches = chunks(items, self.size)
        return (
            (batch for batch in batches if len(batch) == self.size) if self.drop_last else batches
        )


def batched(
    samples: View,
    length: int,
    members: Callable[[Positions], tuple[Positions, Positions]],
    usual_size: int,
) -> View:
    """Return a view of `length` batches of `samples`.

    `members` gives the positions in some batches, end to end, and the size of each batch.
    """
    gather = samples.shortcuts.gather

    def take(batches: Positions) -> Iterator[list[Any]]:
        positions, sizes = members(batches)
        items = samples.take(positions)
        return (list(islice(items, size)) for size in sizes.tolist())

    def gathered(batches: Positions) -> Iterator[Any]:
        assert gather is not None
        positions, sizes = members(batches)
        return gather(positions, sizes.tolist())

    def identify(batches: Positions) -> Samples:
        positions, sizes = members(batches)
        identities, starts = samples.identify(positions), edges_of(sizes)[:-1]
        combined = np.add.reduceat(draws(1, identities[:, 0]), starts)
        return np.stack((combined, identities[starts, 1]), axis=1)

    if samples.shortcuts.in_blocks:
        # Each request copies every column, so large batches share one if it adds little memory.
        several = min(_BATCHES_PER_REQUEST * usual_size, samples.pacing.lookahead // 16)
        samples = samples.paced(request_size=max(samples.pacing.request_size, several))
    shortcuts = Shortcuts(None, gather and gathered, -(-samples.shortcuts.ahead // usual_size))
    return samples.yielding(take, length=length, identify=identify, shortcuts=shortcuts).arranged(
        parts=None, samples_per_item=samples.arrangement.samples_per_item * usual_size
    )


def resizes_of(run: Run) -> tuple[Resize, ...]:
    """Return the run's resizes. With the loader's `lanes=`, its own ranks count as the first."""
    if run.lanes.fixed and not run.resizes:
        return (Resize(0, run.consumer.ranks, run.consumer.workers),)
    return run.resizes


def for_these_ranks(view: View, run: Run, pool: int, size_of: SizeOf | None) -> View:
    """Adapt a view of batches that were cut for `run.lanes` to the ranks that deliver them."""
    if not (resizes := resizes_of(run)):
        return view
    batches = after_resizes(view.length, run.lanes, resizes, pool, size_of)

    def take(positions: Positions) -> Iterator[Any]:
        slices = batches.slices(positions)
        pairs = zip(view.take(slices[:, 0]), slices[:, 1:].tolist(), strict=True)
        return (whole[start:stop] for whole, (start, stop) in pairs)

    def identify(positions: Positions) -> Samples:
        wholes, starts, stops = batches.slices(positions).T
        samples, split = view.identify(wholes), stops < ENDLESS
        samples[split, 0] += draws(2, starts[split]) + draws(3, stops[split])
        return samples

    return view.yielding(take, length=batches.length, identify=identify)
