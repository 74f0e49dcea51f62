"""The iterator side of a stage that is not counted."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, islice, repeat
from operator import length_hint
from sys import maxsize
from typing import Any, TypeAlias

# Plain JSON with named fields, which holds places and never items. None is the start of the pass.
State: TypeAlias = Any
# A sample's identity, the same in every epoch and on every layout, and the lap that it is on.
Sample: TypeAlias = tuple[int, int]
# Asked of an input that has given nothing, as when a stage after a join flushes at the end.
NO_SAMPLE: Sample = (0, 0)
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


def unpack(state: State, **at_start: Any) -> list[Any]:
    """The named fields of a state. Format 1 held them as a list, so their order is fixed."""
    if state is None:
        return list(at_start.values())
    return state if isinstance(state, list) else [state[name] for name in at_start]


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
