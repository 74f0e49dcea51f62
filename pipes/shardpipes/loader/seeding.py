"""Running a user's sampler under one seed, without disturbing anyone else's random numbers."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from shardpipes.order.keys import derive


class _Generator(NamedTuple):
    """One interface to the random generators of Python, NumPy and torch."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


class Seeded:
    """Seeds the global generators, and those that `owners` hold, inside `with active():` only.

    Each `with` block continues the random sequence of the block before, and puts the generators'
    outside states back when it ends.
    """

    def __init__(self, key: int, owners: list[Any], *, enabled: bool) -> None:
        held = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
        distinct = {
            id(value): value for value in [torch.default_generator, random, np.random, *held]
        }
        candidates = map(_generator, distinct.values() if enabled else ())
        self._generators = [generator for generator in candidates if generator is not None]
        self._key = key
        self._states: list[Any] | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        outer_states = [generator.get() for generator in self._generators]
        for number, generator in enumerate(self._generators):
            if self._states is None:
                generator.seed(derive(self._key, number) >> 32)
            else:
                generator.set(self._states[number])
        try:
            yield
        finally:
            self._states = [generator.get() for generator in self._generators]
            for generator, state in zip(self._generators, outer_states, strict=True):
                generator.set(state)


def _generator(value: Any) -> _Generator | None:
    if isinstance(value, torch.Generator):
        return _Generator(value.get_state, value.set_state, value.manual_seed)
    if value is random or type(value) is random.Random:
        return _Generator(value.getstate, value.setstate, value.seed)
    if value is np.random or isinstance(value, np.random.RandomState):
        return _Generator(value.get_state, value.set_state, value.seed)
    if isinstance(value, np.random.Generator):
        bits: Any = value.bit_generator
        restore = partial(setattr, bits, "state")
        return _Generator(lambda: bits.state, restore, lambda seed: restore(type(bits)(seed).state))
    return None
