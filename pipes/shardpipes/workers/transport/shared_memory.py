"""Moving a batch from a worker process to the main process, through reusable shared memory.

The worker's `Sender` puts the large data into shared buffers, and makes a short message that says
where the data is. Those buffers are then on loan to the main process's `Receiver`. A loan ends when
nothing refers to the buffer any more, and the next request tells the worker that it may reuse it.

The memory is anonymous, so it does not count against `/dev/shm`, and is freed when its processes
end. Where such memory is not available, all the data travels in the message.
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
from shardpipes.workers.transport.batch_pickler import Array, BatchPickler
from shardpipes.workers.transport.budget import BUDGET, MOST_COST

_ALIGNMENT = 64  # the same as in torch's allocator
# The replies that wait in an OS pipe share this much of it, so that the sender need not wait.
_PIPE_BYTES = 32 << 10
# With this many buffers on loan the receiver copies instead, so that a user who keeps all batches
# does not run out of memory mappings.
_MAX_LENT = 128
_BUFFER_COST = BUDGET // (_MAX_LENT * 3 // 4)  # so that batches made ahead stay below that
# Linux limits the descriptors that all of a user's processes have in transit to the number that one
# may open. Each worker keeps to this part of that, but may send four.
_WORKERS_PER_USER = 256


# Where some bytes are: a buffer's number, a start, a size, and whether the receiver may use them
# without a copy. A bytearray holds the bytes themselves.
Segment = tuple[int, int, int, bool] | bytearray
# The end of a loan: the buffer's number, and whether the worker may write to it again.
Return = tuple[int, bool]
# The segments of the pickle and then of its arrays; the number and size of each new buffer, whose
# file descriptor follows the message; and the numbers of the buffers that the sender has discarded.
Message = tuple[list[Segment], list[tuple[int, int]], list[int]]


@dataclass(eq=False)
class _SharedBuffer(Buffer):
    """A buffer that both processes map, and that messages refer to by `number`."""

    number: int = 0
    address: int = 0  # in the worker's process


class Sender(Pool):
    """A worker's pool of shared buffers, which packs batches into messages."""

    capacity = 512

    def __init__(self) -> None:
        super().__init__()
        self._pickler, self._numbers = BatchPickler(), count()
        self._by_number: dict[int, _SharedBuffer] = {}
        self._descriptors: dict[int, int] = {}  # of buffers that the receiver has yet to map
        self._dropped: list[int] = []  # the buffers that the receiver has yet to unmap
        self._most_inline = 0  # the most bytes that `_copy` leaves in the current message
        self.cost = 0  # what the last message counts for in the worker's budget, in bytes

    def pack(self, value: Any, unreceived: int = 0) -> tuple[Message, list[int]]:
        """Return the message, and the descriptors that the caller must send after it and close.

        `unreceived` is the number of earlier messages that may still be in the pipe.
        """
        self._most_inline = _PIPE_BYTES // max(unreceived + 1, 2)
        pickled, arrays = self._pickler.pickled(value)
        with self._lock:
            segments = self._segments(pickled, arrays)
            added, self._descriptors = self._descriptors, {}
            dropped, self._dropped = self._dropped, []
            sizes = [(number, self._by_number[number].memory.size) for number in added]
        self.cost = MOST_COST if self._pickler.torch_shares else _cost(segments, len(added))
        return (segments, sizes, dropped), list(added.values())

    def take_back(self, returns: list[Return]) -> None:
        """End the loans that `Receiver.returns` has reported."""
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

    def _segments(self, pickled: bytes, arrays: list[Array]) -> list[Segment]:
        """Put the pickle and its arrays into buffers, and return where each is.

        A large tensor has a buffer of its own. The small tensors share one buffer, and the pickle
        and the NumPy arrays share another.
        """
        segments: list[Any] = [None] * (len(arrays) + 1)
        small, rest, on_loan = {}, {0: memoryview(pickled)}, set()
        for index, (raw, is_tensor) in enumerate(arrays, 1):
            # NumPy arrays are copied out, or a child that the user forks would share writes.
            if not is_tensor:
                rest[index] = raw
            elif raw.nbytes < LARGE:
                small[index] = raw
            elif (buffer := self._buffer_at(start := np.asarray(raw).ctypes.data)) is None:
                self._copy({index: raw}, True, segments)
            else:
                segments[index] = buffer.number, start - buffer.address, raw.nbytes, True
                buffer.loans += buffer not in on_loan
                on_loan.add(buffer)
        self._copy(small, True, segments)
        self._copy(rest, False, segments)
        return segments

    def _buffer_at(self, address: int) -> _SharedBuffer | None:
        """The buffer that contains `address`, or None if the data was allocated elsewhere."""
        for buffer in self._by_number.values():
            if 0 <= address - buffer.address < buffer.memory.size:
                return buffer
        return None

    def _copy(self, raws: dict[int, memoryview], lendable: bool, segments: list[Segment]) -> None:
        """Copy `raws` into one buffer, or into the message, and set `segments` at their keys."""
        size = sum(map(len, raws.values())) + _ALIGNMENT * (len(raws) - 1)
        buffer: Any = self.take(size) if size > self._most_inline else None
        if buffer is None:
            for index, raw in raws.items():
                segments[index] = bytearray(raw)
            return
        buffer.loans += 1
        target, start = buffer.memory.data, 0
        for index, raw in raws.items():
            stop = start + len(raw)
            target[start:stop] = raw
            segments[index] = buffer.number, start, len(raw), lendable
            start = stop + -stop % _ALIGNMENT


def _cost(segments: list[Segment], descriptors: int) -> int:
    """A message's bytes, or more if its buffers or descriptors would run out before memory does."""
    size, numbers = 0, set()
    for segment in segments:
        if isinstance(segment, bytearray):
            size += len(segment)
        else:
            size += segment[2]
            numbers.add(segment[0])
    if descriptors:
        in_transit = max(os.sysconf("SC_OPEN_MAX") // _WORKERS_PER_USER, 4)
        size = max(size, descriptors * BUDGET // in_transit)
    return max(size, len(numbers) * _BUFFER_COST)


class Receiver:
    """Unpacks one worker's messages in the main process, and tracks the buffers on loan."""

    # The number of forks so far. A child that was forked while a batch was alive may read that
    # batch for ever, so its buffer must not be written to again.
    forks = 0

    def __init__(self, add_mapping: Callable[[Bytes, Bytes], None] | None = None) -> None:
        self._add_mapping = add_mapping  # Gets each buffer and a second mapping of it, to pin.
        self._memory: dict[int, Bytes] = {}
        self._returns: deque[Return] = deque()
        self._lent: dict[int, weakref.ref[Bytes]] = {}

    def unpack(self, message: Message, descriptors: list[int]) -> Any:
        """Rebuild the value that `Sender.pack` was given, and close the descriptors."""
        segments, added, dropped = message
        try:
            for (number, size), descriptor in zip(added, descriptors, strict=True):
                self._memory[number] = _mapped(descriptor, size)
                if self._add_mapping is not None:
                    self._add_mapping(self._memory[number], _mapped(descriptor, size))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        may_lend, leases = len(self._lent) < _MAX_LENT, {}
        contents: list[Any] = []
        for segment in segments:
            if isinstance(segment, bytearray):
                contents.append(segment)
                continue
            number, start, size, lendable = segment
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
        """A view of a buffer. The loan ends when this view and all views of it are freed."""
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
    """Map a file into memory. Unlike `mmap`, this keeps no descriptor open."""
    return torch.from_file(f"/proc/self/fd/{descriptor}", True, size, dtype=torch.uint8).numpy()
