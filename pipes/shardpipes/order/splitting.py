"""Random subsets of exact sizes that keep the source's order, as a function of the position."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes.order.keys import Positions, draws, span
from shardpipes.order.routing import edges_of, piece_of

_STRATUM = 32


def cuts(total: int, weights: Sequence[float]) -> list[int]:
    """The edges of pieces of `total` that are in proportion to `weights`."""
    sums = [Fraction(0), *accumulate(Fraction(str(weight)) for weight in weights)]
    return [round(total * part / sums[-1]) for part in sums]


class Subset:
    """Subset `which` of `range(total)`. Each run of about 32 gives every subset its quota."""

    def __init__(self, key: int, total: int, weights: Sequence[float], which: int) -> None:
        self._key, self._which = key, which
        self._sizes = [stop - start for start, stop in pairwise(cuts(total, weights))]
        self._strata = max(total // _STRATUM, 1)
        self._width = -(-total // self._strata) + len(weights) + 1
        self._exact: Any = np.int64 if total < 1 << 31 else object
        self._total, self.length = total, self._sizes[which]

    def __call__(self, positions: Positions) -> Positions:
        strata = ((positions.astype(self._exact) + 1) * self._strata - 1) // self.length
        strata, row = np.unique(strata.astype(np.int64), return_inverse=True)
        before, members = self._before(strata), self._members(strata)
        nth = edges_of(members.sum(axis=1))[row] + positions - before[row, self._which]
        indices: Positions = before.sum(axis=1)[row] + np.nonzero(members)[1][nth]
        return indices

    def count_below(self, indices: Positions) -> Positions:
        """How many of the subset lie before each of these indices."""
        slack = len(self._sizes) // _STRATUM + 3
        guesses = indices.astype(self._exact) * self._strata // max(self._total, 1)
        near = guesses.astype(np.int64)[:, None] + span(0, slack)
        strata = np.unique(np.minimum(near, self._strata))
        strata = strata[piece_of(self._before(strata).sum(axis=1), indices)]
        before = self._before(strata)
        earlier = span(0, self._width) < (indices - before.sum(axis=1))[:, None]
        counts: Positions = before[:, self._which] + (self._members(strata) & earlier).sum(axis=1)
        return counts

    def _before(self, strata: Positions) -> Positions:
        """For each stratum, how many of each subset lie before it."""
        products = np.outer(strata.astype(self._exact), np.array(self._sizes, dtype=self._exact))
        before: Positions = (products // self._strata).astype(np.int64)
        return before

    def _members(self, strata: Positions) -> NDArray[np.bool_]:
        quotas = self._before(strata + 1) - self._before(strata)
        slots, rows = span(0, self._width), span(0, strata.size)
        keys = draws(self._key, strata[:, None] * self._width + slots)
        keys[slots >= quotas.sum(axis=1)[:, None]] = np.iinfo(np.uint64).max
        ranked, low = np.sort(keys, axis=1), quotas[:, : self._which].sum(axis=1)
        first, stop = ranked[rows, low], ranked[rows, low + quotas[:, self._which]]
        members: NDArray[np.bool_] = (keys >= first[:, None]) & (keys < stop[:, None])
        return members
