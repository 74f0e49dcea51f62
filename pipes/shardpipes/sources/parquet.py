"""Parquet files. Their row groups are the parts, and their footers give the counts."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from shardpipes import checks
from shardpipes.errors import DataError
from shardpipes.order.keys import Positions
from shardpipes.order.routing import edges_of, groups, piece_of
from shardpipes.sources.forward import Announcements, Prefetcher, forward_view
from shardpipes.sources.records import fingerprint
from shardpipes.stages.base import Source
from shardpipes.stages.run import Run
from shardpipes.stages.view import View
from shardpipes.storage.paths import File
from shardpipes.storage.store import Store

_FOOTER_THREADS = 16
_ROWS_AT_ONCE = 1024


def _parquet() -> Any:
    return checks.optional_module("pyarrow.parquet", "parquet")


def _arrow() -> Any:
    return checks.optional_module("pyarrow", "parquet")


@contextmanager
def _naming(file: File) -> Iterator[None]:
    try:
        yield
    except (_arrow().ArrowException, OSError) as error:
        raise DataError(f"{file} is cut off, damaged or not Parquet: {error}") from error


class _RowGroups(NamedTuple):
    columns: list[str]
    files: Positions
    numbers: Positions
    sizes: Positions
    data_bytes: int


@dataclass(frozen=True, eq=False)
class Parquet(Source):
    files: tuple[File, ...]
    store: Store
    columns: tuple[str, ...] | None

    name = "read_parquet"

    def __post_init__(self) -> None:
        _parquet()

    @property
    def keeps_count(self) -> bool:
        return True

    has_parts = reads_files = sequential = keeps_count

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self.files)

    def view(self, run: Run) -> View:
        parts = self._row_groups
        reader = _Reader(self, parts)
        return forward_view(run, reader.take, parts.sizes, parts.data_bytes, gather=reader.gather)

    @cached_property
    def _row_groups(self) -> _RowGroups:
        with ThreadPoolExecutor(_FOOTER_THREADS if self.files[0].remote else 1) as pool:
            footers = list(pool.map(self._footer, self.files))
        columns = list(self.columns or footers[0][0])
        for file, (names, _) in zip(self.files, footers, strict=True):
            if set(columns) - set(names) or (self.columns is None and len(names) != len(columns)):
                raise DataError(
                    f"{file} has the columns {names}, not {columns}; "
                    "pass columns= with names that all the files have"
                )
        table = [
            (index, number, *group)
            for index, (_, row_groups) in enumerate(footers)
            for number, group in enumerate(row_groups)
        ]
        files, numbers, sizes, data_bytes = np.array(table, dtype=np.int64).reshape(-1, 4).T
        return _RowGroups(columns, files, numbers, sizes, int(data_bytes.sum()))

    def _footer(self, file: File) -> tuple[list[str], list[tuple[int, int]]]:
        with self.store.open_ranges(file) as stream, _naming(file):
            parquet = _parquet().ParquetFile(stream)
            row_groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            sizes = [(group.num_rows, group.total_byte_size) for group in row_groups]
            return parquet.schema_arrow.names, sizes


class _Reader:
    """Keeps a row group, as Arrow buffers, for as long as an announced request needs it."""

    def __init__(self, source: Parquet, parts: _RowGroups) -> None:
        self._source, self._parts, self._edges = source, parts, edges_of(parts.sizes)
        self._announced = Announcements()
        self._prefetcher = Prefetcher(source.store, source.files)
        self._tables: dict[int, Any] = {}
        self._footers: dict[int, Any] = {}

    def take(self, positions: Positions) -> Iterator[Any]:
        return self._announce(positions, _rows)

    def gather(self, positions: Positions, sizes: list[int]) -> Iterator[Any]:
        return self._announce(positions, partial(_batches, sizes))

    def _announce(self, positions: Positions, convert: Any) -> Iterator[Any]:
        parts = piece_of(self._edges, positions)
        self._prefetcher.expect(self._parts.files[parts])
        return self._announced.add(np.unique(parts), lambda: convert(self._table(positions, parts)))

    def _table(self, positions: Positions, parts: Positions) -> Any:
        needed = set(self._announced.all().tolist())
        self._tables = {part: table for part, table in self._tables.items() if part in needed}
        chosen = list(groups(parts))
        pieces = [self._part(part).take(positions[at] - self._edges[part]) for part, at in chosen]
        if len(pieces) == 1:
            return pieces[0]
        try:
            table = _arrow().concat_tables(pieces, promote_options="permissive")
        except _arrow().ArrowException as error:
            files = {str(self._source.files[self._parts.files[part]]) for part, _ in chosen}
            raise DataError(f"the column types of {sorted(files)} don't agree: {error}") from error
        return table.take(np.argsort(np.concatenate([at for _, at in chosen])))

    def _part(self, part: int) -> Any:
        if part not in self._tables:
            index, columns = int(self._parts.files[part]), self._parts.columns
            file = self._source.files[index]
            self._prefetcher.opening(index)
            with self._source.store.open(file) as stream, _naming(file):
                parquet = _parquet().ParquetFile(
                    stream, metadata=self._footers.get(index), pre_buffer=False
                )
                self._footers = {index: parquet.metadata}
                number = int(self._parts.numbers[part])
                table = parquet.read_row_group(number, columns, use_threads=False).select(columns)
            if table.num_rows != self._parts.sizes[part]:
                raise DataError(f"{file} changed after its footer was read; build the pipe again")
            self._tables[part] = table
        return self._tables[part]


def _is_plain_number(column: Any) -> bool:
    types, kind = _arrow().types, column.type
    numeric = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return numeric and not column.null_count and not types.is_uint64(kind)


def _values(column: Any) -> Any:
    types, kind = _arrow().types, column.type
    # The way through NumPy is several times as fast, and the same for these types.
    if _is_plain_number(column) or types.is_string(kind) or types.is_binary(kind):
        return column.to_numpy().tolist()
    return column.to_pylist()


def _rows(table: Any) -> Iterator[dict[str, Any]]:
    def of_slice(start: int) -> Iterator[dict[str, Any]]:
        columns = map(_values, table.slice(start, _ROWS_AT_ONCE).columns)
        return map(dict, map(zip, repeat(table.column_names), zip(*columns, strict=True)))

    return chain.from_iterable(map(of_slice, range(0, table.num_rows, _ROWS_AT_ONCE)))


def _batches(sizes: list[int], table: Any) -> Iterator[dict[str, Any]]:
    """What `default_collate` would make of the rows."""
    for start, stop in pairwise(edges_of(np.array(sizes)).tolist()):
        columns = map(_collated, table.slice(start, stop - start).columns)
        yield dict(zip(table.column_names, columns, strict=True))


def _collated(column: Any) -> Any:
    if not _is_plain_number(column):
        return default_collate(_values(column))
    array = column.to_numpy()
    return torch.from_numpy(
        array.astype({"f": np.float64, "b": bool}.get(array.dtype.kind, np.int64))
    )
