"""Random keys and numbers that are the same under every version of Python and NumPy."""

import hashlib
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Positions: TypeAlias = NDArray[np.int64]


def derive(*parts: int | str) -> int:
    """Hash `parts` to a 64-bit key, so that (seed 0, epoch 1) differs from (seed 1, epoch 0)."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def draws(key: int, counters: NDArray[Any]) -> NDArray[np.uint64]:
    """Return 64 random bits for each counter: that output of the SplitMix64 stream of `key`."""
    bits = counters.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(key)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def below(key: int, counters: NDArray[Any], bound: int) -> Positions:
    """Return a random integer in `range(bound)` for each counter."""
    return (draws(key, counters) % np.uint64(bound)).astype(np.int64)


def ints(values: NDArray[Any]) -> Iterable[int]:
    """Return an array's integers for one pass, which this makes faster than `tolist` does."""
    return np.ascontiguousarray(values, np.int64).data


def span(start: int, stop: int, step: int = 1) -> Positions:
    """Return `range(start, stop, step)` as an array of positions."""
    return np.arange(start, stop, step, dtype=np.int64)
