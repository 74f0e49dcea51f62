"""Interleaving sources by weight, as a function of the position."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from shardpipes.order.keys import Positions, derive, span
from shardpipes.order.permutation import shuffled
from shardpipes.order.routing import groups
from shardpipes.order.steps import ENDLESS

_ROUND = 1024


class Interleaving:
    """Rounds of about 1,024 samples, each with every source's quota in a random order.

    Quotas, not coin flips, so that the length and any position are known without counting.
    """

    def __init__(
        self, key: int, lengths: Sequence[int], weights: Sequence[float], *, until_first: bool
    ) -> None:
        shares = [Fraction(str(weight)) for weight in weights]
        if until_first:
            reach = min(length / share for length, share in zip(lengths, shares, strict=True))
            lengths = [int(reach * share) for share in shares]
            rounds = sum(lengths) // _ROUND + 1
            rates = [Fraction(length, rounds) for length in lengths]
        else:
            rates = [share * _ROUND / sum(shares) for share in shares]
        self._key, self._limits = key, lengths
        self._rates = [rate.as_integer_ratio() for rate in rates]
        self.length = min(sum(lengths), ENDLESS)

    def __call__(self, positions: Positions) -> tuple[Positions, Positions]:
        """The source of each position, and the position in that source."""
        places = np.argsort(positions, kind="stable")
        ascending = positions[places]
        sources, inner = np.empty_like(positions), np.empty_like(positions)
        done = number = 0
        while done < positions.size:
            number = self._round_of(int(ascending[done]), number)
            start, (labels, indices) = self._start(number), self._round(number)
            stop = int(np.searchsorted(ascending, start + labels.size))
            chosen, offsets = places[done:stop], ascending[done:stop] - start
            sources[chosen], inner[chosen], done = labels[offsets], indices[offsets], stop
        return sources, inner

    def _due(self, number: int) -> list[int]:
        return [number * top // bottom for top, bottom in self._rates]

    def _start(self, number: int) -> int:
        return sum(map(min, self._due(number), self._limits))

    def _round_of(self, position: int, earliest: int) -> int:
        low, step = max(earliest, position // (_ROUND + 1) - 1), 1
        while self._start(low + step) <= position:
            low, step = low + step, step * 2
        return low + bisect_right(range(step), position, key=lambda at: self._start(low + at)) - 1

    def _round(self, number: int) -> tuple[Positions, Positions]:
        before, after = self._due(number), self._due(number + 1)
        quotas = [stop - start for start, stop in zip(before, after, strict=True)]
        labels = np.repeat(span(0, len(quotas)), quotas)[
            shuffled(derive(self._key, number), sum(quotas))
        ]
        indices = np.empty_like(labels)
        for source, places in groups(labels):
            indices[places] = span(0, places.size) + min(before[source], self._limits[source])
        left = indices < np.array(self._limits)[labels]
        return labels[left], indices[left]
