"""Picks the next input of a named mix that is uncounted.

Each input has a virtual time, which each of its items advances by the item's size divided by the
input's weight. Each item is due at some point of its stretch of time, and the item that is due
first comes next, so no input is ahead or behind by more than about one item. An input's times
depend on no other input, so inputs can be added and removed on a resume.

Saved states and released orders depend on this algorithm, so it must not change.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Sample, State
from shardpipes.core.mix_totals import Account, Laps, Phases
from shardpipes.errors import DataError
from shardpipes.order.keys import derive

_UNREAD, _END = object(), object()
_GOLDEN = (math.sqrt(5) - 1) / 2
_DUE = attrgetter("due")
_MOST_EMPTY_IN_A_ROW = 100_000


@dataclass(eq=False)
class MixInput:
    """One input of a running mix: its cursor, its totals, and its next item."""

    name: str
    fields: dict[str, Any]  # its part of the mix's state; always replaced, never mutated
    open: Callable[[State], Cursor]
    on_end: Callable[[], None]  # raises if the input must not end
    size_of: Callable[[Any], float] | None
    laps: Laps  # tells which lap the input's cycle is on
    key: int  # seeds the offsets of the items' times
    saves_states: bool
    endless: bool
    # Whether each item is due at a random point, up to half an item outside its stretch. A shard
    # after the mix keeps every n-th item, and in a regular pattern all could be from one input.
    at_random: bool

    point: float = 0.5  # with `size=`, the fraction of each item's stretch at which it is due
    cursor: Cursor | None = None
    item: Any = _UNREAD  # the next item, once `peek` has read it
    size: float = 0  # the size of that item
    due: float = 0  # the virtual time at which that item comes
    empty_in_a_row: int = 0  # consecutive items of size 0

    @staticmethod
    def at_start(items: int, size: float, laps: int) -> dict[str, Any]:
        """The `fields` of an input that starts from its beginning, with these totals so far."""
        counts = {"items": items, "size": size, "laps": laps}
        return {"input": None, "weight": 0, "time": 0, **counts}

    def set_weight(self, weight: float, now: float) -> None:
        """Change the weight. The amount by which the input is ahead or behind carries over."""
        if weight != (before := self.fields["weight"]):
            time = now + (self.fields["time"] - now) * before / weight if weight else now
            self.fields = self.fields | {"weight": weight, "time": time}

    def peek(self) -> None:
        """Read the next item unless it has been read, and compute when it is due."""
        fields = self.fields
        if self.item is _UNREAD:
            self.cursor = self.cursor or self.open(fields["input"])
            self.item = next(self.cursor.items, _END)
            self.size = 0 if self.item is _END else self.size_of(self.item) if self.size_of else 1
            self.empty_in_a_row = 0 if self.size else self.empty_in_a_row + 1
            if self.endless and self.empty_in_a_row > _MOST_EMPTY_IN_A_ROW:
                raise DataError(
                    f"the mix's input {self.name!r} gave {_MOST_EMPTY_IN_A_ROW:,} items in a row "
                    "with a size of 0, so it would never reach its weight"
                )
        if self.at_random:
            fraction = derive(self.key, fields["items"]) / 2**63 - 0.5
        elif self.size_of:
            fraction = self.point
        else:  # All items have size 1, so a quasi-random point keeps the pattern from repeating.
            fraction = (self.key / 2**64 + fields["items"] * _GOLDEN) % 1
        self.due = fields["time"] + fraction * self.size / (fields["weight"] or math.inf)

    def take(self) -> Any:
        """Return the item that `peek` read, and advance the input's state past it."""
        assert self.cursor is not None
        fields, item, self.item = self.fields, self.item, _UNREAD
        self.fields = fields | {
            "input": self.cursor.state() if self.saves_states else None,
            "time": fields["time"] + self.size / (fields["weight"] or math.inf),
            "items": fields["items"] + 1,
            "size": fields["size"] + self.size,
            "laps": self.laps.read(),
        }
        return item


class Scheduler:
    """Interleaves the inputs of one consumer's mix, always taking the item that is due first.

    `changes` describes the mix as it was before each resume with `allow_changes=True`. A later
    stage that buffers items needs it to read the same items again.
    """

    def __init__(
        self,
        inputs: list[MixInput],
        phases: Phases,
        lane: int,
        consumers: int,
        changes: list[dict[str, Any]],
        state: State,
    ) -> None:
        self._inputs, self._phases, self._consumers = inputs, phases, consumers
        self._lane, self._changes, fields = lane, changes, state or {}
        self._items_given: int = fields.get("given", 0)
        self._size_given: float = fields.get("total", 0)
        self._now: float = fields.get("now", 0)
        self._last: MixInput | None = None
        self._ended = False

    def state(self) -> State:
        sources = {source.name: source.fields for source in self._inputs}
        return {
            "sources": sources,
            "given": self._items_given,
            "total": self._size_given,
            "now": self._now,
        }

    def account(self) -> Account:
        """The current totals, for each input and for the whole mix."""
        return {
            "sources": {
                source.name: [source.fields[name] for name in ("items", "size", "laps")]
                for source in self._inputs
            },
            "given": self._items_given,
            "total": self._size_given,
            "last": self._last and self._last.name,
            "ended": self._ended,
        }

    def sample(self) -> Sample:
        if self._last is None or self._last.cursor is None:
            return NO_SAMPLE
        source, lap = self._last.cursor.sample()
        return derive(self._last.name, source), lap

    def items(self, *, until_first: bool) -> Iterator[Any]:
        """Yield the mix's items: first any that predate a change, then by the current weights."""
        for change in self._changes:
            if self._items_given < change["given"]:
                # An input may since have been added under the name of one that was removed.
                kept = [
                    source
                    for source in self._inputs
                    if source.name not in change.get("removed", ())
                ]
                if "weights" in change:
                    yield from self._by_weight(
                        kept, change["weights"], change["given"], until_first
                    )
                else:
                    yield from self._replay_to_counts(kept, change["sources"], change["last"])
                self._items_given, self._size_given = change["given"], change["total"]
        yield from self._by_weight(self._inputs, self._phases, math.inf, until_first)
        self._ended = True

    def _by_weight(
        self, inputs: list[MixInput], phases: Phases, max_items: float, until_first: bool
    ) -> Iterator[Any]:
        """Yield items by the weights of `phases`, until the mix has given `max_items` in all."""
        ends = [*(start / self._consumers for start, _ in phases[1:]), math.inf]
        for (_, weights), end in zip(phases, ends, strict=True):
            if self._size_given >= end:
                continue
            weight_sum = math.fsum(weights.values())
            for source in inputs:
                source.set_weight(weights.get(source.name, 0) / weight_sum, self._now)
            active = [source for source in inputs if source.fields["weight"]]
            points = _points(weights, self._lane)
            for source in active:
                source.point = points[source.name]
                source.peek()
            while active and self._size_given < end:
                if (source := min(active, key=_DUE)).item is _END:
                    source.on_end()
                    if until_first:
                        return
                    active.remove(source)
                    continue
                yield self._take(source)
                if self._items_given >= max_items:
                    return
                source.peek()
            if end < math.inf:
                self._size_given = max(self._size_given, end)

    def _replay_to_counts(
        self, inputs: list[MixInput], counts: dict[str, list[Any]], last: str | None
    ) -> Iterator[Any]:
        """Yield items until each input has given its number in `counts`.

        This replays the items from before an input was removed, without that input's. The stage
        that reads them discards all but the last, so only the input named `last` must come in
        order.
        """
        for source in sorted(inputs, key=lambda source: source.name == last):
            while source.fields["items"] < counts.get(source.name, [0])[0]:
                source.peek()
                yield self._take(source)

    def _take(self, source: MixInput) -> Any:
        self._now, self._last = max(self._now, source.due), source
        self._items_given += 1
        self._size_given += source.size
        return source.take()


def _points(weights: dict[str, float], lane: int) -> dict[str, float]:
    """Return each input's `point` in a lane. Lane 0 uses the middle of every item.

    With equal points, lanes whose items have one size would all take the same input in each step.
    So the points advance from lane to lane by multiples of the golden ratio, which spreads them
    evenly over any range of lanes. The heaviest input's point moves against those of the others, so
    that it is late where they are early.
    """
    heaviest_first = sorted(filter(weights.get, weights), key=lambda name: (-weights[name], name))
    if len(heaviest_first) == 1:  # Its point would carry over, and cancel that of the next phase.
        lane = 0
    return {
        name: (0.5 + lane * (place or -1) * _GOLDEN) % 1
        for place, name in enumerate(heaviest_first)
    }
