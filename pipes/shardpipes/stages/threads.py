"""The stages that work ahead in threads: `.prefetch()` and `.map(num_threads=)`.

The threads are daemons, and they end when their iterator does.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat, takewhile
from typing import Any

from torch.utils.data import get_worker_info

from shardpipes.core.cursor import Cursor, Sample, State, Transform
from shardpipes.core.draws import is_found_to_draw, threads_would_disagree
from shardpipes.core.graph import splits_itself
from shardpipes.core.mix_totals import Account
from shardpipes.core.outer_run import for_thread
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Role, Traits
from shardpipes.core.view import View
from shardpipes.stages.elementwise import Map, OneToOne, each_item
from shardpipes.storage.daemon_pool import in_threads

_END = object()


def prefetched(size: int, items: Iterator[Any]) -> Iterator[Any]:
    """Yield `items`, while a thread reads up to `size` of them ahead."""
    results = in_threads(for_thread(partial(next, items)), repeat(_END), 1, size)
    try:
        yield from takewhile(lambda item: item is not _END, results)
    finally:
        results.close()


def _one_by_one(transform: Transform, items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        yield from list(transform(iter((item,))))


def read_ahead_cursor(stage: Stage, run: Run, state: State, transform: Transform) -> Cursor:
    """A cursor over the stage's input, passed through a `transform` that reads ahead.

    The cursor must report the state, the sample, a mix's totals and a cycle's lap for the last item
    delivered, not the last item read. So they are recorded as each item is read, and queued.
    """
    if run.reopening:  # Another cursor takes over the input, so no thread reads it.
        return stage.parent.cursor(run, state).through(partial(_one_by_one, transform))
    if not (run.needs.states or run.needs.samples):
        return stage.parent.cursor(run, state).through(transform)
    mix_totals, laps = run.mix_totals and replace(run.mix_totals), run.laps and replace(run.laps)
    parent = stage.parent.cursor(replace(run, mix_totals=mix_totals, laps=laps), state)

    def totals() -> tuple[Account, int]:
        return mix_totals.read() if mix_totals else {}, laps.read() if laps else 0

    snapshots: deque[tuple[State, Sample, tuple[Account, int]]] = deque()
    current = (state, (0, 0), totals())
    if run.mix_totals:
        run.mix_totals.read = lambda: current[2][0]
    if run.laps:
        run.laps.read = lambda: current[2][1]

    def recorded() -> Iterator[Any]:
        for item in parent.items:
            position = parent.state() if run.needs.states else None
            snapshots.append((position, parent.sample(), totals()))
            yield item

    def delivered() -> Iterator[Any]:
        nonlocal current
        for item in transform(recorded()):
            current = snapshots.popleft()
            yield item
        current = (current[0], current[1], totals())

    return Cursor(delivered(), lambda: current[0], lambda: current[1])


@dataclass(frozen=True, eq=False)
class ThreadedMap(Map):
    """Implements `.map(num_threads=)`: runs `fn` in threads, and keeps the items in order."""

    threads: int = 1

    def transform(self, items: Iterator[Any]) -> Iterator[Any]:
        return in_threads(for_thread(self.apply_to), items, self.threads, 2 * self.threads)

    def open_view(self, run: Run) -> View:
        if self._needs_seeds(run):
            return self.parent.view(run).transformed(super().transform)
        return super().open_view(run)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        if self._needs_seeds(run):
            return each_item(self, run, state, super().transform)
        return read_ahead_cursor(self, run, state, self.transform)

    def _needs_seeds(self, run: Run) -> bool:
        """Whether draws in threads could change the samples, by themselves or through a stream."""
        return is_found_to_draw(self, run) and threads_would_disagree(self, run)


@dataclass(frozen=True, eq=False)
class Prefetch(OneToOne):
    """Implements `.prefetch()`: runs the earlier stages in a thread, up to `size` items ahead."""

    size: int

    name = "prefetch"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Role.UNRECORDED, Behaviour.PASSES_ON}

    def transform(self, items: Iterator[Any]) -> Iterator[Any]:
        return prefetched(self.size, items)

    def open_view(self, run: Run) -> View:
        source = self.parent.view(run)
        if threads_would_disagree(self, run):
            return source
        view, shortcuts = source.transformed(self.transform), source.shortcuts
        ahead = shortcuts.ahead + self.size
        return replace(view, shortcuts=replace(shortcuts, ahead=ahead, inner=view.shortcuts.inner))

    def open_cursor(self, run: Run, state: State) -> Cursor:
        if run.consumer.workers > 1 and get_worker_info() is None and splits_itself(self):
            # The main process fakes `get_worker_info()` while it reads such a stream. If a thread
            # did the reading, the process's other code would see the fake too.
            return self.parent.cursor(run, state)
        if threads_would_disagree(self, run):
            return self.parent.cursor(run, state)
        return read_ahead_cursor(self, run, state, self.transform)
