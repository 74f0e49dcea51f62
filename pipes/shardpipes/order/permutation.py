"""Keyed permutations of `range(size)`."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardpipes.order.keys import Positions, derive, draws, span

# A Feistel network is not uniform on tiny domains, and a table this small costs under 1 ms.
TABLE_LIMIT = 1 << 16
_ROUND_PAIRS = 3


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
        self._low_bits = size.bit_length() // 2
        self._radix = ((size - 1) >> self._low_bits) + 1

    @cached_property
    def _table(self) -> Positions:
        return shuffled(self._key, self._size)

    @cached_property
    def _keys(self) -> list[tuple[np.uint32, np.uint32]]:
        pairs = (derive(self._key, number) for number in range(_ROUND_PAIRS))
        return [(np.uint32(pair >> 32), np.uint32(pair & 0xFFFFFFFF)) for pair in pairs]

    def __call__(self, positions: Positions) -> Positions:
        if self._size <= TABLE_LIMIT:
            return self._table[positions]
        values = self._encrypt(positions)
        outside = np.flatnonzero(values >= self._size)
        while outside.size:
            values[outside] = self._encrypt(values[outside])
            outside = outside[values[outside] >= self._size]
        return values

    def _encrypt(self, values: Positions) -> Positions:
        radix, low_mask = np.uint32(self._radix), np.uint32((1 << self._low_bits) - 1)
        high = (values >> self._low_bits).astype(np.uint32)
        low = values.astype(np.uint32) & low_mask
        for high_key, low_key in self._keys:
            noise = _scramble(low ^ high_key)
            high += noise - noise // radix * radix  # NumPy vectorises // but not %
            np.minimum(high, high - radix, out=high)  # unsigned wrap-around makes this a modulo
            low ^= _scramble(high ^ low_key) & low_mask
        return (high.astype(np.int64) << self._low_bits) | low


def _scramble(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    bits *= np.uint32(0x85EBCA6B)
    bits ^= bits >> np.uint32(15)
    bits *= np.uint32(0xC2B2AE35)
    bits ^= bits >> np.uint32(16)
    return bits
