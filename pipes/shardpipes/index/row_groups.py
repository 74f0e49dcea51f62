"""The common schema of Parquet files and the rows of each row group, read from their footers."""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, combinations
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardpipes.core.arrow import arrow_module
from shardpipes.errors import DataError, warn
from shardpipes.formats import parquet, row_filter
from shardpipes.formats.arrow_types import common_schema, plain, same_names
from shardpipes.formats.hive import Partitions
from shardpipes.formats.row_filter import RowFilter
from shardpipes.storage import progress
from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import File
from shardpipes.storage.store import Store

T = TypeVar("T")

_THREADS = 16


class _Footer(NamedTuple):
    """What is needed of one Parquet file's footer."""

    schema: Any
    rows: list[int]  # of each row group
    data_bytes: list[int]  # of each row group, uncompressed
    # For a remote file, the byte ranges in each row group: of each column that the filter may name,
    # and, under None, of all the columns that the user asked for.
    spans: dict[str | None, list[list[parquet.Span]]]


class RowGroups:
    """The row groups of a Parquet data set that have at least one row that passes the filter.

    With a filter, its columns are read here to count those rows.

    Attributes:
        read: The files that the filter does not rule out by their partition values.
        files, numbers, sizes: For each row group, its file's index in `read`, its number within
            that file, and its number of rows that pass.
        schema: The columns that the user gets.
        decoded: Those columns, and any others that the filter needs.
        spans: For each remote file and row group, the byte ranges to download.
        digest: A checksum of which rows pass.
    """

    def __init__(
        self,
        files: Sequence[File],
        store: Store,
        columns: Sequence[str] | None,
        expression: Any,
        keys_above: int | None,
    ) -> None:
        self._store, partitions = store, Partitions(files, keys_above)
        footer_of = partial(_footer, store=store, columns=columns, filter=str(expression))
        first = footer_of(files[0])
        self._keys = partitions.values
        if expression is not None:
            self._type_keys_as_filtered(partitions.as_numbers, first.schema, expression)
        self._listed = self._prune_files(len(files), first.schema, expression)
        self.read = [files[index] for index in self._listed]
        footers = self._map(lambda index: footer_of(files[index]) if index else first, self._listed)
        schemas = _distinct(self.read, footers) or [(first.schema, files[0])]
        if footers:
            schemas[0] = _with_exact_times(*schemas[0], store, columns, str(expression))
        self._from_folders = [self._keys_missing_from(footer.schema) for footer in footers]
        self.schema = self._common_schema(
            schemas, columns or same_names(schemas, partitions.implied)
        )
        self.filter, self.decoded = None, self.schema
        if expression is not None:
            self.filter = RowFilter(expression, self._filter_schema(schemas, expression))
            more = [field for field in self.filter.schema if field.name not in self.schema.names]
            self.decoded = arrow_module().schema([*self.schema, *more])
        filter_columns = self.filter.schema.names if self.filter else []
        self.spans = [_spans(footer, [None, *filter_columns]) for footer in footers]
        self._count(footers)
        if self.filter and not self.sizes.size:
            warn(f"no row passes filters={expression}, so the pipe is empty")

    def constants(self, file: int) -> dict[str, Any]:
        """Return the values that a file's `key=value` folders give to all its rows."""
        return {key: self._keys[key][self._listed[file]] for key in self._from_folders[file]}

    def only_integers(self, column: str) -> list[int] | None:
        """Return the one value that `column` has in each row group, if the footers show that."""

        def of_file(index: int) -> list[int | None]:
            opened = parquet.opened(self.read[index], self._store).parquet
            with parquet.errors_naming(self.read[index]):
                return parquet.only_integers(opened, column)

        if None in (first := of_file(0)):
            return None
        by_file = [first, *self._map(of_file, range(1, len(self.read)))]
        values: list[Any] = [
            by_file[file][number] for file, number in zip(self.files, self.numbers, strict=True)
        ]
        return None if None in values else values

    def _keys_missing_from(self, schema: Any) -> list[str]:
        """Return the partition keys that are not columns of `schema`; a stored column wins."""
        return [key for key in self._keys if not schema.get_all_field_indices(key)]

    def _map(self, work: Callable[[int], T], indices: Sequence[int], busy: bool = False) -> list[T]:
        """Map `work` over `indices`, in threads if it is `busy` or the files are remote."""
        with progress.showing("counting", "file", len(indices)):
            if not (busy or (self.read and self.read[0].remote)):
                return list(map(progress.counted(work), indices))
            return list(in_threads(progress.counted(work), indices, _THREADS, len(indices)))

    def _with_keys(self, schema: Any) -> list[Any]:
        """Return the fields of `schema`, followed by those of the partition keys."""
        stored = [column.with_type(plain(column.type)) for column in schema]
        field = arrow_module().field
        return stored + [
            field(key, self._keys[key].type) for key in self._keys_missing_from(schema)
        ]

    def _type_keys_as_filtered(self, numbers: dict[str, Any], schema: Any, expression: Any) -> None:
        """Give partitions such as `month=01` their `numbers`, where the filter needs numbers."""
        texts, named = self._keys, [key for key in numbers if key in str(expression)]
        for count in range(len(named) + 1) if named else ():
            for keys in combinations(named, count):
                self._keys = texts | {key: numbers[key] for key in keys}
                if row_filter.columns_of(expression, self._with_keys(schema)) is not None:
                    return
        self._keys = texts

    def _prune_files(self, count: int, schema: Any, expression: Any) -> Sequence[int]:
        """Return the indices of the files whose partition values can pass the filter."""
        if expression is None or not (keys := self._keys_missing_from(schema)):
            return range(count)
        if row_filter.columns_of(expression, fields := self._with_keys(schema)) is None:
            return range(count)  # reported later, unless other files have the columns
        values = [{key: self._keys[key][index] for key in keys} for index in range(count)]
        return row_filter.can_match(expression, arrow_module().schema(fields), values)

    def _common_schema(self, schemas: list[tuple[Any, File]], names: Sequence[str]) -> Any:
        """Return a schema of the columns `names`, with types that fit every file."""
        for schema, file in schemas:
            if missing := {*names} - {*schema.names, *self._keys}:
                _check_not_an_index(file, schema, missing)
        return common_schema([(self._with_keys(schema), file) for schema, file in schemas], names)

    def _filter_schema(self, schemas: list[tuple[Any, File]], expression: Any) -> Any:
        """Return the schema of the columns that the filter reads."""
        text, fields = str(expression), self._with_keys(schemas[0][0])
        for index, field in enumerate(fields):
            if field.name in text:
                with suppress(DataError):  # raised again below, if the filter does need it
                    fields[index] = self._common_schema(schemas, [field.name]).field(0)
        if (names := row_filter.columns_of(expression, fields)) is None:
            raise row_filter.mismatch_error(expression, fields, schemas[0][1])
        return self._common_schema(schemas, names or [fields[0].name])

    def _count(self, footers: list[_Footer]) -> None:
        """Count the rows of each row group that pass, and set the arrays and `digest`.

        The digest depends only on which rows pass, not on how the others were ruled out.
        """
        kept: list[dict[int, tuple[int, int]]]
        if self.filter is None:
            kept = [
                {number: (rows, 0) for number, rows in enumerate(footer.rows)} for footer in footers
            ]
        else:
            kept = self._map(partial(self._count_passing, footers), range(len(footers)), busy=True)
        table = [
            (file, number, rows, footer.rows[number], footer.data_bytes[number], crc)
            for file, footer in enumerate(footers)
            for number, (rows, crc) in kept[file].items()
        ]
        columns = np.array(table, dtype=np.int64).reshape(-1, 6).T
        self.files, self.numbers, self.sizes, stored, data_bytes, crcs = columns
        if self.filter:
            data_bytes = data_bytes * self.sizes // stored
        self.data_bytes = int(data_bytes.sum())
        listed = np.array(self._listed, np.int64)[self.files]
        self.digest = zlib.crc32(np.stack((listed, self.numbers, crcs)).astype("<i8").tobytes())

    def _count_passing(self, footers: list[_Footer], file: int) -> dict[int, tuple[int, int]]:
        """Return, by row group, how many rows pass and a CRC of their numbers, if any do."""
        assert self.filter is not None
        passing = {}
        for number, parts in self._passing_rows(self.filter, footers[file], file):
            count = crc = 0
            for kept in parts:
                count, crc = count + kept.size, zlib.crc32(kept.astype("<i8").data, crc)
            if count:
                passing[number] = count, crc
        return passing

    def _passing_rows(
        self, filter: RowFilter, footer: _Footer, index: int
    ) -> Iterator[tuple[int, Iterator[Any]]]:
        """Yield each row group that may match, with arrays of its passing rows' numbers."""
        file, constants = self.read[index], self.constants(index)
        filter_constants = {key: constants[key] for key in filter.schema.names if key in constants}
        spans = list(chain.from_iterable(_spans(footer, filter.schema.names)))
        with parquet.errors_naming(file):
            stream = parquet.stream_of(file, self._store)
            numbers = filter.row_groups(stream, len(footer.rows), filter_constants)
        opened, decoder = parquet.opened(file, self._store, spans), parquet.Decoder(filter.schema)

        def passing(number: int) -> Iterator[Any]:
            first = 0
            for table in decoder.tables(opened, file, number, constants):
                yield filter.kept(table) + first
                first += len(table)

        return ((number, passing(number)) for number in numbers if footer.rows[number])


def _footer(file: File, store: Store, columns: Sequence[str] | None, filter: str) -> _Footer:
    opened = parquet.footer_of(file, store)
    with parquet.errors_naming(file):
        groups = list(map(opened.metadata.row_group, range(opened.num_row_groups)))
        rows = [group.num_rows for group in groups]
        sizes = [group.total_byte_size for group in groups]
        schema = opened.schema_arrow
        spans: dict[str | None, Any] = {}
        if file.remote:
            spans = {
                name: parquet.spans_of(opened, [name]) for name in schema.names if name in filter
            }
            spans[None] = parquet.spans_of(opened, set(columns or schema.names))
        return _Footer(schema, rows, sizes, spans)


def _with_exact_times(
    schema: Any, file: File, store: Store, columns: Sequence[str] | None, filter: str
) -> tuple[Any, File]:
    """Return a file's schema and the file, with nanoseconds for the INT96 columns that use them.

    The other files' columns are widened to that type, so one file's first rows decide for all.
    """
    used = [
        field.name
        for field in schema
        if "timestamp" in str(field.type)
        and (columns is None or field.name in columns or field.name in filter)
    ]
    if used:
        with parquet.errors_naming(file):
            types = parquet.opened(file, store).nanosecond_types(used)
        fields = [field.with_type(types.get(field.name, field.type)) for field in schema]
        schema = arrow_module().schema(fields, schema.metadata)
    return schema, file


def _spans(footer: _Footer, names: Sequence[str | None]) -> list[list[parquet.Span]]:
    """Return, for each row group, the merged byte ranges of these columns."""
    columns = (footer.spans[name] for name in names if name in footer.spans)
    return [parquet.merged(chain(*group)) for group in zip(*columns, strict=True)]


def _distinct(files: Sequence[File], footers: Sequence[_Footer]) -> list[tuple[Any, File]]:
    """Return each distinct schema, with the first file that has it.

    Files without rows are ignored, as their writer had to guess the types.
    """
    distinct: list[tuple[Any, File]] = []
    for file, footer in zip(files, footers, strict=True):
        if any(footer.rows) and not any(
            footer.schema.equals(schema) for schema, _ in distinct[-8:]
        ):
            distinct.append((footer.schema, file))
    return distinct


def _check_not_an_index(file: File, schema: Any, missing: set[str]) -> None:
    """Raise if a `missing` column is a pandas index that the file stores only as a range."""
    with suppress(json.JSONDecodeError, KeyError, TypeError):  # a writer may put anything there
        indexes = json.loads(schema.metadata[b"pandas"])["index_columns"]
        ranges = [
            index for index in indexes if isinstance(index, dict) and index["name"] in missing
        ]
        for index in ranges:
            raise DataError(
                f"{file} has no column {index['name']!r}: that is a pandas index, which is only "
                f"noted in the metadata, as range({index['start']}, {index['stop']}, "
                f"{index['step']}). Write the file with to_parquet(index=True) to store it as a "
                "column, or leave it out of columns="
            )
