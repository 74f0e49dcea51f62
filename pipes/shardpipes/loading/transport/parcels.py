"""A batch as a short message, with its bulk in shared memory that is used again and again.

The memory is anonymous, so it does not count against `/dev/shm`, and goes when its processes do.
Where none can be had, everything travels in the message.
"""

import io
import os
import pickle
import weakref
from collections import deque
from dataclasses import dataclass
from functools import cache
from itertools import count
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from shardpipes.core.buffers import LARGE, Buffer, Bytes, Pool, as_tensor, copy_of, leased
from shardpipes.integrations.torch_workers import is_plain

_INLINE = 2 << 10  # an array up to this size stays in the pickle
_SHORT_MESSAGE = 16 << 10  # a few of these fit in a pipe, so that the sender need not wait
# Beyond this the receiver copies, so that a user who keeps all batches runs out of no mappings.
_MOST_LENT = 128
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}

# A buffer's number, a start, a size and whether it may be lent; or else the bytes themselves.
Piece = tuple[int, int, int, bool] | bytearray
# A buffer's number, and whether it may be written to again.
Return = tuple[int, bool]


class Parcel(NamedTuple):
    pieces: list[Piece]  # the pickle, and then its arrays
    added: list[tuple[int, int]]  # the number and size of each buffer whose descriptor follows
    dropped: list[int]


@dataclass(eq=False)
class _SharedBuffer(Buffer):
    number: int = 0
    address: int = 0


class Sender(Pool):
    """The worker's side."""

    capacity = 512

    def __init__(self) -> None:
        super().__init__()
        self._numbers = count()
        self._by_number: dict[int, _SharedBuffer] = {}
        self._descriptors: dict[int, int] = {}  # of buffers that the receiver has yet to map
        self._dropped: list[int] = []

    def pack(self, value: Any) -> tuple[Parcel, list[int]]:
        """The parcel, and the descriptors that the caller must send after it, and close."""
        file, of_tensors = io.BytesIO(), []
        arrays: list[tuple[memoryview, bool]] = []

        def reduce(tensor: torch.Tensor) -> Any:
            rebuild, arguments = _reduce_tensor(tensor)
            if rebuild is as_tensor:
                of_tensors.append(arguments[0])
            return rebuild, arguments

        # Only tensors are lent. Users count on a forked child having its own copy of an array.
        def stays_inside(array: pickle.PickleBuffer) -> bool:
            if (raw := array.raw()).nbytes > _INLINE:
                arrays.append((raw, raw.nbytes >= LARGE and array in of_tensors[-1:]))
            return raw.nbytes <= _INLINE

        pickler = pickle.Pickler(file, 5, buffer_callback=stays_inside)
        reducers: dict[type, Any] = {torch.Tensor: reduce, np.ndarray: _reduce_array}
        pickler.dispatch_table = {**ForkingPickler(file).dispatch_table, **reducers}
        pickler.dump(value)
        with self._lock:
            pieces = self._pieces([(file.getbuffer(), False), *arrays])
            added, self._descriptors = self._descriptors, {}
            dropped, self._dropped = self._dropped, []
            sizes = [(number, self._by_number[number].memory.size) for number in added]
        return Parcel(pieces, sizes, dropped), list(added.values())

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

    def _pieces(self, raws: list[tuple[memoryview, bool]]) -> list[Piece]:
        """Each tensor that is lent has a buffer of its own, and all the rest share one."""
        pieces: list[Piece] = []
        size = sum(raw.nbytes for raw, lent in raws if not lent)
        crate, used = self.take(size) if size > _SHORT_MESSAGE else None, 0
        for raw, lent in raws:
            if lent:
                pieces.append(self._found(raw) or self._copied(raw, self.take(raw.nbytes), 0, lent))
            else:
                pieces.append(self._copied(raw, crate, used, lent))
                used += raw.nbytes
        return pieces

    def _found(self, raw: memoryview) -> Piece | None:
        """Where an array is that was made in the pool."""
        address = np.frombuffer(raw, np.uint8).ctypes.data
        for buffer in self._by_number.values():
            if 0 <= address - buffer.address < buffer.memory.size:
                buffer.loans += 1
                return buffer.number, address - buffer.address, raw.nbytes, True
        return None

    def _copied(
        self, raw: memoryview, taken: tuple[Any, Bytes] | None, start: int, lent: bool
    ) -> Piece:
        if taken is None:
            return bytearray(raw)
        buffer, lease = taken
        lease.data[start : start + raw.nbytes] = raw
        buffer.loans += 1
        return buffer.number, start, raw.nbytes, lent


class Receiver:
    """The main process's side, for one worker."""

    forks = 0  # a child that was forked while a batch was alive may read it for ever

    def __init__(self) -> None:
        self._memory: dict[int, Bytes] = {}
        self._returns: deque[Return] = deque()
        self._lent: set[weakref.ref[Bytes]] = set()

    def unpack(self, parcel: Parcel, descriptors: list[int]) -> Any:
        try:
            for (number, size), descriptor in zip(parcel.added, descriptors, strict=True):
                self._memory[number] = _mapped(descriptor, size)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        pickled, *arrays = map(self._bytes_of, parcel.pieces)
        for number in parcel.dropped:
            del self._memory[number]
        return pickle.loads(pickled, buffers=arrays)

    def returns(self) -> list[Return]:
        """The loans that have ended since the last call."""
        return [self._returns.popleft() for _ in range(len(self._returns))]

    def _bytes_of(self, piece: Piece) -> Any:
        if isinstance(piece, bytearray):
            return piece
        number, start, size, lendable = piece
        memory = self._memory[number]
        if not lendable or len(self._lent) >= _MOST_LENT:
            self._returns.append((number, True))
            return copy_of(memory[start : start + size])
        lease, forks, returns, lent = (
            leased(memory, start, size),
            self.forks,
            self._returns,
            self._lent,
        )

        def ended() -> None:
            lent.discard(finalizer)
            returns.append((number, forks == Receiver.forks))

        finalizer: Any = weakref.finalize(lease, ended)
        finalizer.atexit = False
        lent.add(finalizer)
        return lease


def _count_fork() -> None:
    Receiver.forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def _mapped(descriptor: int, size: int) -> Bytes:
    """Unlike `mmap`, this keeps no descriptor open."""
    return torch.from_file(f"/proc/self/fd/{descriptor}", True, size, dtype=torch.uint8).numpy()


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    usable = array.flags.writeable and (array.flags.forc or array.dtype.hasobject)
    return (array if usable else array.copy()).__reduce_ex__(5)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if not is_plain(tensor):
        return reduce_tensor(tensor)
    if not tensor.numel():
        return _empty, (tuple(tensor.shape), tensor.dtype)
    if not tensor.is_contiguous():  # an order of strides, such as channels_last, is kept
        order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        dense = tensor.permute(order).contiguous()
        return _permuted, (dense, np.argsort(order).tolist())
    dtype, tensor = tensor.dtype, tensor.resolve_conj().resolve_neg()
    array = (tensor if _in_numpy(dtype) else tensor.view(_SAME_SIZE[dtype.itemsize])).numpy()
    return as_tensor, (pickle.PickleBuffer(array.data), dtype, array.shape)


@cache
def _in_numpy(dtype: torch.dtype) -> bool:
    return hasattr(np, str(dtype).removeprefix("torch."))


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def _permuted(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    return tensor.permute(order).detach()
