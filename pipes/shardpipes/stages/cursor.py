"""The iterator side of a stage that is not counted."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, islice, repeat
from operator import length_hint
from sys import maxsize
from typing import Any, TypeAlias

from shardpipes.order.keys import derive
from shardpipes.stages.run import Run

# Plain JSON that holds places, never items. None is the start of the pass.
State: TypeAlias = Any
# A sample's identity, the same in every epoch and on every layout, and the lap that it is on.
Sample: TypeAlias = tuple[int, int]
Transform: TypeAlias = Callable[[Iterator[Any]], Iterator[Any]]


@dataclass(frozen=True)
class Foreign:
    """A user's own state inside a `State`. It need not be JSON."""

    value: Any


@dataclass(frozen=True, slots=True)
class Cursor:
    """A running stage.

    `items` is the hot iterator. Between two items, `state()` gives what the stage needs to be
    reopened there, and `sample()` identifies the last item.
    """

    items: Iterator[Any]
    state: Callable[[], State]
    sample: Callable[[], Sample]

    def through(self, transform: Transform) -> "Cursor":
        """Add a transform that holds nothing back when it yields."""
        return Cursor(transform(self.items), self.state, self.sample)


def tally(items: Iterable[Any], start: int = 0) -> tuple[Iterator[Any], Callable[[], int]]:
    """`items`, and a function that says how many were taken, with no Python frame per item."""
    ticks = repeat(True, maxsize)
    return compress(items, ticks), lambda: start + maxsize - length_hint(ticks)


def discard(items: Iterator[Any], count: int | None) -> None:
    deque(islice(items, count), maxlen=0)


def chunks(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while chunk := list(islice(items, size)):
        yield chunk
        if len(chunk) < size:
            return


def holding(parent: Cursor, run: Run, transform: Transform) -> Cursor:
    """Add a transform that delays or reorders items; each keeps its identity.

    The result's `state` is still the parent's, so the caller replaces it.
    """
    if not run.identified:
        return parent.through(transform)
    last = (0, 0)

    def items() -> Iterator[Any]:
        nonlocal last
        for item, sample in transform((item, parent.sample()) for item in parent.items):
            last = sample
            yield item

    return Cursor(items(), parent.state, lambda: last)


class Replay:
    """Makes a transform resumable by running it again from its last mark.

    The transform calls `mark` whenever it holds no items. The state is the parent's state at
    the mark, what the transform carried there, and the number of outputs since.
    """

    def __init__(self, open_parent: Callable[[Run, State], Cursor], run: Run, state: State) -> None:
        saved: State = state or (None, None, 0)
        self._upstream, self.carry, self._skip = saved
        self.parent = open_parent(run, self._upstream)
        self._needed = run.tracked or run.identified
        self._tracked = run.tracked
        self._marked_at = 0
        self._made: Callable[[], int] = lambda: 0

    def mark(self, carry: State = None) -> None:
        self.carry = carry
        if self._needed:
            self._upstream = self.parent.state() if self._tracked else None
            self._marked_at = self._made()

    def chunks(self, items: Iterator[Any], size: int) -> Iterator[list[Any]]:
        """Lists of `size` items, marked apart. `carry` is the number of the current one."""
        self.carry = self.carry or 0
        for chunk in chunks(items, size):
            yield chunk
            self.mark(self.carry + 1)

    def cursor(self, items: Iterator[Any], sample: Callable[[], Sample] | None = None) -> Cursor:
        if self._needed:
            items, self._made = tally(items)
        discard(items, self._skip)
        return Cursor(items, self._state, sample or self._sample)

    def _state(self) -> State:
        return [self._upstream, self.carry, self._made() - self._marked_at]

    def _sample(self) -> Sample:
        source, lap = self.parent.sample()
        return derive(source, self._made() - self._marked_at), lap
