"""Timing each stage of a running pipe, and following samples through it.

The pipe runs exactly as in training, with its caches, threads, column gathers and fused stages.
Each stage opens its inputs through a `_Reader`, which wraps every input in a `_Meter`. The meter
reports each item and its origins to that reader, and so to the `Tracer` of the stage that reads it.
"""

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
from shardpipes.core.graph import expands_by_count
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, SourceTrait
from shardpipes.core.view import Gather, Shortcuts, View
from shardpipes.order.keys import Positions
from shardpipes.order.routing import edges_of, segment_of
from shardpipes.plan.plan import Plan
from shardpipes.stages.columns.collate import collate_rows
from shardpipes.stages.columns.columnar import block_of
from shardpipes.workers.last_batches import Batching

Label = Callable[[Any], Any] | None

_END = object()


class _AttributedTime(threading.local):
    """The time in this thread that has been attributed to a stage, or to the audit itself."""

    seconds = 0.0


@dataclass(eq=False)
class Trace:
    """The measurements of one lane in one pass: its items' origins, its reads and its times."""

    plan: Plan
    label: Label
    memory: Memory
    follows_samples: bool = True  # If it is false, all origins are empty, which is far faster.
    steps: list[Origins] = field(default_factory=list)  # the origins of each delivered item
    times: list[float] = field(default_factory=list)  # when each was delivered
    # The samples in each of those, if they are batches of an uncounted pipe.
    sizes: list[int] = field(default_factory=list)
    # The time in each stage, without the time in its inputs, keyed by `name_of`.
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    read: Counter[int] = field(default_factory=Counter)  # records read, by the source's number
    parts: set[tuple[int, int]] = field(default_factory=set)  # (source's number, part) if opened
    attributed: _AttributedTime = field(default_factory=_AttributedTime)

    @cached_property
    def numbers(self) -> dict[Stage, int]:
        return {stage: number for number, stage in enumerate(self.plan.stages, 1)}

    @cached_property
    def grouped(self) -> set[Stage]:
        """The stages whose items are made of several samples."""
        grouped: set[Stage] = set()
        for stage in self.plan.stages:
            if stage.effect in (Effect.GROUP, Effect.PACK) or grouped.intersection(stage.parents):
                grouped.add(stage)
        return grouped

    @cached_property
    def batching_stage(self) -> Stage | None:
        batching = Batching.of(self.plan.root)
        return batching and batching.stage

    def sized(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self.sizes.append(len(batch))
            yield batch

    def name_of(self, stage: Stage) -> str:
        return f"{self.numbers[stage]}. {stage.name}"

    def record(self, run: Run, steps: int | None = None) -> Any:
        """Run a pass, or its first `steps` items, and record it. Returns the last item."""

        def take(item: Any, origins: Origins) -> None:
            self.steps.append(origins)
            self.times.append(perf_counter())

        reader = _Reader(self, take, True)
        last = deque(islice(self.plan.open(replace(run, watcher=reader)).items, steps), 1)
        return last.pop() if last else None


@dataclass(eq=False)
class _Reader:
    """The `Watcher` through which one stage, or the final consumer, opens its inputs."""

    trace: Trace
    take: Callable[[Any, Origins], None]  # is called with each input item and its origins
    wants_labels: bool
    number: int = 0  # the reading stage's number in the plan
    chosen: list[int] = field(default_factory=list)  # the inputs that make up its next output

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
        # Windows share their rows, so each counts as a sample of its own, as a source's items do.
        self._makes_samples = not stage.parents or Behaviour.OVERLAPS in stage.traits
        follows = self._trace.follows_samples and not self._makes_samples
        took = self._tracer.took if follows else lambda item, origins: None
        self._input_reader = _Reader(self._trace, took, wants_labels, self._number)

    def cursor(self, run: Run, state: State) -> Cursor:
        cursor: Cursor = self._timed(
            self._stage.open_cursor, replace(run, watcher=self._input_reader), state
        )
        if self._stage is self._trace.batching_stage:
            cursor = cursor.through(self._trace.sized)
        needs_samples = not self._stage.parents or Behaviour.REMEMBERS in self._stage.traits
        samples = (cursor.sample() for _ in count()) if needs_samples else repeat(None)
        return cursor.through(lambda items: self._watch(items, samples))

    def view(self, run: Run) -> View:
        view: View = self._timed(self._stage.open_view, replace(run, watcher=self._input_reader))
        gather, gathered = view.shortcuts.gather, view.shortcuts.gathered

        def take(positions: Positions) -> Iterator[Any]:
            return self._watch(self._timed(view.take, positions), self._samples(view, positions))

        def watched(shortcut: Any) -> Any:
            def batches(*arguments: Any) -> Iterator[Any]:
                return self._reported(self._timed(shortcut, *arguments), self._tracer.passed_on)

            return shortcut and batches

        if self._makes_samples:
            shortcuts = Shortcuts(gather and self._checked(gather, view, run))
            return view.yielding(take, shortcuts=shortcuts)
        inner = view.shortcuts.inner and (view, self._watch)
        if Behaviour.REMEMBERS in self._stage.traits:  # a cache's tracer needs the positions
            inner = None
        shortcuts = Shortcuts(watched(gather), watched(gathered), view.shortcuts.ahead, inner)
        return view.yielding(take, shortcuts=shortcuts)

    def _samples(self, view: View, positions: Positions) -> Iterable[Any]:
        """The (sample, lap) at each position for a source, a cache or `expand`, and else None.

        This also records which parts of a source the positions lie in.
        """
        if Behaviour.REMEMBERS in self._stage.traits or expands_by_count(self._stage):
            return map(tuple, view.identify(positions).tolist())
        if not self._makes_samples:
            return repeat(None)
        parts = None if self._stage.parents else view.arrangement.parts
        if parts is not None and SourceTrait.FORWARD_ONLY not in self._stage.traits:
            touched = segment_of(edges_of(parts), positions).tolist()
            self._trace.parts.update((self._number, part) for part in touched)
        return zip(positions.tolist(), repeat(0))

    def _checked(self, gather: Gather, view: View, run: Run) -> Gather:
        """Wrap a source's `gather`. A batch that differs from its rows gets no origins."""
        rows_of = self._stage.open_view(replace(run, watcher=None)).take

        def checked(positions: Positions, sizes: list[int]) -> Iterator[Any]:
            batches, rows = self._timed(gather, positions, sizes), rows_of(positions)
            samples, lengths = iter(self._samples(view, positions)), iter(sizes)

            def origins(batch: Any) -> Origins:
                members = list(islice(rows, next(lengths, 0)))
                row_origins = [self._source_origin(row, next(samples)[0]) for row in members]
                if label := self._trace.label:
                    row_origins = [
                        origin._replace(label=label(row))
                        for origin, row in zip(row_origins, members, strict=True)
                    ]
                if self._stage.traits & {SourceTrait.HOLDS_ARROW, Behaviour.OVERLAPS}:
                    return row_origins if digest(list(batch.rows())) == digest(members) else []
                matches = members and digest(batch) == digest(collate_rows(members))
                return row_origins if matches else []

            return self._reported(batches, origins)

        return checked

    def _watch(self, items: Iterator[Any], samples: Iterable[Any] | None = None) -> Iterator[Any]:
        """Pass the stage's items on, and report the origins of each."""
        remaining_samples: Iterator[Hashable] = iter(samples or repeat(None))

        def origins(item: Any) -> Origins:
            sample: Any = next(remaining_samples)
            if self._input_reader.chosen:
                return self._tracer.joined(self._input_reader.chosen)
            if expands_by_count(self._stage):  # It takes its input anew for each output.
                made = self._tracer.gave(item)
                made = [origin._replace(identity=(*origin.identity, sample)) for origin in made]
                return self._labelled(item, made)
            if not self._makes_samples:
                return self._labelled(item, self._tracer.gave(item, sample))
            return self._labelled(item, [self._source_origin(item, sample[0])])

        return self._reported(items, origins)

    def _reported(self, items: Iterator[Any], origins: Callable[[Any], Origins]) -> Iterator[Any]:
        """Yield `items`, timing each, and tell the reader of each item and its `origins(item)`."""
        while (item := self._timed(next, items, _END)) is not _END:
            start = perf_counter()
            self._reader.take(item, origins(item) if self._trace.follows_samples else [])
            # This keeps the audit's own time out of the time of the reading stage.
            self._trace.attributed.seconds += perf_counter() - start
            yield item

    def _labelled(self, item: Any, origins: Origins) -> Origins:
        if self._label is None:
            return origins
        return [origin._replace(label=self._label(item)) for origin in origins]

    def _source_origin(self, item: Any, position: int) -> Origin:
        """The origin of an item that this source has just given. It also counts the read."""
        if SourceTrait.FORWARD_ONLY not in self._stage.upstream:
            self._trace.read[self._number] += 1
        # A stream's order may differ between consumers, so only its content says what an item is.
        key = digest(item) if SourceTrait.STREAM in self._stage.traits else position
        return Origin((self._number, key), (self._number, position))

    def _timed(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Call `work`, and add its time to this stage's, less the time spent in other stages."""
        attributed = self._trace.attributed
        start, before = perf_counter(), attributed.seconds
        result = work(*arguments)
        seconds = perf_counter() - start - (attributed.seconds - before)
        self._trace.seconds[self._trace.name_of(self._stage)] += seconds
        attributed.seconds += seconds
        return result
