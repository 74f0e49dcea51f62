"""The order of a mix in runs that began under checkpoint format 1 or 2."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from operator import sub
from typing import NamedTuple

import numpy as np

from shardpipes.order.keys import Positions, derive, span
from shardpipes.order.mixing import Interleaving, Round
from shardpipes.order.permutation import shuffled
from shardpipes.order.routing import groups

_ROUND = 1024


class _ListedRound(NamedTuple):
    """A round that is computed whole."""

    sources: Positions
    inner: Positions
    width: int  # the number of sources

    def __call__(self, positions: Positions) -> tuple[Positions, Positions]:
        return self.sources[positions], self.inner[positions]

    def taken(self, positions: Positions) -> Positions:
        return np.array([np.bincount(self.sources[:at], minlength=self.width) for at in positions])


class ShortRounds(Interleaving):
    """An `Interleaving` in rounds of about 1,024 samples, each of which is shuffled whole."""

    def _plan_rounds(self, shares: Sequence[Fraction], *, until_first: bool) -> None:
        if until_first:
            rounds = sum(self._limits) // _ROUND + 1
            rates = [Fraction(length, rounds) for length in self._limits]
        else:
            total = sum(shares)
            rates = [share * _ROUND / total for share in shares]
        self._rates = [rate.as_integer_ratio() for rate in rates]

    def _due(self, number: int) -> list[int]:
        return [number * numerator // denominator for numerator, denominator in self._rates]

    def _round_of(self, position: int, earliest: int) -> int:
        low, step = max(earliest, position // (_ROUND + 1) - 1), 1
        while self._start(low + step) <= position:
            low, step = low + step, step * 2
        return low + bisect_right(range(low, low + step), position, key=self._start) - 1

    def _round(self, number: int) -> Round:
        quotas = np.array(list(map(sub, self._due(number + 1), self._due(number))))
        order = shuffled(derive(self._key, number), int(quotas.sum()))
        sources = span(0, quotas.size).repeat(quotas)[order]
        inner = np.empty_like(sources)
        for _, offsets in groups(sources):
            inner[offsets] = span(0, offsets.size)
        left = inner < np.subtract(self._limits, self._given(number))[sources]
        return _ListedRound(sources[left], inner[left], quotas.size)
