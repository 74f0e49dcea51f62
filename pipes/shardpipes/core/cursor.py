"""`Cursor`, the output of a stage that is not counted, and helpers for writing one."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, islice, repeat
from operator import length_hint
from sys import maxsize
from typing import Any, TypeAlias

# A cursor's position, as plain JSON with named fields. It never holds items: a stage that buffers
# items reads them again on a resume. None means the start of the pass.
State: TypeAlias = Any
# A sample's identity, which is the same in every epoch and on every layout, and its lap.
Sample: TypeAlias = tuple[int, int]
# What `Cursor.sample` returns before the first item. A stage that flushes at the end may ask an
# input of a join that has yielded nothing.
NO_SAMPLE: Sample = (0, 0)
Transform: TypeAlias = Callable[[Iterator[Any]], Iterator[Any]]


@dataclass(frozen=True)
class Foreign:
    """Wraps the state of a user's own object inside a `State`. The value need not be JSON."""

    value: Any


@dataclass(frozen=True, slots=True)
class Cursor:
    """A stage that is being read by one worker: an iterator, and its position.

    `state` and `sample` are called between two items. Both must describe the last item that `items`
    yielded, however far the stage has read ahead. A stage may skip the work for either one if
    `Run.needs` does not ask for it.
    """

    # The outputs. Later stages iterate this directly, so a cursor adds no cost per item.
    items: Iterator[Any]
    # Returns the state from which `Stage.open_cursor` continues with the next item. The result must
    # not change when more items are read.
    state: Callable[[], State]
    # Returns the identity of the last item, which `random_map`, `random_split` and the cache use.
    # Most stages pass on their parent's function.
    sample: Callable[[], Sample]
    # Optional, for `Reopening`. Given another state of the same stage, it returns a cursor there,
    # which replaces this one and any that it returned before. It returns None if it can't get there
    # faster than a new cursor.
    moved: "Callable[[State], Cursor | None] | None" = None

    def through(self, transform: Transform) -> "Cursor":
        """Return a cursor over the transformed items, with the same `state` and `sample`.

        Whenever `transform` yields, it must hold no input that it has yet to deliver.
        """
        return Cursor(transform(self.items), self.state, self.sample)


def unpack(state: State, **at_start: Any) -> list[Any]:
    """Return the fields of `state` that `at_start` names, or its values if `state` is None.

    Format 1 stored the fields as a list, so the order of the keywords must never change.
    """
    if state is None:
        return list(at_start.values())
    return state if isinstance(state, list) else [state[name] for name in at_start]


def tally(items: Iterable[Any], start: int = 0) -> tuple[Iterator[Any], Callable[[], int]]:
    """Return an iterator over `items`, and a function that gives `start` plus the number taken.

    The counting runs in C, with no Python frame per item.
    """
    ticks = repeat(True, maxsize)
    return compress(items, ticks), lambda: start + maxsize - length_hint(ticks)


def discard(items: Iterator[Any], count: int | None) -> None:
    """Consume `count` items, or all of them if it is None."""
    deque(islice(items, count), maxlen=0)


def chunks(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    """Yield lists of `size` items. The last may be shorter."""
    while chunk := list(islice(items, size)):
        yield chunk
        if len(chunk) < size:
            return
