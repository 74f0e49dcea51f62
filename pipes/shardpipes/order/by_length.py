"""The batches and steps of `batch_by`. States depend on this order.

Samples are sorted into classes of like length, longest first, and that list is cut into batches
once. An epoch permutes the samples within each class. So its batches have other members, but the
same sizes as in every epoch, and they still fit the budget. A step is a run of neighbouring
batches, one for each rank, and an epoch permutes the steps.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes.order.keys import Positions, below, derive, span
from shardpipes.order.lanes import Lanes
from shardpipes.order.permutation import Permutation, shuffled
from shardpipes.order.resized_batches import Resize, after_resizes
from shardpipes.order.routing import by_segment, edges_of, groups, segment_of

# One row for each batch: its start and its stop in the list of all samples by class.
Ranges: TypeAlias = NDArray[np.signedinteger[Any]]

# A class is named by the exponent and the first four bits of the mantissa of budget / length. Its
# lengths are within 3% to 6% of each other. Below 32 items, all of them allow the same batch size.
_CLASS_SHIFT = np.uint64(48)


class LengthClasses:
    """The samples by class of length, and the batches that they are cut into."""

    def __init__(
        self, chunks: Iterable[NDArray[np.float64]], budget: float, max_size: int | None
    ) -> None:
        """`chunks` are the lengths of consecutive samples, none of which is over the budget."""
        pieces: defaultdict[int, list[NDArray[Any]]] = defaultdict(list)
        longest: defaultdict[int, float] = defaultdict(float)
        self.samples = 0
        for lengths in chunks:
            with np.errstate(divide="ignore", over="ignore"):
                labels = (float(budget) / np.abs(lengths)).view(np.uint64) >> _CLASS_SHIFT
            index_type = np.uint32 if self.samples + lengths.size <= 1 << 32 else np.int64
            for label, indices in groups(labels.view(np.int64)):
                pieces[label].append((indices + self.samples).astype(index_type))
                longest[label] = max(longest[label], float(lengths[indices].max()))
            self.samples += lengths.size
        self._members = [np.concatenate(pieces.pop(label)) for label in sorted(longest)]
        self._edges = edges_of(np.array([members.size for members in self._members]))
        most = min(max_size or self.samples, self.samples)
        self.batches = self._cut([_size(budget, longest[label], most) for label in sorted(longest)])

    def _cut(self, sizes: list[int]) -> Ranges:
        """Cut the list. A batch has the size of the class that it starts in."""
        starts, start = [], 0
        for size, stop in zip(sizes, self._edges[1:].tolist(), strict=True):
            starts.append(span(start, stop, size))
            start += starts[-1].size * size
        index_type = np.int32 if self.samples < 1 << 31 else np.int64
        edges = np.concatenate([*starts, [self.samples]], dtype=index_type)
        return np.stack((edges[:-1], edges[1:]), axis=1)

    def members(self, key: int | None) -> Callable[[Ranges], tuple[Positions, Positions]]:
        """Return a function that gives the samples of batches, end to end, and each batch's size.

        With no `key`, the samples of a class stay in source order.
        """

        @cache
        def permutation(number: int) -> Permutation:
            return Permutation(derive(key or 0, "class", number), self._members[number].size)

        def of_class(number: int, places: Positions) -> Positions:
            offsets = places - self._edges[number]
            return self._members[number][offsets if key is None else permutation(number)(offsets)]

        def of_batches(batches: Ranges) -> tuple[Positions, Positions]:
            sizes = _sizes(batches)
            places = np.repeat(batches[:, 0], sizes) + _offsets(sizes)
            return by_segment(segment_of(self._edges, places), places, of_class), sizes

        return of_batches


def _size(budget: float, longest: float, most: int) -> int:
    """Return how many samples of this length fit the budget, up to `most`."""
    if longest * most <= budget:
        return most
    size = int(budget / longest)
    return size - (size * longest > budget)


def _sizes(batches: Ranges) -> Positions:
    return (batches[:, 1] - batches[:, 0]).astype(np.int64)


def _offsets(sizes: Positions) -> Positions:
    """Return `range(size)` for each of `sizes`, end to end."""
    edges = edges_of(sizes)
    return span(0, int(edges[-1])) - np.repeat(edges[:-1], sizes)


def levelled(batches: Ranges, ranks: int) -> Ranges:
    """Halve the sorted batches with the most samples, until all ranks can have equally many.

    If the samples are too few for that, each ends up in a batch of its own.
    """
    while extra := -len(batches) % ranks:
        sizes = _sizes(batches)
        largest = np.argsort(sizes, kind="stable")[-extra:]
        if not (largest := largest[sizes[largest] > 1]).size:
            break
        middles = batches[largest, 0] + sizes[largest] // 2
        cuts = np.stack((middles, middles), axis=1)
        batches = _sorted(np.concatenate((batches, cuts), dtype=batches.dtype))
    return batches


def _sorted(batches: Ranges) -> Ranges:
    """Sort the batches. They don't overlap, so their starts and stops can be sorted apart."""
    return np.sort(batches, axis=0, kind="stable")


def in_steps(batches: Ranges, ranks: int, key: int | None, lead: int = 0) -> Ranges:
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


def regrouped(batches: Ranges, resize: Resize, key: int | None, *, split: bool) -> Ranges:
    """Sort the batches that are left at `resize` again, and make steps of them for its ranks.

    In a cycle, the resize may lie in an earlier lap, at a negative position. The first batches then
    complete a step that began in the lap before. Batches stay whole unless `split` is true.
    """
    start, ranks = max(resize.position, 0), resize.ranks
    rest = _sorted(batches[start:])
    key = None if key is None else derive(key, resize.position, ranks)
    lead = (resize.position - start) % ranks
    rest = in_steps(levelled(rest, ranks) if split else rest, ranks, key, lead)
    return np.concatenate((batches[:start], rest))


def with_last_steps_split(batches: Ranges, lanes: Lanes, resizes: tuple[Resize, ...]) -> Ranges:
    """Keep the order that was made for the loader's `lanes=`, and level only its last steps."""
    sizes = _sizes(batches)
    resized = after_resizes(len(batches), lanes, resizes, 1, lambda batch: int(sizes[batch]))
    slices = resized.slices(span(0, resized.length))
    wholes = slices[:, :1]
    return batches[:, 0][wholes] + np.minimum(slices[:, 1:], sizes[wholes])
