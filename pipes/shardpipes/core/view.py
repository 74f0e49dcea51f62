"""`View`, the output of a counted stage, which can be read at any position.

A view is lazy. A later shuffle or split therefore acts on positions, and a worker reads and
transforms only the samples that it delivers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes.core.cursor import Transform
from shardpipes.core.run import Run
from shardpipes.order.keys import Positions, span
from shardpipes.order.lanes import Lanes
from shardpipes.order.routing import by_segment, segment_of

if TYPE_CHECKING:
    from shardpipes.core.stage import Stage

# One `cursor.Sample` for each position, as a row of (identity, lap).
Samples: TypeAlias = NDArray[np.uint64]
# A fixed number of lanes, or one lane for each consumer.
LaneCount: TypeAlias = int | Literal["per consumer"]
# Returns the items at these positions.
Take: TypeAlias = Callable[[Positions], Iterator[Any]]
# Returns the items at these positions as batches of these sizes.
Gather: TypeAlias = Callable[[Positions, list[int]], Iterator[Any]]

# Positions per NumPy call: enough to hide the call's cost.
REQUEST_SIZE = 8192
# The samples that are shuffled together, unless the user or the source asks for another number.
DEFAULT_BLOCK_SIZE = 1 << 18


@dataclass(frozen=True)
class Arrangement:
    """How a view's positions relate to the parts and lanes of the data.

    Shuffles and splits depend on this, so a change to it breaks saved checkpoints.
    """

    # The number of items in each part. It is None if positions don't run through parts in order.
    parts: Positions | None = None
    # The file of each part, if a file has several. A shuffle keeps a file's parts together.
    files: Positions | None = None
    # If set, the positions list one whole lane after another, and `View.interleaved` must be
    # applied before they are split over consumers.
    lanes: LaneCount | None = None
    # Whether the order was cut into a lane for each consumer, and so depends on the layout.
    follows_layout: bool = False
    # A description of each permutation so far. `zip` compares these to see if its inputs line up.
    permutations: tuple[Any, ...] = ()
    block_size: int = DEFAULT_BLOCK_SIZE  # the default for a shuffle's block, in samples
    samples_per_item: int = 1  # the batch size, after `batch`
    lap_samples: int = 0  # the samples in one lap of an endless cycle, or 0 if there is none


@dataclass(frozen=True)
class Pacing:
    """How a reader should request a view's items. It affects speed and memory, never the order."""

    # How many samples to request before they are needed. A source that can only read forward keeps
    # the requested records that it passes, and so need not read a part again.
    lookahead: int = 0
    request_size: int = REQUEST_SIZE  # the samples in one call of `take`
    # Whether each request draws on all parts, so that too short a lookahead reads them all again.
    scattered: bool = False


@dataclass(frozen=True)
class Shortcuts:
    """Optional faster ways to get the items of `View.take`."""

    # Like `take`, but it yields batches of the given sizes without making rows. Each batch is a
    # `Columnar` block, or is collated already.
    gather: Gather | None = None
    # On a view of batches: like `take`, but each batch comes from the input's `gather`.
    gathered: Take | None = None
    # How many items to prefetch when using `gather` or `gathered`, which bypass a `prefetch` stage.
    ahead: int = 0
    # The input and the transform of `View.transformed`, so that one call of the transform can cover
    # all requests.
    inner: "tuple[View, Transform] | None" = None
    # Whether `gather` yields `Columnar` blocks, so that a large batch can be cut into smaller ones.
    in_blocks: bool = False


def by_position(positions: Positions) -> Samples:
    """Identify each sample by its position, on lap 0. This is how a source identifies them."""
    return np.stack((positions, np.zeros_like(positions)), axis=1).astype(np.uint64)


@dataclass(frozen=True)
class View:
    """A counted stage's output for one pass: a length, and the item at each position.

    It covers all ranks and workers, and has no current position. A source builds a view from a
    length and a `take`. Other stages derive theirs from their parent's: with `transformed` to
    change the items, with `reindexed` to change the order, or with `yielding` for anything else.
    """

    # The number of items. An endless view has about `order.steps.ENDLESS`.
    length: int
    # Returns the items at an array of positions, in that order. Positions may repeat. The call only
    # registers the request: reading must wait for the first `next`, as several requests may be made
    # before the first is read (see `Pacing.lookahead`).
    take: Take
    # Returns the identity of the sample at each position, without reading it. A sample has the same
    # identity wherever a shuffle puts it.
    identify: Callable[[Positions], Samples] = by_position
    arrangement: Arrangement = field(default_factory=Arrangement)
    pacing: Pacing = field(default_factory=Pacing)
    shortcuts: Shortcuts = field(default_factory=Shortcuts)
    # The stage whose output this is, and the run that it was opened for. `Stage.view` sets it.
    origin: "tuple[Stage, Run] | None" = None

    def arranged(self, **changes: Any) -> "View":
        """Return a copy with these fields of `arrangement` changed."""
        return replace(self, arrangement=replace(self.arrangement, **changes))

    def paced(self, **changes: Any) -> "View":
        """Return a copy with these fields of `pacing` changed."""
        return replace(self, pacing=replace(self.pacing, **changes))

    def yielding(self, take: Take, **changes: Any) -> "View":
        """Return a copy with another `take`. It drops the shortcuts, which would bypass `take`."""
        changes.setdefault("shortcuts", Shortcuts())
        return replace(self, take=take, **changes)

    def transformed(self, transform: Transform) -> "View":
        """Return a view of the transformed items. `transform` must yield one for each, in order."""
        shortcuts = Shortcuts(inner=(self, transform))
        return self.yielding(lambda positions: transform(self.take(positions)), shortcuts=shortcuts)

    def reindexed(self, source: Callable[[Positions], Positions], **changes: Any) -> "View":
        """Return a view whose position `p` has the item at this view's position `source(p)`.

        `changes` apply to the arrangement, whose `parts` are dropped unless they are given.
        """
        gather, gathered = self.shortcuts.gather, self.shortcuts.gathered
        changes.setdefault("parts", None)
        return self.yielding(
            lambda positions: self.take(source(positions)),
            identify=lambda positions: self.identify(source(positions)),
            arrangement=replace(self.arrangement, **changes),
            shortcuts=Shortcuts(
                gather and (lambda positions, sizes: gather(source(positions), sizes)),
                gathered and (lambda positions: gathered(source(positions))),
                self.shortcuts.ahead,
                in_blocks=self.shortcuts.in_blocks,
            ),
        )

    def lap_of(self, position: Any) -> Any:
        """Return the lap of an endless cycle that a position, or each of an array, is in, or 0."""
        size = self.arrangement.lap_samples
        return position * self.arrangement.samples_per_item // size if size else position * 0

    def files_of_parts(self) -> tuple[Positions, Positions]:
        """Return the size and the file of each part. A view without parts counts as one part."""
        parts, files = self.arrangement.parts, self.arrangement.files
        if parts is None:
            return np.array([self.length]), span(0, 1)
        return parts, span(0, parts.size) if files is None else files

    def interleaved(self, run: Run, stops: Sequence[int] = ()) -> "View":
        """Return a view that takes from the lanes in turn, or this view if it has no lanes.

        Consumers take positions in turn too, so each then reads few lanes, and thus few parts.
        `stops` are ascending positions that no item moves across: each stretch has its own lanes.
        """
        count = self.arrangement.lanes
        if count is None:
            return self
        follows_layout = self.arrangement.follows_layout or count == "per consumer"
        view, lanes = (
            self.arranged(lanes=None, follows_layout=follows_layout),
            lanes_for(count, run),
        )
        if lanes.count == 1:
            return view
        edges = np.array([0, *stops, self.length])
        stretches = [_from_lanes(lanes, start, stop) for start, stop in pairwise(edges.tolist())]

        def source(positions: Positions) -> Positions:
            if not stops:
                return stretches[0](positions)
            numbers = segment_of(edges, positions)
            return by_segment(numbers, positions, lambda number, own: stretches[number](own))

        lanes_each = -(-lanes.count // run.consumer.count)
        permutations = (*self.arrangement.permutations, (lanes, self.length))
        view = view.reindexed(source, permutations=permutations)
        return view.paced(lookahead=self.pacing.lookahead * lanes_each)


def _from_lanes(lanes: Lanes, start: int, stop: int) -> Callable[[Positions], Positions]:
    """Return the map that interleaves the positions from `start` to `stop`, cut into `lanes`."""
    lanes = replace(lanes, phase=lanes.phase + start)
    cuts = lanes.cuts(stop - start) + start

    def source(positions: Positions) -> Positions:
        lane, offset = lanes.locate(positions - start)
        return cuts[lane] + offset

    return source


def lanes_for(lanes: LaneCount, run: Run) -> Lanes:
    """Return the `Lanes` that a `LaneCount` means in `run`."""
    return run.lanes if lanes == "per consumer" else Lanes(lanes)


def source_lanes(run: Run, parts: int, *, forward_only: bool) -> Literal["per consumer"] | None:
    """Return a source's `Arrangement.lanes`: "per consumer" to split by part, None by sample."""
    by_part = run.by == "file" or (run.by == "auto" and (forward_only or parts >= run.lanes.count))
    return "per consumer" if by_part else None
