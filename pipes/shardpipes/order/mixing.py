"""Interleaving sources by weight, as a function of the position."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from operator import add
from typing import NamedTuple

import numpy as np

from shardpipes.order.keys import Positions, derive, span
from shardpipes.order.permutation import shuffled
from shardpipes.order.routing import groups, segment_of
from shardpipes.order.steps import ENDLESS

_ROUND = 1024


class Interleaving:
    """The order of a mix with fixed weights.

    It runs in rounds of about 1,024 samples, each of which has every source's quota in a random
    order. Unlike independent draws, quotas give the length and any position without counting. With
    `until_first`, the mix ends when its first source runs out.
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
        """Return the source of each position, and the position in that source."""
        by_position = np.argsort(positions, kind="stable")
        ascending = positions[by_position]
        sources, inner = np.empty_like(positions), np.empty_like(positions)
        done = number = 0
        while done < positions.size:
            number = self._round_of(int(ascending[done]), number)
            start, (labels, indices) = self._start(number), self._round(number)
            stop = int(np.searchsorted(ascending, start + labels.size))
            chosen, offsets = by_position[done:stop], ascending[done:stop] - start
            sources[chosen], inner[chosen], done = labels[offsets], indices[offsets], stop
        return sources, inner

    def taken(self, position: int) -> list[int]:
        """Return how many samples each source has given before `position`."""
        if position >= self.length:
            return list(self._limits)
        number = self._round_of(position, 0)
        labels = self._round(number)[0][: position - self._start(number)]
        more = np.bincount(labels, minlength=len(self._limits)).tolist()
        return list(map(add, map(min, self._due(number), self._limits), more))

    def _due(self, number: int) -> list[int]:
        """Return each source's total quota before round `number`, even if it has run out."""
        return [number * numerator // denominator for numerator, denominator in self._rates]

    def _start(self, number: int) -> int:
        """Return the first position of round `number`."""
        return sum(map(min, self._due(number), self._limits))

    def _round_of(self, position: int, earliest: int) -> int:
        """Return the round that holds `position`, which is known to be `earliest` or later."""
        low, step = max(earliest, position // (_ROUND + 1) - 1), 1
        while self._start(low + step) <= position:
            low, step = low + step, step * 2
        return (
            low
            + bisect_right(range(step), position, key=lambda ahead: self._start(low + ahead))
            - 1
        )

    def _round(self, number: int) -> tuple[Positions, Positions]:
        """Return the source of each sample of a round, and its position in that source."""
        before, after = self._due(number), self._due(number + 1)
        quotas = [stop - start for start, stop in zip(before, after, strict=True)]
        labels = np.repeat(span(0, len(quotas)), quotas)[
            shuffled(derive(self._key, number), sum(quotas))
        ]
        indices = np.empty_like(labels)
        for source, offsets in groups(labels):
            indices[offsets] = span(0, offsets.size) + min(before[source], self._limits[source])
        left = indices < np.array(self._limits)[labels]
        return labels[left], indices[left]


class _Phase(NamedTuple):
    """The range of a mix in which one set of weights applies."""

    start: int
    before: Positions  # how many samples each source had given at `start`
    sources: Positions  # the sources whose weight is not 0
    order: Interleaving


class Phased:
    """The order of a mix whose weights change: one `Interleaving` for each set of weights.

    It starts at position `first`, where each source had given `taken` samples. A phase ends early
    if its sources run out. With `like`, each phase takes as many samples from each source as it
    does in `like`, so that both orders are equally long.
    """

    def __init__(
        self,
        key: int,
        lengths: Sequence[int],
        phases: Sequence[tuple[int, Sequence[float]]],
        first: int,
        taken: Sequence[int],
        *,
        until_first: bool,
        like: "Phased | None" = None,
    ) -> None:
        self._phases: list[_Phase] = []
        self.length, before = first, np.array(taken, np.int64)
        ends = [*(start for start, _ in phases[1:]), ENDLESS]
        for (_, weights), end in zip(phases, ends, strict=True):
            if end <= (start := self.length):
                continue
            sources = np.flatnonzero(weights)
            following = like._phases[len(self._phases) + 1 :] if like else []
            limits = following[0].before if following else np.array(lengths)
            order = Interleaving(
                derive(key, start) if start else key,
                (limits - before)[sources].tolist(),
                list(filter(None, weights)),
                until_first=until_first and not following,
            )
            self._phases.append(_Phase(start, before, sources, order))
            self.length = min(start + order.length, end)
            if end == ENDLESS or (until_first and self.length < end):
                break
            before = self.taken(self.length)
        self._starts = np.array([phase.start for phase in self._phases])

    def __call__(self, positions: Positions) -> tuple[Positions, Positions]:
        """Return the source of each position, and the position in that source."""
        if first := int(self._starts[0]):  # padding asks for the first positions again
            positions = (positions - first) % max(self.length - first, 1) + first
        sources, inner = np.empty_like(positions), np.empty_like(positions)
        for number, indices in groups(segment_of(self._starts, positions)):
            phase = self._phases[number]
            chosen, offsets = phase.order(positions[indices] - phase.start)
            sources[indices] = chosen = phase.sources[chosen]
            inner[indices] = offsets + phase.before[chosen]
        return sources, inner

    def taken(self, position: int) -> Positions:
        """Return how many samples each source has given before `position`."""
        phase = [phase for phase in self._phases if phase.start <= position][-1]
        taken = phase.before.copy()
        taken[phase.sources] += phase.order.taken(position - phase.start)
        return taken
