"""Interleaving given numbers of samples evenly, so that any position is found without the others.

The sources are the leaves of a binary tree. Each node deals its positions to its two children,
which number the ones they get from 0. A position therefore costs one step for each level, however
far it is from the last one that was asked for. States depend on this order.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardpipes.order.keys import Positions, draws, span


class MixTree:
    """A random order of `counts[i]` samples of each source i, in which each keeps its own order.

    A node is cut into as many equal ranges as its smaller child has samples, and each range has one
    of those at a random point. The points are rounded to pairs of positions, which always leaves
    room for them, and one that is alone in its pair takes either place. So every position has each
    source with the same chance, and no rank gets more of a source than another on average.
    """

    def __init__(self, key: int, counts: Sequence[int]) -> None:
        # Node 1 is the root, and node i has the children 2i and 2i + 1.
        self._key, self._sources = key, len(counts)
        self._levels = (len(counts) - 1).bit_length()
        self._leaves = leaves = 1 << self._levels
        self._sizes = sizes = np.zeros(2 * leaves, np.int64)
        sizes[leaves : leaves + len(counts)] = counts
        for first in (1 << level for level in reversed(range(self._levels))):
            sizes[first : 2 * first] = sizes[2 * first : 4 * first].reshape(-1, 2).sum(axis=1)
        self._smaller = span(0, 2 * leaves, 2) + (sizes[1::2] < sizes[::2])
        # The smaller child's samples for each pair of positions, as a fraction of 2**64.
        pairs = zip(sizes[self._smaller].tolist(), sizes[:leaves].tolist(), strict=True)
        rates = [min((own << 65) // max(size, 1), (1 << 64) - 1) for own, size in pairs]
        self._rates = np.array(rates, np.uint64)
        self._salts = draws(key, span(0, leaves)).view(np.int64)

    def __call__(self, positions: Positions) -> tuple[Positions, Positions]:
        """Return the source of each position, and the position in that source."""
        nodes = np.ones_like(positions)
        for _ in range(self._levels):
            before, is_larger = self._dealt(nodes, positions)
            positions = before + is_larger * (positions - 2 * before)
            nodes = self._smaller[nodes] ^ is_larger
        return nodes - self._leaves, positions

    def taken(self, positions: Positions) -> Positions:
        """Return a row for each position, of how many samples each source has given before it."""
        counts = positions[:, None]
        for first in (1 << level for level in range(self._levels)):
            nodes = span(first, 2 * first)
            smaller = self._dealt(nodes, counts)[0]
            left = np.where(self._smaller[nodes] & 1, counts - smaller, smaller)
            counts = np.stack((left, counts - left), axis=2).reshape(positions.size, 2 * first)
        return counts[:, : self._sources]

    def _dealt(self, nodes: Positions, positions: Positions) -> tuple[Positions, Positions]:
        """Return how many earlier positions the smaller child has, and 1 if it lacks this one."""
        sizes, most = self._sizes[nodes], self._sizes[self._smaller[nodes]]
        rates, salts = self._rates[nodes], self._salts[nodes]
        pairs, is_second = positions >> 1, positions & 1
        # The range in which each pair begins, and how much of that range lies before it.
        ranges, part = _product(pairs.view(np.uint64), rates)
        start = np.where(
            2 * pairs < sizes, ranges + (draws(self._key, ranges + salts) < part), most
        )
        part += rates
        ranges += part < rates
        stop = ranges + (draws(self._key, ranges + salts) < part)
        stop = np.where(2 * pairs + 2 < sizes, stop, most)
        coins = draws(self._key, ~pairs + salts).view(np.int64) & 1
        middle = np.where(2 * pairs + 1 < sizes, (start + stop + coins) >> 1, stop)
        start, stop = start + is_second * (middle - start), middle + is_second * (stop - middle)
        return start, (start == stop).astype(np.int64)


def _product(a: NDArray[np.uint64], b: NDArray[np.uint64]) -> tuple[Positions, NDArray[np.uint64]]:
    """Return the high and the low 64 bits of `a * b`."""
    half, mask = np.uint64(32), np.uint64((1 << 32) - 1)
    a_high, a_low, b_high, b_low = a >> half, a & mask, b >> half, b & mask
    first = a_high * b_low + (a_low * b_low >> half)
    second = a_low * b_high + (first & mask)
    return (a_high * b_high + (first >> half) + (second >> half)).view(np.int64), a * b
