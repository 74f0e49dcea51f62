"""The batches and steps of `batch_by`. States depend on this order.

Samples are sorted into classes of like length, longest first. That list is cut into steps, each
with a batch for every rank. An epoch permutes the steps, and the samples within each class. So its
batches have other members, but the same sizes as in every epoch, and they still fit the budget.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from math import fsum, inf
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes.order.keys import Positions, below, derive, span
from shardpipes.order.lanes import Lanes
from shardpipes.order.permutation import Permutation, shuffled
from shardpipes.order.resized_batches import Resize, after_resizes
from shardpipes.order.routing import by_segment, edges_of, groups, segment_of

# One row for each batch, of three places in a sorted list of samples: that of its first sample,
# which is of its longest class, and the start and the stop of its other samples.
Batches: TypeAlias = NDArray[np.signedinteger[Any]]

# A class is named by the exponent and the first four bits of the mantissa of budget / length. Its
# lengths are within 3% to 6% of each other. Below 32 items, all of them allow the same batch size.
_CLASS_SHIFT = np.uint64(48)
# The limit for a step's longest sample, over the mean of each rank's longest.
_MOST_IMBALANCE = 1.1
# With fewer samples a rank than this, the last step would consist of the rare shortest ones.
_FEWEST_IN_LAST_STEP = 4


@dataclass(frozen=True)
class SortedList:
    """A list of samples by class, longest first. It knows only the classes, not their members."""

    edges: Positions  # the place where each class starts, and where the last one ends
    sizes: Positions  # the most samples in a batch whose first sample is of each class
    longest: NDArray[np.float64]
    shortest: NDArray[np.float64]

    def cut(self, ranks: int) -> Batches:
        """Cut the list into steps of `ranks` batches.

        If the samples are too few for whole steps, each ends up in a batch of its own.
        """
        start, end = int(self.edges[0]), int(self.edges[-1])
        index_type = np.int32 if end < 1 << 31 else np.int64
        pieces: list[Batches] = [np.empty((0, 3), index_type)]
        while start < end:
            number = self._class(start)
            size = int(self.sizes[number])
            room = min(int(self.edges[number + 1]), end - _FEWEST_IN_LAST_STEP * ranks) - start
            if (steps := room // (size * ranks)) > 0:  # Steps within one class are balanced.
                piece = _runs(np.arange(steps * ranks + 1, dtype=index_type) * size + start)
            else:
                piece = self._step(start, ranks).astype(index_type)
            pieces.append(piece)
            start = int(piece[-1, 2])
        return np.concatenate(pieces)

    def _class(self, places: Any) -> Any:
        return self.edges.searchsorted(places, side="right") - 1

    def _step(self, start: int, ranks: int) -> Batches:
        """Return the step that begins at `start`.

        Runs of the list have the least padding, but leave the later ranks with shorter samples. So
        only the first ranks get runs, as many as the balance allows, and the others are dealt to.
        """
        end = int(self.edges[-1])
        left, edges = end - start, self._edges_of_runs(start, ranks)
        if left < ranks:
            return _runs(span(start, end + 1))
        longest = float(self.longest[self._class(start)])

        def is_refused(runs: int) -> bool:
            if runs >= edges.size or edges[runs] + ranks - runs > end:
                return True
            firsts = np.append(edges[:runs], edges[runs] + span(0, ranks - runs))
            least = fsum(self.shortest[self._class(firsts)].tolist())
            # With so few samples, dealing could cost a step that not all ranks can take part in.
            return left >= 2 * ranks and longest * ranks > _MOST_IMBALANCE * least

        dealt = self._dealt(start, ranks, end)
        if dealt[-1, 2] == end:
            return dealt
        runs = bisect_left(range(1, ranks), True, key=is_refused)
        rest = self._dealt(int(edges[runs]), ranks - runs, end)
        if 0 < end - rest[-1, 2] < _FEWEST_IN_LAST_STEP * (ranks - 1):
            return self._dealt(start, ranks, start + max(left // 2, ranks))
        return np.concatenate((_runs(edges[: runs + 1]), rest))

    def _edges_of_runs(self, start: int, count: int) -> Positions:
        """Return where the next `count` full runs would start, as far as the list goes."""
        starts = []
        while count and start < self.edges[-1]:
            number = self._class(start)
            size = int(self.sizes[number])
            starts.append(span(start, min(int(self.edges[number + 1]), start + count * size), size))
            start, count = start + starts[-1].size * size, count - starts[-1].size
        return np.concatenate(starts)

    def _dealt(self, start: int, count: int, stop: int) -> Batches:
        """Give each of `count` batches one of the next samples. Then fill them, up to `stop`."""
        firsts = span(start, start + count)
        sizes, room = self.sizes[self._class(firsts)], stop - start
        if sizes.sum() > room:
            most = bisect_left(range(room), room, key=lambda most: np.minimum(sizes, most).sum())
            sizes = np.minimum(sizes, most)
            sizes[count - (sizes.sum() - room) :] -= 1
        edges = start + count + edges_of(sizes - 1)
        return np.stack((firsts, edges[:-1], edges[1:]), axis=1)


def _runs(edges: NDArray[Any]) -> Batches:
    """Return the batches that lie between consecutive `edges`."""
    return np.stack((edges[:-1], edges[:-1] + 1, edges[1:]), axis=1)


class LengthClasses:
    """The samples by class of length."""

    def __init__(
        self, chunks: Iterable[NDArray[np.float64]], budget: float, max_size: int | None
    ) -> None:
        """`chunks` are the lengths of consecutive samples, none of which is over the budget."""
        pieces: defaultdict[int, list[NDArray[Any]]] = defaultdict(list)
        longest: dict[int, float] = {}
        shortest: dict[int, float] = {}
        self.samples = 0
        for lengths in chunks:
            with np.errstate(divide="ignore", over="ignore"):
                labels = (float(budget) / np.abs(lengths)).view(np.uint64) >> _CLASS_SHIFT
            index_type = np.uint32 if self.samples + lengths.size <= 1 << 32 else np.int64
            for label, indices in groups(labels.view(np.int64)):
                pieces[label].append((indices + self.samples).astype(index_type))
                own = lengths[indices]
                longest[label] = max(longest.get(label, 0), float(own.max()))
                shortest[label] = min(shortest.get(label, inf), float(own.min()))
            self.samples += lengths.size
        names, most = sorted(longest), min(max_size or self.samples, self.samples)
        self._members = [np.concatenate(pieces.pop(name)) for name in names]
        self._list = SortedList(
            edges_of(np.array([members.size for members in self._members])),
            np.array([_size(budget, longest[name], most) for name in names], np.int64),
            np.array([longest[name] for name in names]),
            np.array([shortest[name] for name in names]),
        )
        self._cut: tuple[int, Batches] | None = None

    def epoch(self, ranks: int, key: int | None) -> "Epoch":
        """Return the order of an epoch that begins on `ranks` ranks."""
        if (cut := self._cut) is None or cut[0] != ranks:
            cut = self._cut = ranks, self._list.cut(ranks)
        return Epoch(in_steps(cut[1], ranks, key), self._list)

    def members(self, key: int | None) -> Callable[[Positions], Positions]:
        """Return a function that gives the samples at places of the sorted list.

        With no `key`, the samples of a class stay in source order.
        """
        edges = self._list.edges

        @cache
        def permutation(number: int) -> Permutation:
            return Permutation(derive(key or 0, "class", number), self._members[number].size)

        def of_class(number: int, places: Positions) -> Positions:
            offsets = places - edges[number]
            return self._members[number][offsets if key is None else permutation(number)(offsets)]

        return lambda places: by_segment(segment_of(edges, places), places, of_class)


@dataclass(frozen=True)
class Epoch:
    """The batches of all ranks, in the order in which they are delivered.

    A resize makes a new sorted list of the samples that are left, whose places follow those of the
    list before it.
    """

    batches: Batches
    latest: SortedList
    # For each such list: the edges of its stretches, and where each starts in the list before it.
    stretches: tuple[tuple[Positions, Positions], ...] = ()

    def places(self, positions: Positions) -> tuple[Positions, Positions]:
        """Return the places in the first list of some batches, end to end, and each one's size."""
        batches = self.batches[positions]
        sizes = _sizes(batches)
        places = np.repeat(batches[:, 1] - 1, sizes) + _offsets(sizes)
        places[edges_of(sizes)[:-1]] = batches[:, 0]
        for edges, starts in reversed(self.stretches):
            moved = places >= edges[0]
            numbers = segment_of(edges, places[moved])
            places[moved] += starts[numbers] - edges[numbers]
        return places, sizes

    def cut_again(self, resize: Resize, key: int | None) -> "Epoch":
        """Cut the samples that are left at `resize` into new batches and steps, for its ranks."""
        done, rest = np.split(self.batches, [resize.position])
        if not len(rest):
            return self
        starts = np.sort(np.append(rest[:, 0], rest[:, 1]), kind="stable")
        stops = np.sort(np.append(rest[:, 0] + 1, rest[:, 2]), kind="stable")
        gaps = starts[1:] > stops[:-1]
        starts, stops = starts[np.append(True, gaps)], stops[np.append(gaps, True)]
        classes = self.latest.edges
        edges = classes[-1] + edges_of(stops - starts)
        before = np.maximum(starts.searchsorted(classes, side="right") - 1, 0)
        moved = (edges[before] + classes - starts[before]).clip(edges[before], edges[before + 1])
        latest = replace(self.latest, edges=moved)
        rest = in_steps(latest.cut(resize.ranks), resize.ranks, _key_after(resize, key))
        stretches = (*self.stretches, (edges, starts.astype(np.int64)))
        return Epoch(np.concatenate((done, rest)), latest, stretches)

    def regrouped(self, resize: Resize, key: int | None) -> "Epoch":
        """Sort the batches that are left at `resize`, and make steps of them for its ranks.

        They stay whole, so that all laps of a cycle are equally long. The resize may lie in an
        earlier lap, at a negative position. The first batches then complete a step of that lap.
        """
        start = max(resize.position, 0)
        # The batches don't overlap, and all three columns ascend together, so each is sorted apart.
        rest = np.sort(self.batches[start:], axis=0, kind="stable")
        lead = (resize.position - start) % resize.ranks
        rest = in_steps(rest, resize.ranks, _key_after(resize, key), lead)
        return replace(self, batches=np.concatenate((self.batches[:start], rest)))

    def with_last_steps_split(self, lanes: Lanes, resizes: tuple[Resize, ...]) -> "Epoch":
        """Keep the order that was made for the loader's `lanes=`, and level only its last steps."""
        sizes = _sizes(self.batches)
        resized = after_resizes(sizes.size, lanes, resizes, 1, lambda batch: int(sizes[batch]))
        wholes, starts, stops = resized.slices(span(0, resized.length)).T
        firsts, others = self.batches[wholes, 0], self.batches[wholes, 1]
        firsts = np.where(starts, others + starts - 1, firsts)
        stops = others + np.minimum(stops, sizes[wholes]) - 1
        return replace(self, batches=np.stack((firsts, others + starts, stops), axis=1))


def _key_after(resize: Resize, key: int | None) -> int | None:
    return None if key is None else derive(key, resize.position, resize.ranks)


def _size(budget: float, longest: float, most: int) -> int:
    """Return how many samples of this length fit the budget, up to `most`."""
    if longest * most <= budget:
        return most
    size = int(budget / longest)
    return size - (size * longest > budget)


def _sizes(batches: Batches) -> Positions:
    return (batches[:, 2] - batches[:, 1]).astype(np.int64) + 1


def _offsets(sizes: Positions) -> Positions:
    """Return `range(size)` for each of `sizes`, end to end."""
    edges = edges_of(sizes)
    return span(0, int(edges[-1])) - np.repeat(edges[:-1], sizes)


def in_steps(batches: Batches, ranks: int, key: int | None, lead: int = 0) -> Batches:
    """Permute runs of `ranks` sorted batches, after a first run of `lead`. A short run comes last.

    Each run is also rotated, so that no rank always gets the longest samples.
    """
    if key is None:
        return batches
    lead = min(lead, len(batches))
    steps, left = divmod(len(batches) - lead, ranks)
    sizes = np.concatenate(([lead], np.full(steps, ranks), [left]))
    sizes = sizes[sizes > 0]
    longest_first, firsts = shuffled(derive(key, "steps"), sizes.size), np.empty_like(sizes)
    firsts[longest_first] = edges_of(sizes[longest_first])[:-1]
    turns = below(derive(key, "ranks"), span(0, sizes.size), ranks)
    offsets = (_offsets(sizes) + np.repeat(turns, sizes)) % np.repeat(sizes, sizes)
    order: Positions = np.repeat(firsts, sizes) + offsets
    return batches[order]
