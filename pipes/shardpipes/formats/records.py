"""`Records`, the block of unparsed records that file sources shuffle and buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from operator import getitem
from typing import Any

import numpy as np

from shardpipes.core import memory_budget
from shardpipes.formats.base import Record
from shardpipes.order.keys import Positions
from shardpipes.order.routing import edges_of

# The columns of `Records.table`.
_BUFFER, _START, _END, _FILE, _NUMBER = range(5)
# The bytes that a record takes in the table, and in a permutation of the table.
_BOOKKEEPING = 48
# From this size on, a memoryview of a record costs less than a copy.
_LONG_RECORD = 2048


class _Buffer:
    """Bytes that several blocks may share. They count against `memory_limit` only once."""

    def __init__(self, data: bytes) -> None:
        self.data: Any = data
        self._held = False

    def hold(self, *, viewed: bool) -> None:
        """Count the bytes against `memory_limit`, or move them to disk if they don't fit.

        With `viewed`, records are sliced out as memoryviews, and not copied.
        """
        if not self._held:
            self._held = True
            if not memory_budget.fits(self, len(self.data)):
                self.data = memory_budget.spilled(self.data)
            elif viewed:
                self.data = memoryview(self.data)


@dataclass(frozen=True, eq=False)
class Records:
    """A `Block` of byte ranges in shared buffers. Selecting and joining copy no record."""

    buffers: tuple[_Buffer, ...]
    table: Positions  # a row for each record: buffer, start, end, file, and number in that file

    @classmethod
    def of(
        cls, data: bytes, starts: Positions, ends: Positions, files: Any, numbers: Positions
    ) -> "Records":
        table = np.empty((starts.size, 5), np.int64)
        for column, values in enumerate[Any]((0, starts, ends, files, numbers)):
            table[:, column] = values
        return cls((_Buffer(data),), table)

    @classmethod
    def joined(cls, blocks: Sequence["Records"]) -> "Records":
        table = np.concatenate([np.empty((0, 5), np.int64), *(block.table for block in blocks)])
        first_buffers = edges_of(np.array([len(block.buffers) for block in blocks]))[:-1]
        table[:, _BUFFER] += np.repeat(first_buffers, [len(block) for block in blocks])
        return cls(tuple(chain.from_iterable(block.buffers for block in blocks)), table)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def nbytes(self) -> int:
        return int(self._sizes.sum())

    @property
    def files(self) -> Positions:
        return self.table[:, _FILE]

    @property
    def numbers(self) -> Positions:
        return self.table[:, _NUMBER]

    @property
    def _sizes(self) -> Positions:
        return self.table[:, _END] - self.table[:, _START]

    def take(self, positions: Positions) -> "Records":
        return Records(self.buffers, self.table.take(positions, axis=0))

    def slice(self, start: int, stop: int) -> "Records":
        return Records(self.buffers, self.table[start:stop])

    def contents(self) -> Iterator[Record]:
        """Return an iterator over the bytes of each record."""
        buffer_indexes, starts, ends = self.table[:, : _END + 1].T.tolist()
        data = [buffer.data for buffer in self.buffers]
        return map(getitem, map(data.__getitem__, buffer_indexes), map(slice, starts, ends))

    def held(self) -> "Records":
        """Return the same records for buffering: within `memory_limit`, or else on disk.

        They are copied only if they fill less than three quarters of their buffers.
        """
        kept, size = self, self.nbytes
        if not len(self):
            return Records.joined([])
        if len(self.buffers) > 1:
            used = np.bincount(self.table[:, _BUFFER], minlength=len(self.buffers)) > 0
            kept = Records(tuple(compress(self.buffers, used.tolist())), self.table.copy())
            kept.table[:, _BUFFER] = (used.cumsum() - 1)[self.table[:, _BUFFER]]
        if 4 * size < 3 * sum(len(buffer.data) for buffer in kept.buffers):
            data, ends = b"".join(self.contents()), np.cumsum(sizes := self._sizes)
            kept = Records.of(data, ends - sizes, ends, self.files, self.numbers)
        for buffer in kept.buffers:
            buffer.hold(viewed=size >= _LONG_RECORD * len(self))
        memory_budget.fits(kept.table, _BOOKKEEPING * len(self), regardless=True)
        return kept
