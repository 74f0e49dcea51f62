"""The random-access side of a counted stage.

A view is lazy, so the shuffle and the split above it act on positions, and only the samples
that a consumer delivers are read and transformed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes.order.keys import Positions, span
from shardpipes.order.lanes import Lanes
from shardpipes.order.routing import groups
from shardpipes.order.steps import Steps
from shardpipes.stages.cursor import Cursor, Sample, Transform, tally
from shardpipes.stages.run import Run

# One row of (sample, lap) for each position.
Samples: TypeAlias = NDArray[np.uint64]
LaneCount: TypeAlias = int | Literal["per consumer"]
Take: TypeAlias = Callable[[Positions], Iterator[Any]]

# Positions per NumPy call: enough to hide the call's cost.
REQUEST_SIZE = 8192
DEFAULT_BLOCK_SIZE = 1 << 18
# Announcing a sample costs memory too.
MOST_LOOKAHEAD = 1 << 22


def by_position(positions: Positions) -> Samples:
    return np.stack((positions, np.zeros_like(positions)), axis=1).astype(np.uint64)


@dataclass(frozen=True)
class View:
    """A counted stage's output for one pass."""

    length: int
    # Announces a request and returns its items. Reading waits for the first `next`.
    take: Take
    identify: Callable[[Positions], Samples] = by_position
    # As `take`, but cut into the given sizes and collated without making rows.
    gather: Callable[[Positions, list[int]], Iterator[Any]] | None = None
    # As `take`, for a view of batches that were gathered.
    collated: Take | None = None
    # The sizes of the parts, while positions still run through them in order.
    parts: Positions | None = None
    # The file of each part, where files have several. A shuffle keeps a file's parts together.
    files: Positions | None = None
    # Set while positions run lane after lane, and wait to be interleaved by `dealt`.
    lanes: LaneCount | None = None
    # For sources that only read forward: how many samples to announce before they are needed.
    lookahead: int = 0
    # In samples: the most to put in one request, the default block, and the size of one item.
    request_size: int = REQUEST_SIZE
    block_size: int = DEFAULT_BLOCK_SIZE
    grain: int = 1
    # Equal for two views whose positions were permuted alike.
    ordering: tuple[Any, ...] = ()
    # The view and transform behind `transformed`, so that one transform can span all requests.
    inner: "tuple[View, Transform] | None" = None

    def yielding(self, take: Take, **changes: Any) -> "View":
        """This view with other items, and so without its shortcuts."""
        cleared: dict[str, Any] = {"gather": None, "collated": None, "inner": None}
        return replace(self, take=take, **(cleared | changes))

    def transformed(self, transform: Transform) -> "View":
        """Apply a transform that yields one item for each, in order."""
        return self.yielding(lambda at: transform(self.take(at)), inner=(self, transform))

    def reindexed(self, source: Callable[[Positions], Positions], **changes: Any) -> "View":
        """Let position p hold what `source(p)` held."""
        gather = self.gather
        moved = {
            "identify": lambda at: self.identify(source(at)),
            "gather": gather and (lambda at, sizes: gather(source(at), sizes)),
            "parts": None,
        }
        return self.yielding(lambda at: self.take(source(at)), **(moved | changes))

    def files_of_parts(self) -> tuple[Positions, Positions]:
        """The size and the file of each part. Without parts, the whole view is one."""
        if self.parts is None:
            return np.array([self.length]), span(0, 1)
        return self.parts, span(0, self.parts.size) if self.files is None else self.files

    def dealt(self, run: Run) -> "View":
        """Interleave the lanes, so that a consumer's positions lie in few parts."""
        if self.lanes is None:
            return self
        lanes = lanes_for(self.lanes, run)
        if lanes.count == 1:
            return replace(self, lanes=None)
        cuts = lanes.cuts(self.length)

        def source(positions: Positions) -> Positions:
            lane, offset = lanes.locate(positions)
            return cuts[lane] + offset

        lanes_each = -(-lanes.count // run.consumers)
        return self.reindexed(source, lanes=None, lookahead=self.lookahead * lanes_each)

    def read(self, requests: Iterable[Positions]) -> Iterator[Any]:
        if self.inner is not None:
            view, transform = self.inner
            return transform(view.read(requests))
        return chain.from_iterable(self._announced(requests))

    def _announced(self, requests: Iterable[Positions]) -> Iterator[Iterator[Any]]:
        waiting: deque[Iterator[Any]] = deque()
        depth = -(-self.lookahead // (self.items_per_request * self.grain))
        for request in requests:
            waiting.append(self.take(request))
            if len(waiting) > depth:
                yield waiting.popleft()
        while waiting:
            yield waiting.popleft()

    @property
    def items_per_request(self) -> int:
        return max(self.request_size // self.grain, 1)


def routed(views: Callable[[int], View], which: Positions, inner: Positions) -> Iterator[Any]:
    """Item `inner[i]` of view `which[i]`, for each i, with one request to each view."""
    inputs = {one: views(one).take(inner[places]) for one, places in groups(which)}
    return map(next, map(inputs.__getitem__, which.tolist()))


def lanes_for(lanes: LaneCount, run: Run) -> Lanes:
    return run.lanes if lanes == "per consumer" else Lanes(lanes)


def source_lanes(run: Run, parts: int, *, sequential: bool) -> Literal["per consumer"] | None:
    """Whether an unshuffled source is split by part, rather than by sample."""
    by_part = run.by == "file" or (run.by == "auto" and (sequential or parts >= run.lanes.count))
    return "per consumer" if by_part else None


def read_share(view: View, run: Run, steps: Steps, done: int) -> Cursor:
    """A cursor over one consumer's items of `view`, of which the first `done` are skipped."""
    first, stride = run.consumer, run.consumers
    count = len(range(first, steps.batches, stride))
    size = view.items_per_request

    def request(start: int) -> Positions:
        turns = span(start, min(start + size, count)) * stride + first + steps.start
        return turns % view.length if steps.remainder == "pad" else turns

    items = view.read(map(request, range(done, count, size)))
    taken: Callable[[], int] = lambda: done  # noqa: E731
    if run.tracked or run.identified:
        items, taken = tally(items, done)
    identities = lru_cache(1)(lambda start: view.identify(request(start)).tolist())

    def sample() -> Sample:
        last = taken() - 1
        source, lap = identities(last - last % size)[last % size]
        return source, lap

    return Cursor(items, taken, sample)
