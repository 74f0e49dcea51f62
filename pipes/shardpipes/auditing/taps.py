"""Following samples through a planned pipe.

A tap after every stage notes which source samples each item stands for. It goes by the objects
that really pass, not by what the stages believe, so it can catch a stage that is wrong.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple

import cloudpickle
import torch

from shardpipes.order.keys import Positions
from shardpipes.order.routing import edges_of, piece_of
from shardpipes.sources.files import FileSource
from shardpipes.sources.formats.base import Chunk
from shardpipes.sources.records import RecordFiles
from shardpipes.stages.base import Effect, Source, Stage
from shardpipes.stages.cursor import Cursor, State
from shardpipes.stages.keyed import Cache
from shardpipes.stages.run import Run
from shardpipes.stages.threads import Prefetch
from shardpipes.stages.view import View

_END = object()


class Origin(NamedTuple):
    identity: tuple[Any, ...]
    position: tuple[int, int]  # the source's number, and the place in it
    label: Any = None


@dataclass
class Trace:
    """What one consumer did in one pass."""

    steps: list[list[Origin]] = field(default_factory=list)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    read: Counter[int] = field(default_factory=Counter)
    parts: set[tuple[int, int]] = field(default_factory=set)
    timed: float = 0.0


class _Waiting:
    """The inputs of a stage that no output has accounted for yet, oldest first."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, list[Origin]]] = {}
        self._by_object: defaultdict[int, list[int]] = defaultdict(list)
        self._tickets = count()

    def add(self, item: Any, origins: list[Origin]) -> None:
        self._entries[ticket := next(self._tickets)] = (item, origins)
        self._by_object[id(item)].append(ticket)

    def holds(self, item: Any) -> bool:
        return id(item) in self._by_object

    def take(self, item: Any) -> list[Origin]:
        return self._remove(self._by_object[id(item)][-1])

    def take_oldest(self) -> list[Origin]:
        return self._remove(next(iter(self._entries)))

    def take_all(self) -> list[list[Origin]]:
        return [self._remove(ticket) for ticket in list(self._entries)]

    def _remove(self, ticket: int) -> list[Origin]:
        item, origins = self._entries.pop(ticket)
        self._by_object[id(item)].remove(ticket)
        if not self._by_object[id(item)]:
            del self._by_object[id(item)]
        return origins


@dataclass(eq=False)
class _Meter:
    """The mutable side of a tap."""

    trace: Trace
    stage: Stage
    number: int
    report: Callable[[Any, list[Origin]], None]
    label: Callable[[Any], Any] | None = None
    waiting: _Waiting = field(default_factory=_Waiting)
    last: tuple[Any, list[Origin]] = (_END, [])
    repeats: int = 0

    def timed(self, work: Callable[..., Any], *arguments: Any) -> Any:
        start, inner = perf_counter(), self.trace.timed
        result = work(*arguments)
        own = perf_counter() - start - (self.trace.timed - inner)
        self.trace.seconds[f"{self.number}. {self.stage.name}"] += own
        self.trace.timed += own
        return result

    def watch(self, items: Iterator[Any], places: Iterable[int] | None = None) -> Iterator[Any]:
        place = None if places is None else iter(places)
        while (item := self.timed(next, items, _END)) is not _END:
            start = perf_counter()
            origins = self._traced(item) if place is None else [self._born(item, next(place))]
            if self.label is not None:
                origins = [origin._replace(label=self.label(item)) for origin in origins]
            self.report(item, origins)
            self.trace.timed += perf_counter() - start  # the tap's own time is no stage's
            yield item

    def _born(self, item: Any, place: int) -> Origin:
        assert isinstance(self.stage, Source)
        if not self.stage.sequential:
            self.trace.read[self.number] += 1
        # A stream's order may differ between consumers, so only its content says what an item is.
        by_place = self.stage.counted or self.stage.reads_files
        return Origin((self.number, place if by_place else _digest(item)), (self.number, place))

    def _traced(self, item: Any) -> list[Origin]:
        effect, waiting = self.stage.effect, self.waiting
        if effect is Effect.ONE_TO_ONE:
            return waiting.take_oldest()
        if effect is Effect.EXPAND and self.stage.name not in ("map_batches", "webdataset"):
            return self._expanded()
        if effect not in (Effect.PACK, Effect.GROUP) and waiting.holds(item):
            self.last = (item, origins := waiting.take(item))
            if effect is Effect.FILTER:
                waiting.take_all()
            return origins
        if (
            effect is not Effect.PACK
            and isinstance(item, list)
            and item
            and all(map(waiting.holds, item))
        ):
            return [
                origin
                for member in item
                if waiting.holds(member)
                for origin in waiting.take(member)
            ]
        if item is self.last[0]:
            return self.last[1]  # the same object again: a repeat
        return [origin for origins in waiting.take_all() for origin in origins]

    def _expanded(self) -> list[Origin]:
        """A sample's n-th output is a sample of its own; a batch's is its n-th member."""
        if inputs := self.waiting.take_all():
            self.last, self.repeats = (_END, inputs[-1]), 0
        self.repeats += 1
        origins = self.last[1]
        if self.stage.name == "unbatch" or any(
            one.effect is Effect.GROUP for one in self.stage.walk()
        ):
            return origins[self.repeats - 1 : self.repeats]
        return [one._replace(identity=(*one.identity, self.repeats)) for one in origins]


@dataclass(frozen=True, eq=False)
class _Tap(Stage):
    meter: _Meter

    name = "tap"

    @property
    def keeps_count(self) -> bool:
        return True

    def view(self, run: Run) -> View:
        view, meter = self.meter.timed(self.parent.view, run), self.meter
        touched: set[int] = set()

        def take(positions: Positions) -> Iterator[Any]:
            items = meter.timed(view.take, positions)
            if self.parent.parents:
                return meter.watch(items)
            if view.parts is not None:
                new = set(piece_of(edges_of(view.parts), positions).tolist()) - touched
                touched.update(new)
                meter.trace.parts.update((meter.number, part) for part in new)
                if view.lookahead and not isinstance(self.parent, FileSource):
                    meter.trace.read[meter.number] += int(view.parts[list(new)].sum())
            return meter.watch(items, positions.tolist())

        result: View = view.yielding(take)
        return result

    def open(self, run: Run, state: State) -> Cursor:
        cursor: Cursor = self.meter.timed(self.parent.open, run, state)
        places = None if self.parent.parents else (cursor.sample()[0] for _ in count())
        return cursor.through(lambda items: self.meter.watch(items, places))


@dataclass(frozen=True, eq=False)
class _WatchedFiles(RecordFiles):
    note: Callable[[int, int], None] = lambda file, records: None

    def scan(self, index: int, offset: int = 0) -> Iterator[Chunk]:
        for chunk in super().scan(index, offset):
            self.note(index, chunk.starts.size)
            yield chunk


def tapped(root: Stage, trace: Trace, label: Callable[[Any], Any] | None) -> Stage:
    """The planned graph with its taps. Labels are taken from the items before they are grouped."""
    numbers = count(1)

    def tap(stage: Stage, report: Callable[[Any, list[Origin]], None], labelled: bool) -> Stage:
        # These two would hide or reorder the reads, and change no item.
        if isinstance(stage, Prefetch | Cache):
            return tap(stage.parent, report, labelled)
        grouped = any(one.effect in (Effect.GROUP, Effect.PACK) for one in stage.walk())
        meter = _Meter(trace, stage, 0, report, label if labelled and not grouped else None)
        parents = [tap(one, meter.waiting.add, labelled and grouped) for one in stage.parents]
        meter.number = next(numbers)
        return _Tap((stage.on(*parents) if parents else _watched(stage, meter),), meter)

    return tap(root, lambda item, origins: trace.steps.append(origins), True)


def _watched(source: Stage, meter: _Meter) -> Stage:
    if not (isinstance(source, FileSource) and source.sequential):
        return source

    def note(file: int, records: int) -> None:
        meter.trace.parts.add((meter.number, file))
        meter.trace.read[meter.number] += records

    data = source.data
    return replace(
        source, data=_WatchedFiles(data.files, data.format, data.store, data.skips, note)
    )


def _digest(item: Any) -> bytes:
    return blake2b(_plain(item), digest_size=12).digest()


def _plain(item: Any) -> bytes:
    if isinstance(item, torch.Tensor):
        return item.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(item, dict):
        item = list(item.items())
    if isinstance(item, list | tuple):
        return b"".join(map(_digest, item))
    data: bytes = cloudpickle.dumps(item)
    return data
