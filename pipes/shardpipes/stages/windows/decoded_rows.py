"""Keeping the rows of a table in files as arrays, for all the windows that share them.

Rows are read in pages, which are ranges of one part. A request for windows asks the source for the
pages that no waiting request has asked for. They are freed when the last such request is served,
unless the table is small enough for `KeptRows`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from math import ceil
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from shardpipes import settings
from shardpipes.core import memory_budget
from shardpipes.core.arrow import arrow_module, values_of
from shardpipes.core.view import View
from shardpipes.errors import DataError
from shardpipes.order.keys import Positions, span
from shardpipes.order.routing import edges_of, groups, segment_of
from shardpipes.stages.columns.column_arrays import ColumnConverter
from shardpipes.stages.windows.fields import is_numeric, joined
from shardpipes.stages.windows.kept_rows import KeptRows
from shardpipes.stages.windows.offsets import Offsets

# Both are in blocks of the source's shuffle, whose size is bounded in bytes.
_PAGES_IN_A_BLOCK = 64
_MOST_BLOCKS = 8
# The source makes a few copies of what it gathers. Below this `memory_limit`, it gets less to do.
_LIMIT_FOR_A_BLOCK = 512 << 20


class Rows(NamedTuple):
    """Columns that hold some ranges of the source's rows."""

    columns: dict[str, Any]
    starts: Positions  # the first row of each range, in ascending order
    stops: Positions
    shifts: Positions  # added to a row of a range, this gives its index in the columns

    @classmethod
    def whole(cls, columns: dict[str, Any], first: int, length: int) -> "Rows":
        """Return the `length` rows that begin at index `first` of `columns`."""
        return cls(columns, np.array([0]), np.array([length]), np.array([first]))

    @classmethod
    def joined(cls, all_rows: Sequence["Rows"]) -> "Rows":
        if len(all_rows) == 1:
            return all_rows[0]
        columns, starts, stops, shifts = zip(*all_rows, strict=True)
        firsts = edges_of(np.array([(rows.stops - rows.starts).sum() for rows in all_rows]))
        order = np.argsort(np.concatenate(starts))
        ranges = starts, stops, list(map(np.add, shifts, firsts))
        return cls(
            _joined_columns(columns),
            *(np.concatenate(values)[order] for values in ranges),
        )

    def indices(self, rows: Positions, offsets: Offsets) -> Positions:
        """Return the index in the columns for each of `offsets.rows`."""
        if self.starts.size == 1:
            return rows + self.shifts[0] if self.shifts[0] else rows
        ranges = segment_of(self.starts, rows[:, 0])
        indices = rows + self.shifts[ranges, None]
        least, most = rows[:, offsets.steps.argmin()], rows[:, offsets.steps.argmax()]
        crossing = np.flatnonzero((least < self.starts[ranges]) | (most >= self.stops[ranges]))
        indices[crossing] = rows[crossing] + self.shifts[segment_of(self.starts, rows[crossing])]
        return indices


class _Read:
    """One request to the source, for ascending ranges of rows. `rows` carries it out."""

    def __init__(self, source: View, starts: Positions, stops: Positions) -> None:
        gaps = starts[1:] != stops[:-1]
        self._starts, self._stops = starts[np.append(True, gaps)], stops[np.append(gaps, True)]
        edges = edges_of(sizes := self._stops - self._starts)
        self._shifts, self.size = edges[:-1] - self._starts, int(edges[-1])
        assert source.shortcuts.gather is not None
        positions = span(0, self.size) - self._shifts.repeat(sizes)
        share = max(settings.current.memory_limit / _LIMIT_FOR_A_BLOCK, 1 / _PAGES_IN_A_BLOCK)
        most = ceil(source.arrangement.block_size * share) if share < 1 else self.size
        pieces = np.split(positions, range(most, self.size, most))
        self._pieces = [source.shortcuts.gather(piece, [piece.size]) for piece in pieces]

    @cached_property
    def rows(self) -> Rows:
        pieces = list(map(_columns_of, self._pieces))
        columns = pieces[0] if len(pieces) == 1 else _joined_columns(pieces)
        return Rows(columns, self._starts, self._stops, self._shifts)


class DecodedRows:
    """Reads the rows that windows need from `source`, which gathers Arrow blocks or tensors."""

    def __init__(self, source: View, offsets: Offsets, kept: KeptRows) -> None:
        self._source, self._offsets, self._kept = source, offsets, kept
        block, parts = source.arrangement.block_size, edges_of(source.files_of_parts()[0])
        self._edges = np.union1d(parts, np.arange(0, source.length, block // _PAGES_IN_A_BLOCK + 1))
        self._most_rows = _MOST_BLOCKS * block
        # The reads that some request still needs, by number, and the last read of each page.
        self._reads: WeakValueDictionary[int, _Read] = WeakValueDictionary()
        self._read_of, self._numbers = np.full(self._edges.size - 1, -1), count()
        self._latest: tuple[list[_Read], Rows] | None = None

    def request(self, positions: Positions) -> Callable[[], Rows]:
        """Register a request for windows. Calling the result reads their rows."""
        pages = self._pages_of(positions)
        if self._kept.has(self._edges[pages], self._edges[pages + 1]):
            return lambda: Rows.whole(self._kept.columns, 0, self._source.length)
        reads = dict(self._reads.items())
        if (new := pages[~np.isin(self._read_of[pages], list(reads))]).size:
            starts, stops = self._edges[new], self._edges[new + 1]
            if (stops - starts).sum() + sum(read.size for read in reads.values()) > self._most_rows:
                # The windows are scattered, so pages would hold many rows that none of them needs.
                rows = np.unique(self._offsets.rows(positions)[0])
                own = _Read(self._source, rows, rows + 1)
                return lambda: own.rows
            self._read_of[new] = number = next(self._numbers)
            reads[number] = self._reads[number] = _Read(self._source, starts, stops)
        needed = [reads[number] for number in np.unique(self._read_of[pages]).tolist()]
        return lambda: self._rows_of(needed)

    def _pages_of(self, positions: Positions) -> Positions:
        """Return the pages that the windows at `positions` need, in ascending order."""
        pages = segment_of(self._edges, positions := np.sort(positions))
        firsts, lasts = self._edges[pages], self._edges[pages + 1] - 1
        leaving = positions[self._offsets.leaving(positions, firsts, lasts)]
        # A page's outermost windows count too. Else later requests would add the pages next to it
        # one by one, and each would make `_rows_of` copy all the rows again.
        is_new = np.diff(pages, prepend=-1) != 0
        rows, _ = self._offsets.rows(np.concatenate((firsts[is_new], lasts[is_new], leaving)))
        return np.unique(segment_of(self._edges, rows.ravel()))

    def _rows_of(self, reads: list[_Read]) -> Rows:
        if self._latest is None or not set(reads) <= set(self._latest[0]):
            self._latest = None  # This frees the memory first.
            self._latest = reads, self._joined([read.rows for read in reads])
        return self._latest[1]

    def _joined(self, all_rows: list[Rows]) -> Rows:
        """Join the rows among the kept ones if they fit there, and else in new arrays."""
        kept, length = self._kept, self._source.length
        if all(kept.add(rows.columns, rows.starts, rows.stops, length) for rows in all_rows):
            return Rows.whole(kept.columns, 0, length)
        return Rows.joined(all_rows)


def _columns_of(blocks: Iterator[Any]) -> dict[str, Any]:
    """Return the columns of the one block that a request to the source gives."""
    [block] = blocks
    if isinstance(block, dict):
        return {name: _held(tensor.numpy()) for name, tensor in block.items()}
    table = block.arrow()
    return {name: _held(_values(name, table[name])) for name in table.column_names}


def _joined_columns(pieces: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {name: _held(*(columns[name] for columns in pieces)) for name in pieces[0]}


def _held(*pieces: Any) -> Any:
    """Join the pieces of a column within `memory_limit`, or on disk if they don't fit."""
    first = pieces[0]
    is_array = all(map(is_numeric, pieces)) and len({(p.dtype, p.shape[1:]) for p in pieces}) == 1
    if not (is_array and first.size):
        return joined(pieces) if pieces[1:] else first
    shape = (sum(map(len, pieces)), *first.shape[1:])
    column = np.empty(shape, first.dtype) if pieces[1:] else first  # Empty, it takes no memory.
    if memory_budget.fits(column, column.nbytes):
        return np.concatenate(pieces, out=column) if pieces[1:] else first
    stored = memory_budget.spilled(*(piece.reshape(-1).view(np.uint8).data for piece in pieces))
    return np.frombuffer(stored.mapped(), first.dtype).reshape(shape)


def _values(name: str, column: Any) -> Any:
    """Return an Arrow column as one array if it can be, and else as a list.

    A row's value is the same either way: a number or a list of them is NumPy's, in its own dtype.
    """
    types = arrow_module().types
    if types.is_struct(column.type) or column.null_count == len(column):
        return values_of(name, column)
    try:
        return replace(ColumnConverter.named(name, None, None, False), writable=False).array(column)
    except DataError:  # It has nulls, or lists of several lengths.
        if len(column) == 1:
            return values_of(name, column)
    labels = column.is_valid().to_numpy(zero_copy_only=False)
    if not column.null_count and (types.is_list(column.type) or types.is_large_list(column.type)):
        labels = arrow_module("compute").list_value_length(column).to_numpy()
    if labels.min() == labels.max():  # The cause lies deeper, so look for it by halving.
        labels = span(0, len(column)) < len(column) // 2
    values = np.empty(len(column), object)
    for _, rows in groups(labels.astype(np.int64)):
        values[rows] = np.fromiter(_values(name, column.take(rows)), object, rows.size)
    return values.tolist()
