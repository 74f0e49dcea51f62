"""Keyed permutations of `range(size)`."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes.order.keys import Positions, derive, draws, span
from shardpipes.order.routing import divided

# A Feistel network is not uniform on tiny domains, and a table this small costs under 1 ms.
TABLE_LIMIT = 1 << 16
# Longer laps get `LapPermutations`, as a table would cost every rank the whole of each lap.
LAP_TABLE_LIMIT = 1 << 10
_ROUND_PAIRS = 3
# Requests that span fewer positions, as those of a mix do, are faster from a table of their lap.
_SHORT_REQUEST = 8192

# The axes are the pair of rounds, the round, and the position. One entry may serve all positions.
_RoundKeys: TypeAlias = NDArray[np.uint32]


def shuffled(key: int, size: int) -> Positions:
    """Return a uniform random permutation of `range(size)`, as an array in memory."""
    indices = span(0, size).view(np.uint64)
    mask = np.uint64((1 << size.bit_length()) - 1)
    # With the index in the low bits no two values tie, so any sort gives the same result.
    packed = draws(key, indices)
    packed &= ~mask
    packed |= indices
    packed.sort()
    packed &= mask
    return packed.view(np.int64)


class Permutation:
    """A permutation of `range(size)` that is computed only at the given positions.

    It needs constant memory. It is a Feistel network on (high, low) digits. The low digit is half
    of the bits, and the high digit's radix is just large enough, so that cycle walking is rare.
    """

    def __init__(self, key: int, size: int) -> None:
        self._key, self._size = key, size

    @cached_property
    def _table(self) -> Positions:
        return shuffled(self._key, self._size)

    @cached_property
    def _keys(self) -> _RoundKeys:
        pairs = [[derive(self._key, number)] for number in range(_ROUND_PAIRS)]
        return _round_keys(np.array(pairs, np.uint64))

    def __call__(self, positions: Positions) -> Positions:
        if self._size <= TABLE_LIMIT:
            return self._table[positions]
        return _permuted(self._keys, self._size, positions)


class LapPermutations:
    """A permutation of `range(size)` for each lap of a cycle, with the laps laid end to end.

    `seed_of` gives each lap's seed, and a seed of 0 gives `Permutation(key, size)`. The other laps
    are computed together, with a key for each position, as a rank may need very little of each.
    """

    def __init__(self, key: int, size: int, seed_of: Callable[[int], int]) -> None:
        self._key, self._size, self._seed_of = key, size, seed_of
        self._first = Permutation(key, size)
        self._table = lru_cache(1)(lambda seed: self._of_seed(seed, span(0, size)))

    def __call__(self, positions: Positions) -> Positions:
        if not positions.size:
            return positions
        least, most = int(positions.min()), int(positions.max())
        if (lap := least // self._size) != most // self._size:
            return self._across_laps(*divided(positions, self._size))
        seed, offsets = self._seed_of(lap), positions - lap * self._size
        if seed and self._size <= TABLE_LIMIT and 0 < most - least < _SHORT_REQUEST:
            return self._table(seed)[offsets]
        return self._of_seed(seed, offsets)

    def _of_seed(self, seed: int, offsets: Positions) -> Positions:
        if not seed:
            return self._first(offsets)
        return _permuted(self._keys(np.array([seed], np.uint64)), self._size, offsets)

    def _across_laps(self, laps: Positions, offsets: Positions) -> Positions:
        starts_run = np.diff(laps, prepend=-1) != 0
        runs = np.cumsum(starts_run) - 1
        seeds = np.array([*map(self._seed_of, laps[starts_run].tolist())], np.uint64)
        values = _permuted(self._keys(seeds).take(runs, 2), self._size, offsets)
        if not seeds.all():
            in_first = seeds[runs] == 0
            values[in_first] = self._first(offsets[in_first])
        return values

    def _keys(self, seeds: NDArray[np.uint64]) -> _RoundKeys:
        numbers = np.arange(_ROUND_PAIRS, dtype=np.uint64)[:, None]
        return _round_keys(draws(self._key, seeds + numbers))


def _round_keys(pairs: NDArray[np.uint64]) -> _RoundKeys:
    return np.stack((pairs >> np.uint64(32), pairs), axis=1).astype(np.uint32)


def _permuted(keys: _RoundKeys, size: int, positions: Positions) -> Positions:
    values = _encrypt(keys, size, positions)
    outside = np.flatnonzero(values >= size)
    while outside.size:
        values[outside] = _encrypt(keys.take(outside, 2, mode="clip"), size, values[outside])
        outside = outside[values[outside] >= size]
    return values


def _encrypt(keys: _RoundKeys, size: int, values: Positions) -> Positions:
    low_bits = size.bit_length() // 2
    radix, low_mask = np.uint32(((size - 1) >> low_bits) + 1), np.uint32((1 << low_bits) - 1)
    high = (values >> low_bits).astype(np.uint32)
    low = values.astype(np.uint32) & low_mask
    for high_key, low_key in keys:
        noise = _scramble(low ^ high_key)
        high += noise - noise // radix * radix  # NumPy vectorises // but not %
        np.minimum(high, high - radix, out=high)  # unsigned wrap-around makes this a modulo
        low ^= _scramble(high ^ low_key) & low_mask
    return (high.astype(np.int64) << low_bits) | low


def _scramble(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    bits *= np.uint32(0x85EBCA6B)
    bits ^= bits >> np.uint32(15)
    bits *= np.uint32(0xC2B2AE35)
    bits ^= bits >> np.uint32(16)
    return bits
