"""Which input of an uncounted mix with names is next. States and orders go by this.

Each input lays its items end to end on one clock, each as long as its size over the input's weight.
The item with the earliest middle is next, so no input is ahead or behind by more than about half
an item. An input's times depend on no other input, which lets inputs come and go on a resume.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Sample, State
from shardpipes.core.ledger import Account, Laps, Phases
from shardpipes.errors import DataError
from shardpipes.order.keys import derive

_NONE, _END = object(), object()
_GOLDEN = (math.sqrt(5) - 1) / 2
_DUE = attrgetter("due")
_MOST_EMPTY_IN_A_ROW = 100_000


@dataclass(eq=False)
class Input:
    name: str
    fields: dict[str, Any]  # its part of the state, which is replaced and never changed
    open: Callable[[State], Cursor]
    on_end: Callable[[], None]
    size_of: Callable[[Any], float] | None
    laps: Laps
    key: int
    tracked: bool
    endless: bool

    cursor: Cursor | None = None
    item: Any = _NONE  # its next one, once that has been looked at
    size: float = 0
    due: float = 0
    empty_in_a_row: int = 0

    @staticmethod
    def at_start(items: int, size: float, laps: int) -> dict[str, Any]:
        counts = {"items": items, "size": size, "laps": laps}
        return {"input": None, "weight": 0, "time": 0, **counts}

    def reweigh(self, weight: float, now: float) -> None:
        """What it is ahead or behind carries over."""
        if weight != (before := self.fields["weight"]):
            time = now + (self.fields["time"] - now) * before / weight if weight else now
            self.fields = self.fields | {"weight": weight, "time": time}

    def look(self) -> None:
        fields = self.fields
        if self.item is _NONE:
            self.cursor = self.cursor or self.open(fields["input"])
            self.item = next(self.cursor.items, _END)
            self.size = 0 if self.item is _END else self.size_of(self.item) if self.size_of else 1
            self.empty_in_a_row = 0 if self.size else self.empty_in_a_row + 1
            if self.endless and self.empty_in_a_row > _MOST_EMPTY_IN_A_ROW:
                raise DataError(
                    f"the mix's input {self.name!r} gave {_MOST_EMPTY_IN_A_ROW:,} items in a row "
                    "with a size of 0, so it would never reach its weight"
                )
        # Items of one size would come in a fixed pattern, and the same one in every lane.
        part = 0.5 if self.size_of else (self.key / 2**64 + fields["items"] * _GOLDEN) % 1
        self.due = fields["time"] + part * self.size / (fields["weight"] or math.inf)

    def take(self) -> Any:
        assert self.cursor is not None
        fields, item, self.item = self.fields, self.item, _NONE
        self.fields = fields | {
            "input": self.cursor.state() if self.tracked else None,
            "time": fields["time"] + self.size / (fields["weight"] or math.inf),
            "items": fields["items"] + 1,
            "size": fields["size"] + self.size,
            "laps": self.laps.read(),
        }
        return item


class Turns:
    def __init__(
        self,
        inputs: list[Input],
        phases: Phases,
        consumers: int,
        changes: list[dict[str, Any]],
        state: State,
    ) -> None:
        self._inputs, self._phases, self._consumers = inputs, phases, consumers
        self._changes, fields = changes, state or {}
        self._given: int = fields.get("given", 0)
        self._total: float = fields.get("total", 0)
        self._now: float = fields.get("now", 0)
        self._last: Input | None = None
        self._ended = False

    def state(self) -> State:
        sources = {one.name: one.fields for one in self._inputs}
        return {"sources": sources, "given": self._given, "total": self._total, "now": self._now}

    def account(self) -> Account:
        return {
            "sources": {
                one.name: [one.fields[name] for name in ("items", "size", "laps")]
                for one in self._inputs
            },
            "given": self._given,
            "total": self._total,
            "last": self._last and self._last.name,
            "ended": self._ended,
        }

    def sample(self) -> Sample:
        if self._last is None or self._last.cursor is None:
            return NO_SAMPLE
        source, lap = self._last.cursor.sample()
        return derive(self._last.name, source), lap

    def items(self, *, until_first: bool) -> Iterator[Any]:
        for change in self._changes:
            if self._given < change["given"]:
                # An input may since have been added under the name of one that was removed.
                kept = [one for one in self._inputs if one.name not in change.get("removed", ())]
                if "weights" in change:
                    yield from self._by_weight(
                        kept, change["weights"], change["given"], until_first
                    )
                else:
                    yield from self._up_to(kept, change["sources"], change["last"])
                self._given, self._total = change["given"], change["total"]
        yield from self._by_weight(self._inputs, self._phases, math.inf, until_first)
        self._ended = True

    def _by_weight(
        self, inputs: list[Input], phases: Phases, most: float, until_first: bool
    ) -> Iterator[Any]:
        ends = [*(start / self._consumers for start, _ in phases[1:]), math.inf]
        for (_, weights), end in zip(phases, ends, strict=True):
            if self._total >= end:
                continue
            whole = math.fsum(weights.values())
            for one in inputs:
                one.reweigh(weights.get(one.name, 0) / whole, self._now)
            active = [one for one in inputs if one.fields["weight"]]
            for one in active:
                one.look()
            while active and self._total < end:
                if (one := min(active, key=_DUE)).item is _END:
                    one.on_end()
                    if until_first:
                        return
                    active.remove(one)
                    continue
                yield self._take(one)
                if self._given >= most:
                    return
                one.look()
            if end < math.inf:
                self._total = max(self._total, end)

    def _up_to(
        self, inputs: list[Input], counts: dict[str, list[Any]], last: str | None
    ) -> Iterator[Any]:
        """The items that had been given, less a removed input's. All but the last were dropped."""
        for one in sorted(inputs, key=lambda one: one.name == last):
            while one.fields["items"] < counts.get(one.name, [0])[0]:
                one.look()
                yield self._take(one)

    def _take(self, one: Input) -> Any:
        self._now, self._last = max(self._now, one.due), one
        self._given += 1
        self._total += one.size
        return one.take()
