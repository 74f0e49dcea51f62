"""Running users' code under one seed, without disturbing anyone else's random numbers.

The public `getstate` of `random` and `get_state` of NumPy convert 624 numbers one by one, which
takes a hundred times as long as copying them. So the global generators' states are copied as bytes,
wherever a test shows that the bytes lie where they are expected.
"""

import ctypes
import random
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from shardpipes.order.keys import derive

T = TypeVar("T")

# The global generators, of which the functions of `random` and `np.random` are methods.
PYTHON_GENERATOR: Any = random.random.__self__  # type: ignore[attr-defined]
NUMPY_GENERATOR: Any = np.random.random_sample.__self__  # type: ignore[attr-defined]


class _Generator(NamedTuple):
    """One interface to the random generators of Python, NumPy and torch."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


class Seeded:
    """Seeds the global generators, and those that `owners` hold, inside `active` and `call` only.

    Each use continues the random sequence of the use before, and puts the generators' outside
    states back when it ends.
    """

    def __init__(self, key: int, owners: Iterable[Any] = (), *, enabled: bool = True) -> None:
        self._generators = [*_globals(), *_held_by(owners)] if enabled else []
        self._key = key
        self._states: list[Any] | None = None
        self._at_entry: list[Any] = []
        self.is_active = False

    @contextmanager
    def active(self) -> Iterator[None]:
        outer_states = self._enter()
        try:
            yield
        finally:
            self._leave(outer_states)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`. This is faster than `active`."""
        outer_states = self._enter()
        try:
            return function(*arguments)
        finally:
            self._leave(outer_states)

    def reseed(self, key: int) -> None:
        """Start the sequence of another key. Call this only inside `active` or `call`."""
        for number, generator in enumerate(self._generators):
            generator.seed(derive(key, number) >> 32)
        self._at_entry = [generator.get() for generator in self._generators]

    @property
    def drew(self) -> bool:
        """Whether the current use, or else the last one, has changed a global generator."""
        states = global_states() if self.is_active else self._states
        return states is not None and differ(self._at_entry, states)

    def _enter(self) -> list[Any]:
        outer_states = [generator.get() for generator in self._generators]
        if self._states is None:
            self.reseed(self._key)
        else:
            self._at_entry = self._states
            self._set(self._states)
        self.is_active = True
        return outer_states

    def _leave(self, outer_states: list[Any]) -> None:
        self._states = [generator.get() for generator in self._generators]
        self.is_active = False
        self._set(outer_states)

    def _set(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set(state)


def global_states() -> list[Any]:
    """Return the states of the global generators of torch, `random` and NumPy."""
    return [generator.get() for generator in _globals()]


def differ(first: list[Any], second: list[Any]) -> bool:
    """Whether two results of `global_states` differ."""
    return first[1:3] != second[1:3] or not torch.equal(first[0], second[0])


def _globals() -> tuple[_Generator, _Generator, _Generator]:
    return _TORCH, _python_generator(), _numpy_generator(NUMPY_GENERATOR._bit_generator)


def _held_by(owners: Iterable[Any]) -> Iterator[_Generator]:
    """Yield each generator that is an attribute of one of `owners`, and is not a global one."""
    held = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    for value in {id(value): value for value in held}.values():
        if isinstance(value, torch.Generator) and value is not torch.default_generator:
            yield _of_torch(value)
        elif type(value) is random.Random:
            yield _Generator(value.getstate, value.setstate, value.seed)
        elif isinstance(value, np.random.RandomState):
            yield _Generator(value.get_state, value.set_state, value.seed)
        elif isinstance(value, np.random.Generator):
            yield _of_bits(value.bit_generator)


def _of_torch(generator: torch.Generator) -> _Generator:
    return _Generator(generator.get_state, generator.set_state, generator.manual_seed)


def _of_bits(bits: Any) -> _Generator:
    restore = partial(setattr, bits, "state")
    return _Generator(lambda: bits.state, restore, lambda seed: restore(type(bits)(seed).state))


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _find(owner: Any, content: bytes) -> int:
    """Return the offset of `content` inside the object `owner`, or -1."""
    return ctypes.string_at(id(owner), type(owner).__basicsize__).find(content)


@cache
def _python_generator() -> _Generator:
    generator, example = PYTHON_GENERATOR, random.Random(0)
    *words, index = example.getstate()[1]
    content = struct.pack("i624I", index, *words)
    if (offset := _find(example, content)) < 0:
        return _Generator(generator.getstate, generator.setstate, generator.seed)
    memory = _memory(id(generator) + offset, len(content))

    def restore(state: tuple[bytes, float | None]) -> None:
        memory[:], generator.gauss_next = state

    return _Generator(lambda: (memory.tobytes(), generator.gauss_next), restore, generator.seed)


@lru_cache(1)
def _numpy_generator(bits: Any) -> _Generator:
    """Return NumPy's global generator, whose bit generator is `bits`."""
    generator, example = NUMPY_GENERATOR, np.random.RandomState(0)
    example.standard_normal()  # This makes two numbers, and keeps one beside the bit generator.
    _, words, index, has_spare, spare = example.get_state()
    content, tail = struct.pack("624Ii", *words, index), struct.pack("id", has_spare, spare)
    offset, address = _find(example, tail), example._bit_generator.ctypes.state_address
    as_expected = offset >= 0 and ctypes.string_at(address, len(content)) == content
    if type(bits) is not np.random.MT19937 or not as_expected:
        return _Generator(_numpy_state, generator.set_state, _seed_numpy)
    memory = _memory(bits.ctypes.state_address, len(content))
    spare_memory = _memory(id(generator) + offset, len(tail))

    def restore(state: tuple[bytes, bytes]) -> None:
        with bits.lock:  # Another thread may be drawing without the GIL.
            memory[:], spare_memory[:] = state

    return _Generator(lambda: (memory.tobytes(), spare_memory.tobytes()), restore, generator.seed)


def _seed_numpy(seed: int) -> None:
    """Seed NumPy's global generator, which its own `seed` does only for the usual bit generator."""
    NUMPY_GENERATOR.set_state(type(NUMPY_GENERATOR._bit_generator)(seed).state)


def _numpy_state() -> dict[str, Any]:
    """Return the state of NumPy's global generator with lists for arrays, so that `==` works."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: plain(member) for name, member in value.items()}
        return value.tolist() if isinstance(value, np.ndarray) else value

    state: dict[str, Any] = plain(NUMPY_GENERATOR.get_state(legacy=False))
    return state


_TORCH = _of_torch(torch.default_generator)
