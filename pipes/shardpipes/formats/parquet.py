"""Reading Parquet: opening files, finding the byte ranges of columns, and decoding row groups."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

from shardpipes.core.arrow import arrow_module
from shardpipes.errors import DataError
from shardpipes.formats import int96
from shardpipes.formats.arrow_types import conformed
from shardpipes.formats.files import check_unchanged
from shardpipes.storage.files import File
from shardpipes.storage.store import Store

Span = tuple[int, int]  # the start and stop of a byte range

_BUFFER_BYTES = 1 << 20
_BLOCK_BYTES = 16 << 20
_MOST_BLOCK_BYTES = 32 << 20
_MAGIC = b"PAR1"
_FIRST_ROWS = 64
_SAMPLED_ROWS = 4096
_GAP = 1 << 10  # writers put a little metadata between columns


@contextmanager
def errors_naming(file: File) -> Iterator[None]:
    """Turn errors from Arrow or the system into a `DataError` that names `file`."""
    try:
        yield
    except (arrow_module().ArrowException, OSError) as error:
        check_unchanged(file)
        raise DataError(f"{file} is cut off, damaged or not Parquet: {error}") from error


class OpenFile:
    """A Parquet file whose footer has been read. It closes when it is garbage-collected.

    Pages are checked against their CRCs, if they have any.
    """

    def __init__(self, file: File, stream: Any) -> None:
        self._file = file
        self._open = partial(
            arrow_module("parquet").ParquetFile,
            stream,
            pre_buffer=False,
            buffer_size=_BUFFER_BYTES,
            page_checksum_verification=True,
        )
        self.parquet = self._open(coerce_int96_timestamp_unit="us")
        self.metadata = self.parquet.metadata

    @cached_property
    def int96_columns(self) -> set[str]:
        return int96.columns_of(self.parquet)

    @cached_property
    def in_nanoseconds(self) -> Any:
        """A second `ParquetFile`, which decodes INT96 timestamps as nanoseconds."""
        return self._open(metadata=self.metadata, coerce_int96_timestamp_unit="ns")

    def nanosecond_types(self, columns: Collection[str]) -> dict[str, Any]:
        """Return the types of those INT96 `columns` whose first rows need nanoseconds."""
        if not (names := sorted(self.int96_columns.intersection(columns))):
            return {}
        arrow = arrow_module()
        first_rows = (
            reader.iter_batches(_SAMPLED_ROWS, columns=names, use_threads=False)
            for reader in (self.parquet, self.in_nanoseconds)
        )
        for in_us, in_ns in zip(*first_rows, strict=True):
            table = int96.exact(arrow.table(in_us), arrow.table(in_ns), self._file)
            types = {}
            for field in in_us.schema:
                try:
                    table[field.name].cast(field.type)
                except arrow.ArrowInvalid:
                    types[field.name] = table[field.name].type
            return types
        return {}


def opened(file: File, store: Store, spans: Sequence[Span] = ()) -> OpenFile:
    """Open a file and read its footer. `spans` are as for `stream_of`."""
    with errors_naming(file):
        return OpenFile(file, stream_of(file, store, spans))


def footer_of(file: File, store: Store) -> Any:
    """Return a `ParquetFile` that serves only for the file's schema and metadata."""
    if not file.remote:
        # Arrow would read 64 KiB of each file. If anything is amiss, `opened` names the cause.
        with suppress(OSError, arrow_module().ArrowException), open(file.url, "rb", 0) as stream:
            end = stream.seek(-8, os.SEEK_END)
            size, magic = int.from_bytes(stream.read(4), "little"), stream.read(4)
            if magic == _MAGIC and size <= min(end, _BLOCK_BYTES):
                stream.seek(end - size)
                return OpenFile(file, arrow_module().BufferReader(stream.read(size + 8))).parquet
    return opened(file, store).parquet


def stream_of(file: File, store: Store, spans: Sequence[Span] = ()) -> Any:
    """Open the file for Arrow. `spans` are the byte ranges that will be read of a remote file."""
    if file.remote:
        return store.open_ranges(file, spans)
    try:
        return arrow_module().OSFile(os.fsencode(file.url))
    except OSError as error:
        raise DataError(f"can't read {file}: {os.strerror(error.errno or 0)}") from None


def spans_of(parquet: Any, columns: Collection[str]) -> list[list[Span]]:
    """Return the byte ranges of `columns` in each row group."""
    leaves = _leaves(parquet, columns)
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    return [merged(_span(group.column(leaf)) for leaf in leaves) for group in groups]


def only_integers(parquet: Any, column: str) -> list[int | None]:
    """Return, for each row group, the integer that its statistics show all rows to have, if any."""
    leaves, values = _leaves(parquet, [column]), list[int | None]()
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        stated: Any = group.column(leaves[0]).statistics if leaves else None
        is_known = stated is not None and stated.has_min_max and stated.null_count == 0
        is_one = is_known and type(stated.min) is int and stated.min == stated.max
        values.append(stated.min if is_one else None)
    return values


def _leaves(parquet: Any, columns: Collection[str]) -> list[int]:
    """Return the indexes of the Parquet leaf columns that make up these top-level `columns`."""
    return [leaf for leaf, path in enumerate(parquet.reader.column_paths) if path[0] in columns]


def _span(chunk: Any) -> Span:
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    return start, start + chunk.total_compressed_size


def merged(spans: Iterable[Span], most: float = math.inf) -> list[Span]:
    """Join byte ranges that touch or nearly touch, into ranges of at most `most` bytes."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start - joined[-1][1] <= _GAP and stop - joined[-1][0] <= most:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif start < stop:
            joined.append((start, stop))
    return joined


def _most_rows(parquet: Any, group: Any, columns: Collection[str]) -> int:
    """Return the most rows of a row group to decode at once, from their average size.

    The footer gives that average. The rows decoded so far can mislead, if they were small or null.
    """
    size = group.total_byte_size
    if size > _MOST_BLOCK_BYTES:
        size = sum(group.column(leaf).total_uncompressed_size for leaf in _leaves(parquet, columns))
    return int(_MOST_BLOCK_BYTES * group.num_rows // max(size, 1) + 1)


class Decoder:
    """A decoder of row groups into tables of a few MiB each.

    Only decoding shows how large rows are, so each table sets the number of rows in the next.
    """

    def __init__(self, schema: Any) -> None:
        self._schema, self._rows_at_once = schema, _FIRST_ROWS
        self._names = schema.names
        self._timed = [field.name for field in schema if "timestamp" in str(field.type)]

    def tables(
        self, opened: OpenFile, file: File, number: int, constants: Mapping[str, Any]
    ) -> Iterator[Any]:
        """Yield the tables of row group `number`.

        `constants` are the partition columns from the file's folders, as Arrow scalars.
        """
        arrow, names, parquet = arrow_module(), self._names, opened.parquet
        stored = [name for name in names if name not in constants]
        with errors_naming(file):
            group = parquet.metadata.row_group(number)
            left = rows = group.num_rows
            most = _most_rows(parquet, group, set(stored))
            if rows <= (at_once := min(self._rows_at_once, most)):
                tables = [parquet.read_row_group(number, stored, use_threads=False)]
            else:
                batches = parquet.iter_batches(at_once, [number], stored, False)
                tables = (arrow.Table.from_batches([batch]) for batch in batches)  # type: ignore[assignment]
            in_ns = None
            if twice := [name for name in self._timed if name in opened.int96_columns]:
                in_ns = opened.in_nanoseconds.read_row_group(number, twice, use_threads=False)
            for table in filter(len, tables):
                check_unchanged(file)
                if (left := left - (count := len(table))) < 0:
                    break
                if in_ns is not None:
                    table = int96.exact(table, in_ns.slice(rows - left - count, count), file)
                for name in filter(constants.__contains__, names):
                    table = table.append_column(name, arrow.repeat(constants[name], count))
                table = conformed(table, self._schema, file)
                size = max(table.get_total_buffer_size(), count)
                self._rows_at_once = _BLOCK_BYTES * count // size + 1
                parquet.reader.set_batch_size(min(self._rows_at_once, most))
                yield table
        if left:
            raise DataError(f"{file} is damaged: a row group lacks the {rows} rows that it claims")
