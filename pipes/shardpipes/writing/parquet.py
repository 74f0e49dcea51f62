"""The writer of Parquet shards.

A row group can't be removed once it is written, and only encoding shows its size. So a row group
that might overfill the shard is first encoded in memory, as a trial.
"""

import io
import math
from typing import Any, NamedTuple

from shardpipes.core.arrow import arrow_module
from shardpipes.writing import columns
from shardpipes.writing.batches import Batch
from shardpipes.writing.shards import ShardWriter, WriterSettings
from shardpipes.writing.values import UnwritableSample, fields_of

SCHEMA = "schema.arrow"

_GROUP_BYTES = 32 << 20  # in memory
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 4096, 1 << 20
_FULL = 1 / 16  # a shard is full when at most this fraction of `max_bytes` is left
# The most that a column adds to the footer for a row group: two 4 KiB statistics, and offsets.
_COLUMN_BYTES = 9 << 10
_OFFSET_BYTES = 32  # by which a column's offsets can be longer than in a file of one row group


class _Group(NamedTuple):
    """A table to be written as one row group, and the bytes that it will take in the file."""

    table: Any
    data_bytes: int
    footer_bytes: int
    is_tried: bool = True  # whether the sizes come from a trial, and not from an estimate

    @property
    def size(self) -> int:
        return self.data_bytes + self.footer_bytes


class ParquetWriter(ShardWriter):
    """A writer that buffers samples as Arrow tables, and stores them in row groups."""

    options = ("schema",)

    def __init__(self, settings: WriterSettings) -> None:
        super().__init__(settings)
        self._schema = self._stated = settings.options.get("schema")
        if self._schema is not None and not isinstance(self._schema, arrow_module().Schema):
            raise TypeError(f"schema must be a pyarrow.Schema, not {self._schema!r}")
        self._rows: list[Any] = []
        self._rows_at_once = 1
        self._tables: list[Any] = []
        self._held_bytes = 0  # the size of `_tables`
        self._size_ratio = 1.0  # bytes on disk for each byte in memory, at the last trial
        self._leaves = 0  # the number of columns, counting each nested field
        self._footer_bytes = 0
        self._room = settings.max_bytes  # the bytes left in the current shard

    def add(self, sample: Any) -> None:
        if type(sample) is not dict or not sample:
            sample = _row(sample)
        self._rows.append(columns.detached(sample))
        if len(self._rows) >= self._rows_at_once:
            self._convert()
            self._drain(ending=False)

    def add_batch(self, batch: Batch) -> None:
        self._convert()
        self._hold(columns.table_of_batch(batch, self._stated))
        self._drain(ending=False)

    def finish(self) -> None:
        self._convert()
        self._drain(ending=True)
        super().finish()

    def _convert(self) -> None:
        """Convert the buffered rows to a table, and choose how many rows to convert next time."""
        if rows := len(self._rows):
            table, self._rows = columns.table_of(self._rows, self._stated), []
            wanted = (
                min(self.settings.max_bytes * _FULL, _BYTES_AT_ONCE) * rows / (table.nbytes + 1)
            )
            self._rows_at_once = min(int(wanted) + 1, 2 * rows, _ROWS_AT_ONCE)
            self._hold(table)

    def _hold(self, table: Any) -> None:
        if self._schema is not None:
            table = columns.fitted(table, self._schema, stated=self._stated is not None)
        self._tables.append(table)
        self._held_bytes += max(table.nbytes, len(table))

    def _is_due(self) -> bool:
        """Whether the buffered tables would fill a row group, or the rest of the shard."""
        return self._held_bytes >= _GROUP_BYTES or self._held_bytes * self._size_ratio >= self._room

    def _drain(self, *, ending: bool) -> None:
        """Write row groups while enough is buffered. With `ending`, write everything."""
        while self._tables and (ending or self._is_due()):
            whole = self._joined()
            # One batch may hold many row groups, or shards.
            wanted = min(_GROUP_BYTES, max(self._room, 1) / self._size_ratio) / self._held_bytes
            rows = len(whole) if 2 * wanted > 1 else math.ceil(len(whole) * wanted)
            group, in_memory = (
                self._measured(whole.slice(0, rows)),
                self._held_bytes * rows / len(whole),
            )
            is_last = self._is_full_with(group)
            if group.is_tried:
                self._size_ratio = group.size / in_memory
                is_all = ending and rows == len(whole)
                if not (is_last or is_all or in_memory >= _GROUP_BYTES - 1):
                    continue
            if group.size > self._room:
                group = self._fitting_start(group)
            if rows := len(group.table):
                self._write(group)
            if is_last:
                self._end_draft()
                self._room, self._footer_bytes = self.settings.max_bytes, 0
            self._tables, self._held_bytes = [], 0
            if rows < len(whole):
                self._hold(whole.slice(rows))

    def _joined(self) -> Any:
        """Return the buffered tables as one, and fix the schema if it is not yet known."""
        if self._schema is None:
            self._schema = self._shared_schema(columns.common_schema(self._tables))
            tables, self._tables, self._held_bytes = self._tables, [], 0
            for table in tables:
                self._hold(table)
        return arrow_module().concat_tables(self._tables)

    def _shared_schema(self, proposed: Any) -> Any:
        """Return the job's schema, which is the one that any of its lanes proposed first."""
        folder, name = self.settings.pattern.folder, self.settings.pattern.in_job(SCHEMA)
        while (stored := folder.read(name)) is None:
            with folder.lock(name, lambda: folder.stat(name) is None) as is_first:
                if is_first:
                    folder.replace(name, proposed.serialize().to_pybytes())
        return arrow_module().ipc.read_schema(arrow_module().py_buffer(stored))

    def _is_full_with(self, group: _Group) -> bool:
        return self._room - group.size <= self.settings.max_bytes * _FULL

    def _measured(self, table: Any) -> _Group:
        """Return the row group with an upper bound of its size, from a trial where that matters."""
        bound = _Group(table, 2 * table.nbytes, self._leaves * _COLUMN_BYTES, False)
        cheap = 0 < bound.footer_bytes < table.nbytes * self._size_ratio * _FULL
        whole = table.nbytes > _GROUP_BYTES / 2
        return bound if cheap and whole and not self._is_full_with(bound) else self._tried(table)

    def _tried(self, table: Any) -> _Group:
        """Measure a row group by encoding it in memory."""
        file = io.BytesIO()
        try:
            with _arrow_writer(file, self._schema) as writer:
                writer.write_table(table, len(table))
                data_bytes = file.tell()
        except arrow_module().ArrowException as error:
            raise UnwritableSample(f"Parquet can't hold them: {error}") from error
        footer_bytes = file.tell() - data_bytes
        self._leaves = self._leaves or arrow_module("parquet").read_metadata(file).num_columns
        return _Group(table, data_bytes, footer_bytes + self._leaves * _OFFSET_BYTES)

    def _fitting_start(self, large: _Group) -> _Group:
        """Return the first rows of `large` that fill the shard; at least one if it is empty."""
        best, high = _Group(large.table.slice(0, 0), 0, 0), len(large.table)
        rows = int(high * (self._room - self.settings.max_bytes * _FULL / 2) / large.size)
        while high - len(best.table) > 1 and not self._is_full_with(best):
            tried = self._tried(large.table.slice(0, max(rows, 1)))
            if tried.size <= self._room:
                best = tried
            else:
                high = len(tried.table)
            rows = (len(best.table) + high) // 2
        return best if len(best.table) or self._records else self._tried(large.table.slice(0, 1))

    def _write(self, group: _Group) -> None:
        if not self._records:
            self._file = self._begin_draft()
            writer = _arrow_writer(self._file, self._schema)
            self._writer = self._open.enter_context(writer)
        self._writer.write_table(group.table, len(group.table))
        self._records += len(group.table)
        self._record_bytes += group.table.nbytes
        self._footer_bytes += group.footer_bytes
        self._room = self.settings.max_bytes - self._file.tell() - self._footer_bytes


def _row(sample: Any) -> Any:
    if not fields_of(sample):
        raise UnwritableSample("it has no field to store, and would be lost")
    return sample


def _arrow_writer(file: Any, schema: Any) -> Any:
    """Return Arrow's writer. It gives each page a CRC, so that a reader notices damage."""
    return arrow_module("parquet").ParquetWriter(file, schema, write_page_checksum=True)
