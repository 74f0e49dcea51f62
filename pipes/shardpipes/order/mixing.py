"""Interleaving sources by weight, as a function of the position."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from operator import sub, truediv
from typing import NamedTuple, Protocol

import numpy as np

from shardpipes.order.keys import Positions, derive
from shardpipes.order.mix_tree import MixTree
from shardpipes.order.routing import groups, segment_of
from shardpipes.order.steps import ENDLESS

_COUNTS_KEPT = 64


class Round(Protocol):
    """The order within one round of an `Interleaving`. All positions count from its start."""

    def __call__(self, positions: Positions) -> tuple[Positions, Positions]:
        """Return the source of each position, and the position in that source."""

    def taken(self, positions: Positions) -> Positions:
        """Return a row for each position, of how many samples each source has given before it."""


class Interleaving:
    """The order of a mix with fixed weights.

    It runs in rounds, each of which has every source's quota in a random order, and lasts until a
    source runs out. Unlike independent draws, quotas give the length and any position without
    counting. With `until_first`, the mix ends when its first source runs out.
    """

    def __init__(
        self, key: int, lengths: Sequence[int], weights: Sequence[float], *, until_first: bool
    ) -> None:
        shares = [Fraction(str(weight)) for weight in weights]
        if until_first:
            reach = min(map(truediv, lengths, shares))
            lengths = [int(reach * share) for share in shares]
        self._key, self._limits = key, lengths
        self.length = min(sum(lengths), ENDLESS)
        self._given = lru_cache(_COUNTS_KEPT)(lambda at: list(map(min, self._due(at), lengths)))
        self._plan_rounds(shares, until_first=until_first)

    def __call__(self, positions: Positions) -> tuple[Positions, Positions]:
        """Return the source of each position, and the position in that source."""
        sources, inner = np.empty_like(positions), np.empty_like(positions)
        for order, before, indices, offsets in self._by_round(positions):
            chosen, offsets = order(offsets)
            sources[indices], inner[indices] = chosen, offsets + before[chosen]
        return sources, inner

    def taken(self, positions: Positions) -> Positions:
        """Return a row for each position, of how many samples each source has given before it."""
        taken = np.tile(np.array(self._limits, np.int64), (positions.size, 1))
        inside = np.flatnonzero(positions < self.length)
        for order, before, indices, offsets in self._by_round(positions[inside]):
            taken[inside[indices]] = order.taken(offsets) + before
        return taken

    def _by_round(
        self, positions: Positions
    ) -> Iterator[tuple[Round, Positions, Positions, Positions]]:
        """Yield each round, the counts before it, and the indices and offsets of its positions."""
        indices = np.argsort(positions, kind="stable")
        ascending = positions[indices]
        done = number = 0
        while done < positions.size:
            number = self._round_of(int(ascending[done]), number)
            stop = int(ascending.searchsorted(min(self._start(number + 1), ENDLESS)))
            offsets = ascending[done:stop] - self._start(number)
            yield self._round(number), np.array(self._given(number)), indices[done:stop], offsets
            done = stop

    def _start(self, number: int) -> int:
        """Return the first position of round `number`."""
        return sum(self._given(number))

    def _plan_rounds(self, shares: Sequence[Fraction], *, until_first: bool) -> None:
        """Note the times at which rounds end. By a time, a source gives that times its share."""
        ends = sorted(set(map(truediv, self._limits, shares)))
        self._times = [Fraction(0), *(ends[-1:] if until_first else ends)]
        self._rates = [share.as_integer_ratio() for share in shares]

    def _due(self, number: int) -> list[int]:
        """Return each source's total quota before round `number`, even if it has run out."""
        time, unit = self._times[number].as_integer_ratio()
        return [time * numerator // (unit * denominator) for numerator, denominator in self._rates]

    def _round_of(self, position: int, earliest: int) -> int:
        """Return the round that holds `position`, which is known to be `earliest` or later."""
        return bisect_right(range(len(self._times)), position, earliest, key=self._start) - 1

    def _round(self, number: int) -> Round:
        quotas = list(map(sub, self._given(number + 1), self._given(number)))
        if (total := sum(quotas)) > ENDLESS:  # Endless sources together would overflow.
            quotas = [-(-quota * ENDLESS // total) for quota in quotas]
        return MixTree(derive(self._key, number), quotas)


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
        kind: type[Interleaving],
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
            order = kind(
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
        taken: Positions = self.taken_at(np.array([position]))[0]
        return taken

    def taken_at(self, positions: Positions) -> Positions:
        """Return `taken` for each position, as the rows of an array."""
        taken = np.empty((positions.size, self._phases[0].before.size), np.int64)
        starts = np.array([phase.start for phase in self._phases])
        for number, indices in groups(segment_of(starts, positions)):
            phase = self._phases[number]
            rows = np.tile(phase.before, (indices.size, 1))
            rows[:, phase.sources] += phase.order.taken(positions[indices] - phase.start)
            taken[indices] = rows
        return taken
