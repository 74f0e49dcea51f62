"""Leaving the last batches of a lane uncollated, so that the ranks can cut them anew.

A collated batch can't be taken apart. So a worker reads a few samples ahead, and sends each batch
that is near the end of its lane as `Samples`. The loader later asks a worker to finish those, which
runs the stages after the batching, such as `collate`.
"""

import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Sample, State
from shardpipes.core.graph import before_maps, rewrite
from shardpipes.core.outer_run import handing_down
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, Traits
from shardpipes.plan.roles import is_batch
from shardpipes.stages.columns.columnar import block_of
from shardpipes.stages.elementwise import OneToOne
from shardpipes.state.requests import ALL, Opening, Samples
from shardpipes.workers import portable


class Batching(NamedTuple):
    """How an uncounted pipe makes its batches."""

    stage: Stage  # Its items are lists of samples, and only stages without a state follow it.
    size: int | None  # The most samples in a batch, or None if a budget of tokens decides.
    drops_last: bool

    @classmethod
    def of(cls, root: Stage) -> "Batching | None":
        """Return None unless the pipe ends in batches that each worker makes of its own samples."""
        stage, group = root, before_maps(root)
        while isinstance(stage, OneToOne) and Behaviour.REMEMBERS not in stage.traits:
            stage = stage.parent
        below = stage
        while Role.UNWRITTEN in below.traits:  # The planner's own stages leave the items alone.
            below = below.parent
        if not (below is group and group.effect is Effect.GROUP and group.sharded):
            return None
        batch = before_maps(group.parent) if Role.BUCKETS in group.traits else group
        size = batch.size if is_batch(batch) else None
        return cls(stage, size, Behaviour.DROPS_LAST in batch.traits)

    @property
    def can_be_cut(self) -> bool:
        return self.size != 1 and not self.drops_last


def open_lane(root: Stage, opening: Opening) -> Cursor:
    """A cursor over a lane's batches, of which the last are `Samples`."""
    batching = Batching.of(root)
    assert batching is not None
    reader = _Reader(opening)
    held_back = _HoldBack((batching.stage,), reader)
    finished = _opened(root, batching.stage, held_back, opening.run, opening.position.state)

    state = finished.state

    def items() -> Iterator[Any]:
        nonlocal state
        yield from finished.items
        state = reader.state
        for batch in reader.last_batches():
            try:
                pickled = list(map(portable.dumps, batch.samples))
            except Exception:  # Such samples can't leave this worker, but the collated batch may.
                yield _finished(root, opening.run, batch.samples, batch.identity)
            else:
                yield Samples(pickled, batch.identity, batch.start)

    return Cursor(items(), lambda: state(), finished.sample)


def finish(root: Stage, run: Run, samples: Samples) -> Any:
    """Run the stages after the batching on one batch."""
    run = run.on_branch(run.consumer.number)  # The parts of a cut batch must not draw alike.
    return _finished(root, run, list(map(pickle.loads, samples.pickled)), samples.identity)


def _finished(root: Stage, run: Run, batch: list[Any], identity: Sample) -> Any:
    batching = Batching.of(root)
    assert batching is not None
    given = _Given((batching.stage,), batch, identity)
    [result] = _opened(root, batching.stage, given, run, None).items
    return result


def _opened(root: Stage, old: Stage, new: Stage, run: Run, state: State) -> Cursor:
    """Open the pipe with the stage `new` in the place of `old`."""
    root = rewrite(root, stop=lambda stage: new if stage is old else None)
    return handing_down(run, lambda: root.cursor(run, state))


class _Batch(NamedTuple):
    """A batch that was read ahead, and what the cursor said after it."""

    samples: list[Any]  # without the first `start`, which were delivered before a resume
    start: int
    left: int  # How many of them are still to be delivered.
    state: State
    identity: Sample


class _Reader:
    """Reads a lane's batches ahead, and keeps those that fewer than `reserve` samples follow."""

    def __init__(self, opening: Opening) -> None:
        self._reserve, self._first = opening.reserve, opening.position.number
        self._taken = opening.taken
        self._held: deque[_Batch] = deque()
        self._latest = _Batch([], 0, 0, opening.position.state, NO_SAMPLE)
        self._has_references = False

    def state(self) -> State:
        return self._latest.state

    def cursor(self, parent: Cursor, run: Run) -> Cursor:
        """A cursor over the batches of `parent`, which ends before the last ones."""
        self._has_references = run.needs.references

        def items() -> Iterator[list[Any]]:
            held, following = self._held, 0  # `following` counts the samples after the first batch.
            for batch, number in zip(parent.items, count(self._first)):
                taken = self._taken(number) if self._taken else 0
                start, left = (0, 0) if taken == ALL else (taken, len(batch) - taken)
                following += left if held else 0
                # Without an identity, a batch's place still tells it apart for `Draws`.
                identity = parent.sample() if run.needs.samples else (number, run.consumer.number)
                held.append(
                    _Batch(batch[start:] if start else batch, start, left, parent.state(), identity)
                )
                while held and following >= self._reserve:
                    self._latest = held.popleft()
                    following -= held[0].left if held else 0
                    yield self._latest.samples

        return Cursor(items(), self.state, lambda: self._latest.identity)

    def last_batches(self) -> Iterator[_Batch]:
        """The batches that were kept, with rows in place of references to a table's rows."""
        while self._held:
            self._latest = batch = self._held.popleft()
            if self._has_references:
                batch = batch._replace(samples=list(block_of(batch.samples).rows()))
            yield batch


@dataclass(frozen=True, eq=False)
class _HoldBack(OneToOne):
    """Yields its parent's batches, except the last ones, which stay in `reader`."""

    reader: _Reader

    name = "hold_back"

    def own_traits(self) -> Traits:
        return {Behaviour.PASSES_ON, Role.UNRECORDED, Role.UNWRITTEN}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        return self.reader.cursor(self.parent.cursor(run, state), run)


@dataclass(frozen=True, eq=False)
class _Given(OneToOne):
    """Yields one batch in place of all those of its parent."""

    batch: list[Any]
    identity: Sample

    name = "given"

    def own_traits(self) -> Traits:
        return {Role.UNRECORDED, Role.UNWRITTEN}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        return Cursor(iter((self.batch,)), lambda: None, lambda: self.identity)
