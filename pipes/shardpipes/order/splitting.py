"""Random subsets that keep the source's order, by position or by file name and record number."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes.order.keys import Positions, derive, draws, span
from shardpipes.order.routing import edges_of, segment_of

# The indices are cut into strata of about this many, and each stratum is split by itself.
_STRATUM = 32
# The length of the pattern of members that all files are laid on. See `RecordSubset`.
_PERIOD = 1 << 30
_AT_ONCE = 1 << 14  # the indices for each `count_below`, which takes about 1 KB for each


def cuts(total: int, weights: Sequence[float]) -> list[int]:
    """Return the edges that cut `range(total)` into segments in proportion to `weights`."""
    sums = [Fraction(0), *accumulate(Fraction(str(weight)) for weight in weights)]
    return [round(total * part / sums[-1]) for part in sums]


class Subset:
    """Maps positions in one random subset of `range(total)` to its members, in ascending order.

    `subset` is an index into `weights`. Each stratum gives every subset its quota of members.
    """

    def __init__(self, key: int, total: int, weights: Sequence[float], subset: int) -> None:
        self._key, self._subset = key, subset
        self._sizes = [stop - start for start, stop in pairwise(cuts(total, weights))]
        self._strata = max(total // _STRATUM, 1)
        self._width = -(-total // self._strata) + len(weights) + 1
        # A type in which the product of two indices can't overflow.
        self._exact: Any = np.int64 if total < 1 << 31 else object
        self._total, self.length = total, self._sizes[subset]

    def __call__(self, positions: Positions) -> Positions:
        strata = ((positions.astype(self._exact) + 1) * self._strata - 1) // self.length
        strata, row = np.unique(strata.astype(np.int64), return_inverse=True)
        before, members = self._before(strata), self._members(strata)
        nth = edges_of(members.sum(axis=1))[row] + positions - before[row, self._subset]
        indices: Positions = before.sum(axis=1)[row] + np.nonzero(members)[1][nth]
        return indices

    def count_below(self, indices: Positions) -> Positions:
        """Return how many members of the subset are below each of these indices."""
        slack = len(self._sizes) // _STRATUM + 3
        guesses = indices.astype(self._exact) * self._strata // max(self._total, 1)
        near = guesses.astype(np.int64)[:, None] + span(0, slack)
        strata = np.unique(np.minimum(near, self._strata))
        strata = strata[segment_of(self._before(strata).sum(axis=1), indices)]
        before = self._before(strata)
        earlier = span(0, self._width) < (indices - before.sum(axis=1))[:, None]
        counts: Positions = before[:, self._subset] + (self._members(strata) & earlier).sum(axis=1)
        return counts

    def _before(self, strata: Positions) -> Positions:
        """Return, for each stratum, how many members of each subset come before it."""
        products = np.outer(strata.astype(self._exact), np.array(self._sizes, dtype=self._exact))
        before: Positions = (products // self._strata).astype(np.int64)
        return before

    def _members(self, strata: Positions) -> NDArray[np.bool_]:
        """Return a row for each stratum, which marks its offsets that belong to the subset."""
        quotas = self._before(strata + 1) - self._before(strata)
        slots, rows = span(0, self._width), span(0, strata.size)
        keys = draws(self._key, strata[:, None] * self._width + slots)
        keys[slots >= quotas.sum(axis=1)[:, None]] = np.iinfo(np.uint64).max
        ranked, low = np.sort(keys, axis=1), quotas[:, : self._subset].sum(axis=1)
        first, stop = ranked[rows, low], ranked[rows, low + quotas[:, self._subset]]
        members: NDArray[np.bool_] = (keys >= first[:, None]) & (keys < stop[:, None])
        return members


class RecordSubset:
    """One random subset of the records of files, which depends on nothing but their names.

    One `Subset` of `range(_PERIOD)` repeats for ever, and each file's records are laid on that
    pattern from an offset that its name decides. So neither a file's length nor any other file
    affects a record's subset, and members can be counted without listing them.
    """

    def __init__(
        self, key: int, names: Sequence[str], weights: Sequence[float], subset: int
    ) -> None:
        self._pattern = Subset(key, _PERIOD, weights, subset)
        self._starts = np.array([derive(key, ascii(name)) % _PERIOD for name in names], np.int64)
        self._skipped = self._pattern_below(self._starts)

    def __call__(self, files: Positions, nth: Positions) -> Positions:
        """Return the record number of the `nth` member in each of `files`."""
        periods, positions = np.divmod(nth + self._skipped[files], self._pattern.length)
        numbers: Positions = periods * _PERIOD + self._pattern(positions) - self._starts[files]
        return numbers

    def count_below(self, files: Positions, numbers: Positions) -> Positions:
        """Return how many members each of `files` has before the record with that number."""
        return self._pattern_below(self._starts[files] + numbers) - self._skipped[files]

    def _pattern_below(self, indices: Positions) -> Positions:
        periods, inside = np.divmod(indices, _PERIOD)
        counts: Positions = periods * self._pattern.length
        for start in range(0, indices.size, _AT_ONCE):
            chunk = slice(start, start + _AT_ONCE)
            counts[chunk] += self._pattern.count_below(inside[chunk])
        return counts
