"""Finding out which sample of its source an iterator has reached, for errors and warnings.

No stage passes this along, which would cost time for each item. Instead a source leaves a marker
among the objects that its iterator refers to, and `last_read` looks for it when it is asked.
"""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice
from operator import length_hint
from types import CellType, GeneratorType
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor
from shardpipes.core.view import View
from shardpipes.order.keys import Positions

_MOST_OBJECTS = 2000
_MOST_MEMBERS = 64  # of one list or tuple
_LIST_ITERATOR: type = type(iter([]))


@dataclass(frozen=True)
class Place:
    """The marker of an uncounted source, which one of its generators must hold in a variable."""

    describe: Callable[[], str | None]  # It names the last sample, or gives None before the first.


@dataclass(frozen=True)
class _Request:
    """The marker of a view. It heads a list that has an entry for each sample of one request."""

    # For an entry's index: the sample's place, or the iterator that the sample came from.
    describe: Callable[[int], str | Iterator[Any]]


def marked(values: list[Any], describe: Callable[[int], str | Iterator[Any]]) -> Iterator[Any]:
    """Return `iter(values)`, such that `last_read` gives `describe` of the last value's index.

    It changes the list, as a copy would cost time for each value.
    """
    values.insert(0, _Request(describe))
    next(iterator := iter(values))
    return iterator


def in_files(view: View, describe: Callable[[int, int], str]) -> View:
    """Return a source's view with markers. `describe` gets a part, and a position in that part."""

    def place(positions: Positions, index: int) -> str:
        return describe(*part_of(view, positions[index]))

    def take(positions: Positions) -> Iterator[Any]:
        ticks = marked([True] * positions.size, partial(place, positions))
        return compress(view.take(positions), ticks)

    return replace(view, take=take)


def part_of(view: View, position: int) -> tuple[int, int]:
    """Return the part of a source's view that `position` lies in, and the position in that part."""
    sizes, _ = view.files_of_parts()
    part = int(np.searchsorted(ends := np.cumsum(sizes), position, "right"))
    return part, int(position - ends[part] + sizes[part])


def last_read(roots: Iterable[Any]) -> list[str]:
    """Name the sample that was read last from each source that the iterators in `roots` read."""
    waiting, seen, places = deque(roots), dict[int, Any](), list[str | None]()
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(value := waiting.popleft()) in seen:
            continue
        cls = type(value)
        if cls is Place:
            places.append(value.describe())
        elif cls is _LIST_ITERATOR:
            values = value.__reduce__()[1][0]
            taken = len(values) - 1 - length_hint(value)
            if taken > 0 and type(values[0]) is _Request:
                place = values[0].describe(taken - 1)
                (places if isinstance(place, str) else waiting).append(place)  # type: ignore[arg-type]
        elif cls in (list, tuple):
            waiting += filter(_leads_on, islice(value, _MOST_MEMBERS))
        elif cls is Cursor:
            waiting.append(value.items)
        elif cls is CellType or _leads_on(value):
            waiting += gc.get_referents(value)
            if cls is GeneratorType and (frame := value.gi_frame):
                waiting += frame.f_locals.values()
        else:
            continue
        seen[id(value)] = value
    return list(dict.fromkeys(filter(None, places)))


def _leads_on(value: Any) -> bool:
    return type(value) is Cursor or hasattr(type(value), "__next__")
