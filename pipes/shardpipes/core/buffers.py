"""Reusing the memory of large batches, as faulting in fresh pages costs more than a copy."""

import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]

# Below this the allocator reuses memory by itself, and a copy is cheaper than the bookkeeping.
LARGE = 256 << 10
# A free buffer is discarded once it has gone unused for this many requests per buffer in the pool.
_IDLE_REQUESTS = 16


@dataclass(eq=False)
class Buffer:
    """One allocation in a `Pool`, and what is using it."""

    memory: Bytes
    # A weak reference to the array that every tensor in the buffer keeps alive.
    lease: Callable[[], Any] = lambda: None
    loans: int = 0  # how many loans to another process have yet to be returned
    taken_at: int = 0  # the number of the pool's request that last used it

    @property
    def free(self) -> bool:
        return not self.loans and self.lease() is None


class Pool:
    """Buffers in this process's own memory. A buffer is reused only when nothing refers to it."""

    capacity = 64

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self._requests = 0
        self._lock = threading.RLock()

    def lease(self, size: int) -> Bytes | None:
        """Return `size` bytes that are not reused while referenced, or None if the pool is full."""
        with self._lock:
            if (buffer := self.take(size)) is None:
                return None
            buffer.lease = weakref.ref(lease := leased(buffer.memory[:size]))
            return lease

    def take(self, size: int) -> Buffer | None:
        """Return a free buffer of at least `size` bytes, or None if the pool is full.

        The caller must hold the lock until it has leased or lent the buffer.
        """
        self._requests += 1
        if self._requests % _IDLE_REQUESTS == 0:
            stale = self._requests - _IDLE_REQUESTS * len(self.buffers)
            for unused in [old for old in self.buffers if old.taken_at < stale and old.free]:
                self.drop(unused)
        for buffer in self.buffers:
            if buffer.free and size <= buffer.memory.size <= 2 * size:
                buffer.taken_at = self._requests
                return buffer
        return self._grow(size)

    def drop(self, buffer: Buffer) -> None:
        self.buffers.remove(buffer)

    def allocate(self, size: int) -> Buffer | None:
        return Buffer(np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8))

    def _grow(self, size: int) -> Buffer | None:
        """Add a buffer. A pool at its capacity first drops a free one, or else returns None."""
        if len(self.buffers) >= self.capacity:
            if (spare := next((old for old in self.buffers if old.free), None)) is None:
                return None
            self.drop(spare)
        step = 1 << max(size.bit_length() - 3, 0)  # room for batches that grow a little
        if (buffer := self.allocate(size + -size % step)) is not None:
            buffer.taken_at = self._requests
            self.buffers.append(buffer)
        return buffer


def leased(memory: Bytes) -> Bytes:
    """Return a new array over `memory`, which stays alive for as long as any view of it does."""
    return np.frombuffer(memory.data, np.uint8)


_current: Callable[[], Pool | None] = lambda: None  # noqa: E731
_pinning_process = ContextVar("pinning process", default=0)


def use(pool: Pool | None = None) -> Pool:
    """Make `empty` and `copy_of` allocate from a pool, while the caller keeps the result."""
    global _current
    _current = weakref.ref(pool := pool or _current() or Pool())
    return pool


@contextmanager
def pinned() -> Iterator[None]:
    """Make `empty` return pinned memory in this thread. torch reuses it after the copy to a GPU."""
    token = _pinning_process.set(os.getpid())
    try:
        yield
    finally:
        _pinning_process.reset(token)


def empty(shape: tuple[int, ...], dtype: torch.dtype, size: int) -> torch.Tensor | None:
    """Return an uninitialised tensor of `size` bytes in pinned or pooled memory.

    The result is None if the tensor is small or no such memory is available.
    """
    if size >= LARGE and _pinning_process.get() == os.getpid():
        return torch.empty(shape, dtype=dtype, pin_memory=True)
    lease = _lease(size)
    return None if lease is None else as_tensor(lease).view(dtype).view(shape).detach()


def copy_of(data: Bytes) -> Bytes:
    """Copy `data`, into pooled memory if it is large and a pool is in use."""
    if (lease := _lease(data.size)) is None:
        return data.copy()
    np.copyto(lease, data)
    return lease


def _lease(size: int) -> Bytes | None:
    return None if size < LARGE or (pool := _current()) is None else pool.lease(size)


def as_tensor(array: NDArray[Any], *kept_alive: Any) -> torch.Tensor:
    """Return a tensor over `array`, whose storage keeps `array` and `kept_alive` alive."""
    tensor = torch.from_numpy(array)
    # `share_memory_` moves the storage away from `array`, to which NumPy views may still point.
    vars(tensor.untyped_storage())["_kept_alive"] = array, kept_alive
    return tensor
