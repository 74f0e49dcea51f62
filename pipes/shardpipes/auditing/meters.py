"""Watching the very program that training runs, with its caches, threads, gathers and fusions."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, islice, repeat
from time import perf_counter
from typing import Any

from shardpipes.auditing.origins import Memory, Origin, Origins, Tracer, digest
from shardpipes.core.cursor import Cursor, State
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, SourceTrait
from shardpipes.core.view import Gather, Shortcuts, View
from shardpipes.order.keys import Positions
from shardpipes.order.routing import edges_of, piece_of
from shardpipes.plan.plan import Plan
from shardpipes.stages.columns.collate import collate_rows
from shardpipes.stages.columns.columnar import block_of

Label = Callable[[Any], Any] | None

_END = object()


class _Timed(threading.local):
    seconds = 0.0  # of this thread, that some stage or the audit itself has been charged with


@dataclass(eq=False)
class Trace:
    """What one consumer did in one pass."""

    plan: Plan
    label: Label
    memory: Memory
    steps: list[Origins] = field(default_factory=list)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    read: Counter[int] = field(default_factory=Counter)
    parts: set[tuple[int, int]] = field(default_factory=set)
    timed: _Timed = field(default_factory=_Timed)

    @cached_property
    def numbers(self) -> dict[Stage, int]:
        return {stage: number for number, stage in enumerate(self.plan.stages, 1)}

    @cached_property
    def grouped(self) -> set[Stage]:
        """The stages whose items are made of several samples."""
        found: set[Stage] = set()
        for stage in self.plan.stages:
            if stage.effect in (Effect.GROUP, Effect.PACK) or found.intersection(stage.parents):
                found.add(stage)
        return found

    def name_of(self, stage: Stage) -> str:
        return f"{self.numbers[stage]}. {stage.name}"

    def record(self, run: Run, steps: int | None = None) -> Any:
        """Returns the last item."""
        reader = _Reader(self, lambda item, origins: self.steps.append(origins), True)
        last = deque(islice(self.plan.open(replace(run, watcher=reader)).items, steps), 1)
        return last.pop() if last else None


@dataclass(eq=False)
class _Reader:
    """The watcher that a stage, or the consumer, opens its inputs through."""

    trace: Trace
    take: Callable[[Any, Origins], None]
    wants_labels: bool
    number: int = 0
    chosen: list[int] = field(default_factory=list)

    def view(self, stage: Stage, run: Run) -> View:
        return _Meter(stage, self, run).view(run)

    def cursor(self, stage: Stage, run: Run, state: State) -> Cursor:
        return _Meter(stage, self, run).cursor(run, state)

    def scanned(self, part: int, records: int) -> None:
        self.trace.parts.add((self.number, part))
        self.trace.read[self.number] += records

    def chose(self, inputs: list[int]) -> None:
        self.chosen = inputs


class _Meter:
    """Times one opened stage, and tells its reader where each of its items comes from."""

    def __init__(self, stage: Stage, reader: _Reader, run: Run) -> None:
        self._stage, self._reader, self._trace = stage, reader, reader.trace
        self._number = self._trace.numbers[stage]
        self._tracer = Tracer(stage, self._trace.memory)
        # Labels are taken from the items just before they are grouped.
        grouped = stage in self._trace.grouped
        self._label = self._trace.label if reader.wants_labels and not grouped else None
        if (label := self._label) and run.needs.references:
            self._label = lambda reference: label(next(block_of([reference]).rows()))
        wants_labels = reader.wants_labels and grouped
        self._own = _Reader(self._trace, self._tracer.took, wants_labels, self._number)

    def cursor(self, run: Run, state: State) -> Cursor:
        cursor: Cursor = self._timed(
            self._stage.open_cursor, replace(run, watcher=self._own), state
        )
        asks = not self._stage.parents or Behaviour.REMEMBERS in self._stage.traits
        samples = (cursor.sample() for _ in count()) if asks else repeat(None)
        return cursor.through(lambda items: self._watch(items, samples))

    def view(self, run: Run) -> View:
        view: View = self._timed(self._stage.open_view, replace(run, watcher=self._own))
        gather, gathered = view.shortcuts.gather, view.shortcuts.gathered

        def take(positions: Positions) -> Iterator[Any]:
            return self._watch(self._timed(view.take, positions), self._samples(view, positions))

        def passed_on(shortcut: Any) -> Any:
            def whole(*given: Any) -> Iterator[Any]:
                return self._reported(self._timed(shortcut, *given), self._tracer.passed_on)

            return shortcut and whole

        if not self._stage.parents:
            shortcuts = Shortcuts(gather and self._checked(gather, view, run))
            return view.yielding(take, shortcuts=shortcuts)
        inner = view.shortcuts.inner and (view, self._watch)
        if Behaviour.REMEMBERS in self._stage.traits:  # it must be told the positions
            inner = None
        shortcuts = Shortcuts(passed_on(gather), passed_on(gathered), view.shortcuts.ahead, inner)
        return view.yielding(take, shortcuts=shortcuts)

    def _samples(self, view: View, positions: Positions) -> Iterable[Any]:
        if Behaviour.REMEMBERS in self._stage.traits:
            return map(tuple, view.identify(positions).tolist())
        if self._stage.parents:
            return repeat(None)
        parts = view.arrangement.parts
        if parts is not None and SourceTrait.FORWARD_ONLY not in self._stage.traits:
            touched = piece_of(edges_of(parts), positions).tolist()
            self._trace.parts.update((self._number, part) for part in touched)
        return zip(positions.tolist(), repeat(0))

    def _checked(self, gather: Gather, view: View, run: Run) -> Gather:
        """A gathered batch stands for its samples only if it holds what their rows hold."""
        rows_of = self._stage.open_view(replace(run, watcher=None)).take

        def checked(positions: Positions, sizes: list[int]) -> Iterator[Any]:
            batches, rows = self._timed(gather, positions, sizes), rows_of(positions)
            places, lengths = iter(self._samples(view, positions)), iter(sizes)

            def origins(batch: Any) -> Origins:
                members = list(islice(rows, next(lengths, 0)))
                born = [self._born(row, next(places)[0]) for row in members]
                if label := self._trace.label:
                    born = [
                        one._replace(label=label(row))
                        for one, row in zip(born, members, strict=True)
                    ]
                if SourceTrait.HOLDS_ARROW in self._stage.traits:
                    return born if digest(list(batch.rows())) == digest(members) else []
                return born if members and digest(batch) == digest(collate_rows(members)) else []

            return self._reported(batches, origins)

        return checked

    def _watch(self, items: Iterator[Any], samples: Iterable[Any] | None = None) -> Iterator[Any]:
        following: Iterator[Hashable] = iter(samples or repeat(None))

        def origins(item: Any) -> Origins:
            sample: Any = next(following)
            if self._own.chosen:
                return self._tracer.joined(self._own.chosen)
            if self._stage.parents:
                return self._labelled(item, self._tracer.gave(item, sample))
            return self._labelled(item, [self._born(item, sample[0])])

        return self._reported(items, origins)

    def _reported(self, items: Iterator[Any], origins: Callable[[Any], Origins]) -> Iterator[Any]:
        while (item := self._timed(next, items, _END)) is not _END:
            start = perf_counter()
            self._reader.take(item, origins(item))
            self._trace.timed.seconds += perf_counter() - start  # the audit's time is no stage's
            yield item

    def _labelled(self, item: Any, origins: Origins) -> Origins:
        if self._label is None:
            return origins
        return [origin._replace(label=self._label(item)) for origin in origins]

    def _born(self, item: Any, place: int) -> Origin:
        if SourceTrait.FORWARD_ONLY not in self._stage.traits:
            self._trace.read[self._number] += 1
        # A stream's order may differ between consumers, so only its content says what an item is.
        which = digest(item) if SourceTrait.STREAM in self._stage.traits else place
        return Origin((self._number, which), (self._number, place))

    def _timed(self, work: Callable[..., Any], *arguments: Any) -> Any:
        timed = self._trace.timed
        start, inner = perf_counter(), timed.seconds
        result = work(*arguments)
        own = perf_counter() - start - (timed.seconds - inner)
        self._trace.seconds[self._trace.name_of(self._stage)] += own
        timed.seconds += own
        return result
