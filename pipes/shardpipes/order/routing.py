"""Grouping the positions of an array by a label, such as the part that each falls in."""

from collections.abc import Callable, Iterator

import numpy as np

from shardpipes.order.keys import Positions, span

# `segment_of` has a faster way for at least this many positions, if they span few edges.
_MANY, _POSITIONS_PER_EDGE, _MOST_EDGES = 2048, 128, 64
_FEW_LABELS = 4  # A search for each is then faster than a sort.


def groups(labels: Positions) -> Iterator[tuple[int, Positions]]:
    """Yield each distinct label, in ascending order, with the ascending indices where it occurs."""
    if not labels.size:
        return
    least, most = int(labels.min()), int(labels.max())
    if most - least < _FEW_LABELS:
        for label in range(least, most + 1):
            if (indices := (labels == label).nonzero()[0]).size:
                yield label, indices
        return
    fits_uint16 = least >= 0 and most < 1 << 16  # NumPy has a radix sort for uint16
    indices = np.argsort(labels.astype(np.uint16) if fits_uint16 else labels, kind="stable")
    for chosen in np.split(indices, np.flatnonzero(np.diff(labels[indices])) + 1):
        yield int(labels[chosen[0]]), chosen


def by_segment(
    labels: Positions, values: Positions, function: Callable[[int, Positions], Positions]
) -> Positions:
    """Map `values` through `function(label, values)`, with one call for each distinct label."""
    if labels.size and labels.min() == labels.max():
        return function(int(labels[0]), values)
    result = np.empty_like(values)
    for label, indices in groups(labels):
        result[indices] = function(label, values[indices])
    return result


def edges_of(sizes: Positions) -> Positions:
    """Return where consecutive segments of these sizes start, and where the last one ends."""
    return np.concatenate(([0], np.cumsum(sizes))).astype(np.int64)


def segment_of(edges: Positions, positions: Positions) -> Positions:
    """Return the segment between `edges` that holds each position. Empty segments hold none."""
    if np.size(positions) >= _MANY:
        first, last = edges.searchsorted((positions.min(), positions.max()), side="right")
        # Comparisons are vectorised, while a binary search mispredicts branches.
        if last - first <= min(positions.size // _POSITIONS_PER_EDGE, _MOST_EDGES):
            passed = np.zeros(positions.shape, np.int8)
            for edge in edges[first:last]:
                passed += (positions >= edge).view(np.int8)
            return passed.astype(np.int64) + int(first - 1)
    return np.searchsorted(edges, positions, side="right") - 1


def divided(values: Positions, divisor: int) -> tuple[Positions, Positions]:
    """Return `np.divmod(values, divisor)`. NumPy vectorises `//`, but not that or `%`."""
    quotients = values // divisor
    return quotients, values - quotients * divisor


def ranked(positions: Positions) -> Positions:
    """Return `np.argsort(positions)`. Sorting them with their indices in the low bits is faster."""
    bits = positions.size.bit_length()
    if positions.max(initial=0) >> (63 - bits):
        return np.argsort(positions)
    packed = positions << bits | span(0, positions.size)
    packed.sort()
    return packed & ((1 << bits) - 1)


def inverse(permutation: Positions) -> Positions:
    result = np.empty_like(permutation)
    result[permutation] = span(0, permutation.size)
    return result
