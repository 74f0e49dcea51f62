"""`ArrayBlock`, the block of NumPy rows that h5py and Zarr sources shuffle and buffer."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from sys import getsizeof
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes.core import memory_budget
from shardpipes.order.keys import Positions, span

# A spilled column of objects is pickled in pages of about this size, so it is never loaded whole.
_PAGE_BYTES = 64 << 10


class _SpilledObjects:
    """A column of Python objects in a temporary file, which is read by slices."""

    def __init__(self, column: NDArray[Any]) -> None:
        self._rows = _PAGE_BYTES * len(column) // _size_of(column) + 1
        self._pages = [
            memory_budget.spilled(pickle.dumps(column[start : start + self._rows]))
            for start in range(0, len(column), self._rows)
        ]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        first, skipped = divmod(rows.start, self._rows)
        pages = self._pages[first : -(-rows.stop // self._rows)]
        column = np.concatenate([pickle.loads(page[:]) for page in pages])
        return column[skipped : skipped + rows.stop - rows.start]


class _SpilledValues:
    """A column of plain values in a temporary file, which is read by slices."""

    def __init__(self, column: NDArray[Any]) -> None:
        self._dtype, self._shape, self._size = column.dtype, column.shape[1:], column[:1].nbytes
        self._bytes = memory_budget.spilled(column.reshape(-1).view(np.uint8).data)

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        data = self._bytes[rows.start * self._size : rows.stop * self._size]
        return np.frombuffer(data, self._dtype).reshape(-1, *self._shape)


@dataclass(eq=False)
class _Stored:
    """Equally long columns that several blocks may share, in memory or on disk."""

    columns: list[Any]
    length: int
    held: bool = False

    @cached_property
    def nbytes(self) -> int:
        return sum(map(_size_of, self.columns))

    def hold(self) -> None:
        """Count the columns against `memory_limit`, or move them to disk if they don't fit."""
        if not self.held and not memory_budget.fits(self, self.nbytes):
            self.columns = list(map(_spilled, self.columns))
        self.held = True


@dataclass(frozen=True, eq=False)
class ArrayBlock:
    """A `Block` of a range of the rows of some columns, or of a selection from that range."""

    stored: _Stored
    start: int
    stop: int
    positions: Positions | None = None  # counted from `start`; None for all rows, in order

    @classmethod
    def of(cls, columns: list[NDArray[Any]]) -> "ArrayBlock":
        return cls(_Stored(columns, length := len(columns[0])), 0, length)

    @classmethod
    def joined(cls, blocks: Sequence["ArrayBlock"]) -> "ArrayBlock":
        if len(blocks) == 1:
            return blocks[0]
        return cls.of(list(map(np.concatenate, zip(*map(cls._columns, blocks), strict=True))))

    def __len__(self) -> int:
        return self.stop - self.start if self.positions is None else self.positions.size

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes * (self.stop - self.start) // max(self.stored.length, 1)

    def take(self, positions: Positions) -> "ArrayBlock":
        chosen = positions if self.positions is None else self.positions[positions]
        return ArrayBlock(self.stored, self.start, self.stop, chosen)

    def slice(self, start: int, stop: int) -> "ArrayBlock":
        if self.positions is not None:
            return ArrayBlock(self.stored, self.start, self.stop, self.positions[start:stop])
        return ArrayBlock(self.stored, self.start + start, self.start + stop)

    def held(self) -> "ArrayBlock":
        """Return the same rows for buffering. They are copied unless they are all stored rows."""
        kept = self
        if self.positions is not None or len(self) < self.stored.length:
            columns, indices = self.selection()
            kept = ArrayBlock.of([column.take(indices, 0) for column in columns])
        kept.stored.hold()
        return kept

    def selection(self) -> tuple[list[NDArray[Any]], Positions]:
        """Return columns that must not be changed, and the index of each of the rows in them."""
        columns = [column[self.start : self.stop] for column in self.stored.columns]
        return columns, span(0, len(self)) if self.positions is None else self.positions

    def _columns(self) -> list[NDArray[Any]]:
        columns, indices = self.selection()
        return columns if self.positions is None else [one.take(indices, 0) for one in columns]


def _size_of(column: NDArray[Any]) -> int:
    """Return the bytes of a column, and of the objects in it."""
    if not column.dtype.hasobject:
        return column.nbytes
    if column.dtype.names:
        return sum(_size_of(column[name]) for name in column.dtype.names)
    sizes = (max(getsizeof(value), getattr(value, "nbytes", 0)) for value in column.flat)
    return column.nbytes + sum(sizes)


def _spilled(column: NDArray[Any]) -> Any:
    if not column.nbytes:
        return column
    return _SpilledObjects(column) if column.dtype.hasobject else _SpilledValues(column)
