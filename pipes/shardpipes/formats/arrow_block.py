"""`Table`, the block of Arrow rows that Parquet and Arrow sources shuffle and buffer.

Joining and permuting blocks only changes row positions. The rows are copied once, when they are
needed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardpipes.core import memory_budget
from shardpipes.core.arrow import arrow_module, values_of
from shardpipes.formats.arrow_types import with_large_offsets
from shardpipes.formats.dicts import dicts_of
from shardpipes.order.keys import Positions, span
from shardpipes.order.routing import edges_of, groups, segment_of

_MOST_BYTES_AT_ONCE = 32 << 20
_ROWS_AT_ONCE = 1024  # So many rows' Python values still fit in the CPU's cache.
_LARGE_OFFSET_BYTES = 1 << 31
# Lists of numbers are copied as bytes if each chunk of their column has about this many values.
_MANY_VALUES = 1 << 14


@dataclass(eq=False)
class _Stored:
    """An Arrow table that several blocks may share, in memory or on disk."""

    content: Any  # an Arrow table, or a `Spilled` if it was moved to disk
    length: int
    nbytes: int
    held: bool = False

    def hold(self) -> None:
        """Count the table against `memory_limit`, or move it to disk if it doesn't fit."""
        if not self.held and not memory_budget.fits(self, self.nbytes):
            arrow = arrow_module()
            sink = arrow.BufferOutputStream()
            with arrow.ipc.new_stream(sink, self.content.schema) as out:
                out.write_table(self.content)
            self.content = memory_budget.spilled(sink.getvalue())
        self.held = True

    def loaded(self) -> Any:
        if not isinstance(self.content, memory_budget.Spilled):
            return self.content
        arrow = arrow_module()
        return arrow.ipc.open_stream(arrow.py_buffer(self.content.mapped())).read_all()


class _Slice(NamedTuple):
    """A range of consecutive rows of a stored table."""

    stored: _Stored
    start: int
    length: int

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes * self.length // max(self.stored.length, 1)

    def arrow(self) -> Any:
        table = self.stored.loaded()
        return table if self.length == self.stored.length else table.slice(self.start, self.length)


@dataclass(frozen=True, eq=False)
class Table:
    """A `Columnar` block: a selection of the rows of one or more Arrow tables."""

    slices: tuple[_Slice, ...]
    positions: Positions | None = None  # into the concatenated slices; None for all rows, in order

    @classmethod
    def of(cls, table: Any) -> "Table":
        stored = _Stored(table, table.num_rows, table.get_total_buffer_size())
        return cls((_Slice(stored, 0, stored.length),))

    @classmethod
    def joined(cls, blocks: Sequence["Table"]) -> "Table":
        slices = tuple(chain.from_iterable(block.slices for block in blocks))
        if all(block.positions is None for block in blocks):
            return cls(slices)
        positions, start = [], 0
        for block in blocks:
            stop = start + block._stored_rows
            positions.append(
                span(start, stop) if block.positions is None else block.positions + start
            )
            start = stop
        return cls(slices, np.concatenate(positions))

    def __len__(self) -> int:
        return self._stored_rows if self.positions is None else self.positions.size

    @property
    def _stored_rows(self) -> int:
        return sum(table_slice.length for table_slice in self.slices)

    @property
    def nbytes(self) -> int:
        return sum(table_slice.nbytes for table_slice in self.slices)

    def take(self, positions: Positions) -> "Table":
        return Table(
            self.slices, positions if self.positions is None else self.positions[positions]
        )

    def slice(self, start: int, stop: int) -> "Table":
        if self.positions is not None:
            return Table(self.slices, self.positions[start:stop])
        if len(self.slices) > 1:
            return self.take(span(start, stop))
        [(stored, first, _)] = self.slices
        return Table((_Slice(stored, first + start, stop - start),))

    def cut(self, edges: Sequence[int]) -> Iterator["Table"]:
        """Return an iterator over the blocks of rows between consecutive `edges`.

        A small block is copied first, since one `take` for all rows costs less than one for each
        batch.
        """
        at_once = (
            self.positions is not None and len(edges) > 2 and self.nbytes <= _MOST_BYTES_AT_ONCE
        )
        whole = Table.of(self.arrow()) if at_once else self
        return (whole.slice(start, stop) for start, stop in pairwise(edges))

    def held(self) -> "Table":
        """Return the same rows for buffering: within `memory_limit`, or else on disk.

        They are copied unless they are all the rows of one table, in order.
        """
        kept = self if self._is_whole else Table.of(self.arrow(own=True))
        kept.slices[0].stored.hold()
        return kept

    @property
    def is_picked(self) -> bool:
        return self.positions is not None

    @property
    def _is_whole(self) -> bool:
        return (
            self.positions is None
            and len(self.slices) == 1
            and len(self) == self.slices[0].stored.length
        )

    def arrow(self, *, own: bool = False) -> Any:
        if self.positions is None and len(self.slices) == 1 and (self._is_whole or not own):
            return self.slices[0].arrow()
        positions = span(0, len(self)) if self.positions is None else self.positions
        size = self.nbytes
        if 4 * positions.size < self._stored_rows and len(self.slices) > 1:
            tables, positions = self._used(positions)
            size = sum(taken.get_total_buffer_size() for taken in tables)
        else:
            tables = [table_slice.arrow() for table_slice in self.slices]
        arrow = arrow_module()
        table = arrow.concat_tables(tables)
        if size >= _LARGE_OFFSET_BYTES:
            table = table.cast(
                arrow.schema(
                    [(field.name, with_large_offsets(field.type)) for field in table.schema]
                )
            )
        return _taken(table, positions)

    def _used(self, positions: Positions) -> tuple[list[Any], Positions]:
        """Take only the rows at `positions` from each slice.

        Return those tables, and the position of each row in their concatenation.
        """
        edges = edges_of(np.array([table_slice.length for table_slice in self.slices]))
        tables, new_positions, start = [], np.empty_like(positions), 0
        for number, indexes in groups(segment_of(edges, positions)):
            tables.append(_taken(self.slices[number].arrow(), positions[indexes] - edges[number]))
            new_positions[indexes] = span(start, start := start + indexes.size)
        return tables, new_positions

    def rows(self) -> Iterator[dict[str, Any]]:
        table = self.arrow()
        names = table.column_names
        batches = table.to_batches(_ROWS_AT_ONCE)
        return dicts_of(names, (map(values_of, names, batch.columns) for batch in batches))


def _taken(table: Any, positions: Positions) -> Any:
    """Return `table.take(positions)`.

    Arrow copies the numbers in lists one by one, but bytes a whole row at a time. So long lists,
    such as of tokens, are taken as bytes, which is several times as fast.
    """
    fields = {
        number: table.field(number)
        for number, column_type in enumerate(table.schema.types)
        if column_type.num_fields == 1 and _has_long_lists(table[number], positions.size)
    }
    arrow = arrow_module()
    for number, field in fields.items():
        chunks = arrow.chunked_array(map(_as_bytes, table[number].chunks))
        table = table.set_column(number, field.name, chunks)
    # Arrow would check the positions again for each column, which costs a third of the copy.
    if positions.size and not 0 <= positions.min() <= positions.max() < table.num_rows:
        raise IndexError(f"a position is outside the table's {table.num_rows} rows")
    narrow = positions.astype(np.min_scalar_type(table.num_rows))
    table = arrow_module("compute").take(table, narrow, boundscheck=False)
    for number, field in fields.items():
        lists = [_as_lists(chunk, field.type) for chunk in table[number].chunks]
        table = table.set_column(number, field, arrow.chunked_array(lists, field.type))
    return table


def _has_long_lists(column: Any, rows: int) -> bool:
    """Whether a column has lists of numbers and no null, and `rows` of them have many values."""
    types = arrow_module().types
    if column.null_count or not (types.is_list(column.type) or types.is_large_list(column.type)):
        return False
    if not (types.is_integer(inner := column.type.value_type) or types.is_floating(inner)):
        return False
    values = [chunk.flatten() for chunk in column.chunks]
    many = sum(map(len, values)) * rows > _MANY_VALUES * len(values) * len(column)
    return many and all(len(chunk) and not chunk.null_count for chunk in values)


def _as_bytes(lists: Any) -> Any:
    arrow, values = arrow_module(), lists.values
    offsets = (lists.offsets.to_numpy().astype(np.int64) + values.offset) * values.type.byte_width
    buffers = [None, arrow.py_buffer(offsets), values.buffers()[1]]
    return arrow.Array.from_buffers(arrow.large_binary(), len(lists), buffers)


def _as_lists(strings: Any, list_type: Any) -> Any:
    """Undo `_as_bytes`, for the result of a `take`."""
    arrow, inner = arrow_module(), list_type.value_type
    _, edges, data = strings.buffers()
    offsets = np.frombuffer(edges, np.int64, len(strings) + 1) // inner.byte_width
    values = arrow.Array.from_buffers(inner, int(offsets[-1]), [None, data])
    kind = arrow.ListArray if arrow.types.is_list(list_type) else arrow.LargeListArray
    return kind.from_arrays(offsets, values, list_type)
