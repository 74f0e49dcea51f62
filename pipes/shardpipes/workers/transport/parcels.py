"""A batch as a short message, with its bulk in shared memory that is used again and again.

The memory is anonymous, so it does not count against `/dev/shm`, and goes when its processes do.
Where none can be had, everything travels in the message.
"""

import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch

from shardpipes.core.buffers import LARGE, Buffer, Bytes, Pool, copy_of, leased
from shardpipes.workers.transport.packing import Array, Packer

_ALIGNMENT = 64  # as torch's allocator has it
_SHORT_MESSAGE = 16 << 10  # a few of these fit in a pipe, so that the sender need not wait
# Beyond this the receiver copies, so that a user who keeps all batches runs out of no mappings.
_MOST_LENT = 128


# A buffer's number, a start, a size and whether it may be lent; or else the bytes themselves.
Piece = tuple[int, int, int, bool] | bytearray
# A buffer's number, and whether it may be written to again.
Return = tuple[int, bool]
# The pickle and then its arrays; the number and size of each buffer whose descriptor follows; and
# the buffers that are given up.
Parcel = tuple[list[Piece], list[tuple[int, int]], list[int]]


@dataclass(eq=False)
class _SharedBuffer(Buffer):
    number: int = 0
    address: int = 0


class Sender(Pool):
    """The worker's side."""

    capacity = 512

    def __init__(self) -> None:
        super().__init__()
        self._packer, self._numbers = Packer(), count()
        self._by_number: dict[int, _SharedBuffer] = {}
        self._descriptors: dict[int, int] = {}  # of buffers that the receiver has yet to map
        self._dropped: list[int] = []

    def pack(self, value: Any) -> tuple[Parcel, list[int]]:
        """The parcel, and the descriptors that the caller must send after it, and close."""
        pickled, arrays = self._packer.pickled(value)
        with self._lock:
            pieces = self._pieces(pickled, arrays)
            added, self._descriptors = self._descriptors, {}
            dropped, self._dropped = self._dropped, []
            sizes = [(number, self._by_number[number].memory.size) for number in added]
        return (pieces, sizes, dropped), list(added.values())

    def take_back(self, returns: list[Return]) -> None:
        with self._lock:
            for number, writable in returns:
                if (buffer := self._by_number.get(number)) is not None:
                    buffer.loans -= 1
                    if not writable:
                        self.drop(buffer)

    def allocate(self, size: int) -> Buffer | None:
        if not hasattr(os, "memfd_create"):
            return None
        descriptor = None
        try:
            descriptor = os.memfd_create("shardpipes")
            os.posix_fallocate(descriptor, 0, size)  # to fail here, and not later with SIGBUS
            memory = _mapped(descriptor, size)
        except (OSError, RuntimeError):
            if descriptor is not None:
                os.close(descriptor)
            return None
        buffer = _SharedBuffer(memory, number=next(self._numbers), address=memory.ctypes.data)
        self._by_number[buffer.number], self._descriptors[buffer.number] = buffer, descriptor
        return buffer

    def drop(self, buffer: Any) -> None:
        super().drop(buffer)
        del self._by_number[buffer.number]
        if (descriptor := self._descriptors.pop(buffer.number, None)) is None:
            self._dropped.append(buffer.number)
        else:
            os.close(descriptor)

    def _pieces(self, pickled: bytes, arrays: list[Array]) -> list[Piece]:
        """A large tensor has a buffer of its own. The small ones share one, as does the rest."""
        pieces: list[Any] = [None] * (len(arrays) + 1)
        small, rest, on_loan = {}, {0: memoryview(pickled)}, set()
        for at, (raw, is_tensor) in enumerate(arrays, 1):
            # Only tensors are lent. Users count on a forked child having its own copy of an array.
            if not is_tensor:
                rest[at] = raw
            elif raw.nbytes < LARGE:
                small[at] = raw
            elif (buffer := self._holding(start := np.asarray(raw).ctypes.data)) is None:
                self._copy({at: raw}, True, pieces)
            else:
                pieces[at] = buffer.number, start - buffer.address, raw.nbytes, True
                buffer.loans += buffer not in on_loan
                on_loan.add(buffer)
        self._copy(small, True, pieces)
        self._copy(rest, False, pieces)
        return pieces

    def _holding(self, address: int) -> _SharedBuffer | None:
        """The buffer of an array that was made in the pool."""
        for buffer in self._by_number.values():
            if 0 <= address - buffer.address < buffer.memory.size:
                return buffer
        return None

    def _copy(self, raws: dict[int, memoryview], lendable: bool, pieces: list[Piece]) -> None:
        size = sum(map(len, raws.values())) + _ALIGNMENT * (len(raws) - 1)
        buffer: Any = self.take(size) if size > _SHORT_MESSAGE else None
        if buffer is None:
            for at, raw in raws.items():
                pieces[at] = bytearray(raw)
            return
        buffer.loans += 1
        target, start = buffer.memory.data, 0
        for at, raw in raws.items():
            stop = start + len(raw)
            target[start:stop] = raw
            pieces[at] = buffer.number, start, len(raw), lendable
            start = stop + -stop % _ALIGNMENT


class Receiver:
    """The main process's side, for one worker."""

    forks = 0  # a child that was forked while a batch was alive may read it for ever

    def __init__(self, add_twin: Callable[[Bytes, Bytes], None] | None = None) -> None:
        self._add_twin = add_twin
        self._memory: dict[int, Bytes] = {}
        self._returns: deque[Return] = deque()
        self._lent: dict[int, weakref.ref[Bytes]] = {}

    def unpack(self, parcel: Parcel, descriptors: list[int]) -> Any:
        pieces, added, dropped = parcel
        try:
            for (number, size), descriptor in zip(added, descriptors, strict=True):
                self._memory[number] = _mapped(descriptor, size)
                if self._add_twin is not None:
                    self._add_twin(self._memory[number], _mapped(descriptor, size))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        may_lend, leases = len(self._lent) < _MOST_LENT, {}
        contents: list[Any] = []
        for piece in pieces:
            if isinstance(piece, bytearray):
                contents.append(piece)
                continue
            number, start, size, lendable = piece
            if number not in leases:
                leases[number] = self._lease(number)
            data = leases[number][start : start + size]
            contents.append(data if lendable and may_lend else copy_of(data))
        for number in dropped:
            del self._memory[number]
        return pickle.loads(contents[0], buffers=contents[1:])

    def returns(self) -> list[Return]:
        """The loans that have ended since the last call."""
        return [self._returns.popleft() for _ in range(len(self._returns))]

    def _lease(self, number: int) -> Bytes:
        lease, forks, returns, lent = (
            leased(self._memory[number]),
            self.forks,
            self._returns,
            self._lent,
        )
        key = id(lease)

        def ended(_: Any) -> None:
            del lent[key]
            returns.append((number, forks == Receiver.forks))

        lent[key] = weakref.ref(lease, ended)
        return lease


def _count_fork() -> None:
    Receiver.forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def _mapped(descriptor: int, size: int) -> Bytes:
    """Unlike `mmap`, this keeps no descriptor open."""
    return torch.from_file(f"/proc/self/fd/{descriptor}", True, size, dtype=torch.uint8).numpy()
