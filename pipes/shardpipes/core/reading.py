"""Reading one consumer's share of a view, which turns it into a cursor."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Sample, discard, tally
from shardpipes.core.draws import Draws
from shardpipes.core.reopening import Reopening
from shardpipes.core.run import Run
from shardpipes.core.view import View
from shardpipes.order.keys import Positions, span
from shardpipes.order.steps import Steps

# The limit on `Pacing.lookahead`. A request takes memory even before its samples are read.
MOST_LOOKAHEAD = 1 << 22
# Opening a source that can seek costs about as much as reading this many of its items.
_ITEMS_PER_OPENING = 64


@dataclass(frozen=True)
class Revisit:
    """A state for opening a counted stage, which gives some of its first `done` items again.

    They are requested together with the rest, so a source that reads in bulk reads no block twice.
    """

    again: Positions  # their numbers, in ascending order
    done: int

    def numbers(self, counts: Any) -> Any:
        """Return the items' true numbers, given counts that reach `done` when `again` ends."""
        earlier = self.again.take(counts - self.done + self.again.size, mode="clip")
        return np.where(counts < self.done, earlier, counts)

    def after(self, count: int) -> int:
        """Return the ordinary state that such a count stands for."""
        return count if count > self.done else int(self.numbers(count - 1)) + 1


def read_share(view: View, run: Run, steps: Steps, state: int | Revisit) -> Cursor:
    """Return a cursor over one consumer's items of `view`, from `state` on.

    The consumers take the positions in turn. The cursor's state is the number of items taken.
    """
    first, stride = run.consumer.number, run.consumer.count
    count = len(range(first, steps.batches, stride))
    size = _items_per_request(view)
    done = state.done - state.again.size if isinstance(state, Revisit) else state
    numbers = state.numbers if isinstance(state, Revisit) else lambda counts: counts

    def request(start: int) -> Positions:
        wanted: Positions = numbers(span(start, min(start + size, count)))
        turns = wanted * stride + first + steps.start
        return turns % view.length if steps.pads else turns

    items = _read(view, map(request, range(done, count, size)))
    if view.origin and (draws := Draws.of(*view.origin)):
        # A resume numbers the batches from `run.start`, so an item is keyed by its samples' place.
        def place(number: int) -> int:
            return run.start + (int(numbers(done + number)) * stride + first) * run.lanes.batch

        samples_each = view.arrangement.samples_per_item
        items = draws.each_output(items, lambda number: draws.seeded(place(number)), samples_each)
    taken: Callable[[], int] = lambda: done  # noqa: E731
    if run.needs.states or run.needs.samples:
        items, taken = tally(items, done)
    identities = lru_cache(1)(lambda start: view.identify(request(start)))

    def sample() -> Sample:
        if (last := taken() - 1) < 0:
            return NO_SAMPLE
        source, lap = identities(last - last % size)[last % size].tolist()
        return source, lap

    if isinstance(state, Revisit):
        return Cursor(items, lambda: state.after(taken()), sample)
    return Cursor(items, taken, sample)


def movable(cursor: Cursor, view: View, reopening: Reopening, *, in_bulk: bool) -> Cursor:
    """Give a result of `read_share` a `moved`, which reads on as far as that beats a new cursor."""
    reach = _ITEMS_PER_OPENING
    if in_bulk:
        parts = view.arrangement.parts
        samples = max(view.pacing.lookahead, view.pacing.request_size)
        largest = 0 if parts is None else int(parts.max(initial=0))
        reach = max(samples // view.arrangement.samples_per_item, largest)

    def moved(state: int | Revisit | None) -> Cursor | None:
        if isinstance(state, Revisit):
            return None
        if (ahead := (state or 0) - cursor.state()) < 0:
            reopening.restarts += 1
        if not 0 <= ahead <= reach:
            return None
        discard(cursor.items, ahead)
        return cursor

    return replace(cursor, moved=moved)


def _items_per_request(view: View) -> int:
    return max(view.pacing.request_size // view.arrangement.samples_per_item, 1)


def _read(view: View, requests: Iterable[Positions]) -> Iterator[Any]:
    """Return the items of all requests. A transform is applied once, across all of them."""
    if view.shortcuts.inner is not None:
        inner, transform = view.shortcuts.inner
        return transform(_read(inner, requests))
    return chain.from_iterable(_requested_ahead(view, requests))


def _requested_ahead(view: View, requests: Iterable[Positions]) -> Iterator[Iterator[Any]]:
    """Yield each request's items, having already made the requests within the view's lookahead."""
    waiting: deque[Iterator[Any]] = deque()
    per_request = _items_per_request(view) * view.arrangement.samples_per_item
    depth = -(-view.pacing.lookahead // per_request)
    for request in requests:
        waiting.append(view.take(request))
        if len(waiting) > depth:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()
