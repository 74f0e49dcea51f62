"""Keeping the batches that a worker makes ahead within a memory budget.

The loader sends many requests in advance, before anyone knows how large their batches will be. So
the worker counts the bytes of each reply, and pauses while `BUDGET` is used up. The loader tells it
when it has taken a reply. `Outbox` is the loader's side of that, and `Inbox` is the worker's.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
import torch

from shardpipes.state.requests import Request
from shardpipes.torch_compat.torch_workers import is_plain

BUDGET = 64 << 20  # bytes for each worker
MAX_PREFETCH = 64  # More requests could fill the OS pipe while the worker waits to reply.
# No reply counts for more than this, so a worker can always be two batches ahead.
MOST_COST = BUDGET // 2
_REPORTED_COST = BUDGET // 32  # The worker is told at once when this much has been released.
# A request may wait for others, to share their message, while the worker has this many for each.
_SENT_PER_HELD = 8
_SAMPLED, _DEEPEST, _OBJECT_BYTES = 4, 5, 64

# New requests, each with the number of its pass; the cost of the replies that were taken since the
# last update; how many replies have been received in all; and whether all requests are withdrawn.
Update: TypeAlias = tuple[list[tuple[int, tuple[Any, ...]]], int, int, bool]


class Unserved(Enum):
    """The reply to a request that was withdrawn before the worker began it."""

    WITHDRAWN = 0


class Outbox(ABC):
    """The base of a worker's handle, which sends it requests and says which replies were taken.

    Unless `is_budgeted`, every request is sent at once, and the worker never pauses.
    """

    most_depth = MAX_PREFETCH  # how many requests it may have by default

    def __init__(self, is_budgeted: bool) -> None:
        self._is_budgeted = is_budgeted
        self._held: list[tuple[int, tuple[Any, ...]]] = []
        self._costs: deque[int] = deque()  # of the replies that were received and not released
        self._sent = self._received = self._released = 0

    def send(self, pass_number: int, request: Request) -> None:
        self._held.append((pass_number, tuple(request)))
        if not self._is_budgeted or self._is_due():
            self._flush()

    def release(self) -> None:
        """Note that the loader has taken a reply, which makes room for another."""
        self._released += self._costs.popleft()
        if self._is_budgeted and self._is_due():
            self._flush()

    def withdraw(self) -> None:
        """Make the worker answer the requests that it has not begun with `WITHDRAWN`."""
        if self._held or self._sent > self._received:
            self._flush(withdraws=True)

    @abstractmethod
    def _write(self, update: Update) -> None:
        """Pass an update to the worker's `Inbox`."""

    def _note_reply(self, reply: Any, cost: int) -> None:
        """Count a reply that was received. This may run in the pinning thread."""
        if reply is not Unserved.WITHDRAWN:
            self._costs.append(cost)
        self._received += 1

    def _is_due(self) -> bool:
        unanswered = self._sent - self._received
        return len(self._held) * _SENT_PER_HELD > unanswered or self._released >= _REPORTED_COST

    def _flush(self, withdraws: bool = False) -> None:
        update = self._held, self._released, self._received, withdraws
        self._sent += len(self._held)
        self._held, self._released = [], 0
        self._write(update)


class Inbox:
    """A worker's requests. `read` waits for an update, and returns None if the worker must end."""

    def __init__(self, read: Callable[[], Update | None], can_read: Callable[[], Any]) -> None:
        self._read, self._can_read = read, can_read
        self._waiting: deque[tuple[int, Request | None]] = deque()
        self._cost = self._answered = self._received = 0

    @property
    def unreceived(self) -> int:
        """How many replies may still be on their way to the loader."""
        return self._answered - self._received

    def __iter__(self) -> Iterator[tuple[int, Request | None]]:
        """Yield each request once there is room for its reply. It is None if it was withdrawn."""
        while True:
            while not self._is_ready() or self._can_read():
                if (update := self._read()) is None:
                    return
                requests, released, self._received, withdraws = update
                self._cost -= released
                self._waiting += [(number, Request(*fields)) for number, fields in requests]
                if withdraws:
                    self._waiting = deque((number, None) for number, _ in self._waiting)
            yield self._waiting.popleft()
            self._answered += 1

    def charge(self, size: int) -> int:
        """Count a reply of `size` bytes, and return its cost, which must be sent with it."""
        self._cost += (cost := min(size, MOST_COST))
        return cost

    def _is_ready(self) -> bool:
        if not self._waiting:
            return False
        # The loader waits for the batch of a request with samples before it takes any other.
        request = self._waiting[0][1]
        return self._cost < BUDGET or request is None or request.samples is not None


def estimated_bytes(batch: Any, depth: int = 0) -> int:
    """The size of a batch that is not pickled. One that can't be measured has the `MOST_COST`.

    A view, such as a crop, counts for all the memory that it keeps alive.
    """
    if isinstance(batch, torch.Tensor):
        return batch.untyped_storage().nbytes() if is_plain(batch) else MOST_COST
    if isinstance(batch, np.ndarray):
        if isinstance(batch.base, np.ndarray | torch.Tensor | bytes):
            return estimated_bytes(batch.base)
        return MOST_COST if batch.dtype.hasobject else batch.nbytes
    if isinstance(batch, str | bytes | bytearray):
        return _OBJECT_BYTES + len(batch)
    if batch is None or isinstance(batch, int | float | np.generic):
        return _OBJECT_BYTES
    if depth == _DEEPEST or not isinstance(batch, list | tuple | Mapping):
        return MOST_COST
    if isinstance(batch, Mapping):
        return sum(estimated_bytes(value, depth + 1) for value in batch.values())
    # The items of a long list are taken to be alike.
    sampled = batch if len(batch) <= 4 * _SAMPLED else batch[:: len(batch) // _SAMPLED]
    return (
        sum(estimated_bytes(one, depth + 1) for one in sampled) * len(batch) // (len(sampled) or 1)
    )
