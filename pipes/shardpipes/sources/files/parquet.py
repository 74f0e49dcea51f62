"""Parquet files. Their row groups are the parts, and their footers give the counts."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain
from math import inf
from os import PathLike
from typing import Any, Literal

import numpy as np

from shardpipes import checks
from shardpipes.core.arrow import arrow_module
from shardpipes.core.block import Block
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.view import View
from shardpipes.errors import PipeOrderError
from shardpipes.formats import hive, parquet, row_filter
from shardpipes.formats.arrow_block import Table
from shardpipes.formats.files import changed_error
from shardpipes.formats.table import SELF_COUNTING
from shardpipes.index.row_groups import RowGroups
from shardpipes.sources.files.choosing import column_names, files_to_read
from shardpipes.sources.files.forward import Parts, Prefetcher
from shardpipes.sources.files.tables import Tables
from shardpipes.storage.files import ByteRange
from shardpipes.storage.paths import Paths, locations_of
from shardpipes.storage.store import Store

_MOST_RANGE_BYTES = 8 << 20
_ROW_GROUPS_AHEAD = 32
_FEW_ROW_GROUPS = 4  # in a file


@dataclass(frozen=True, eq=False)
class Parquet(Tables):
    """The source of `read_parquet`."""

    filter: Any  # a pyarrow expression, or None
    keys_above: int | None  # see `hive.keys_above`; None if folders give no columns

    name = "read_parquet"

    @property
    def schema(self) -> Any:
        return self._row_groups.schema

    @property
    def counts(self) -> RowGroups:
        return self._row_groups

    def parts(self, run: Run) -> Parts:
        return _RowGroupParts(self._row_groups, self.store, run)

    def outline(self) -> str:
        if self.filter is None:
            return super().outline()
        groups = self._row_groups
        return f"{super().outline()}, filtered to {groups.sizes.sum()} rows #{groups.digest:08x}"

    def file_names(self) -> Sequence[str]:
        groups = self._row_groups
        if groups.filter is None:
            return super().file_names()
        kept, columns = np.unique(groups.files).tolist(), set(groups.filter.schema.names)
        if not all(columns <= groups.constants(file).keys() for file in kept):
            raise PipeOrderError(
                "random_split(key='record') can't number the rows that filters= leaves of a file, "
                "as another filter would give other subsets. Keep filters= for partition folders "
                "and chain .filter(fn) for the rest, or give key= a function that returns an id."
            )
        return [groups.read[file].name for file in kept]

    def open_view(self, run: Run) -> View:
        view, groups = super().open_view(run), self._row_groups
        if groups.filter is None:
            return view
        # Files with no row that passes the filter get no number, whether or not they were opened.
        return view.arranged(files=np.unique(groups.files, return_inverse=True)[1])

    def field_chunks(self, name: str) -> Iterator[Any]:
        # A column of remote files takes a request for each row group, and a recorder may write a
        # row group for each episode. The footers then have all values of the episode's number.
        groups, kind = self._row_groups, self.column_types().get(name)
        has_many = any(groups.spans) and groups.sizes.size > _FEW_ROW_GROUPS * len(groups.read)
        is_integer = kind is not None and arrow_module().types.is_signed_integer(kind)
        if has_many and is_integer and (values := groups.only_integers(name)):
            return map(partial(np.full, dtype=np.int64), groups.sizes, values)
        return super().field_chunks(name)

    def _row_place(self, part: int, row: int) -> str:
        return "matching " * (self.filter is not None) + super()._row_place(part, row)

    @cached_property
    def _row_groups(self) -> RowGroups:
        return RowGroups(self.files, self.store, self.columns, self.filter, self.keys_above)


def parquet_source(
    paths: Paths,
    columns: Sequence[str] | None,
    filters: Any,
    partitioning: Literal["hive"] | None,
    storage_options: Mapping[str, Any] | None,
    cache_limit: int | None,
) -> Stage:
    """Check the arguments of `read_parquet`, list the files, and return the source."""
    chosen = column_names(columns)
    arrow_module("parquet")
    expression = None if filters is None else row_filter.expression_of(filters)
    store, locations, above = Store(storage_options, cache_limit), locations_of(paths), None
    files = files_to_read(locations, SELF_COUNTING["parquet"].suffixes, store)
    if checks.choice("partitioning", partitioning, ("hive", None)):
        above = hive.keys_above(locations, listed=not isinstance(paths, str | PathLike))
    return Parquet((), files, store, chosen, expression, above)


class _RowGroupParts:
    """The row groups as a `ForwardReader`'s parts. Only the needed columns are downloaded."""

    def __init__(self, groups: RowGroups, store: Store, run: Run) -> None:
        self._groups, self._watcher = groups, run.watcher
        self._decoder, self.sizes = parquet.Decoder(groups.decoded), groups.sizes
        self.prefetcher = None
        if any(groups.spans):
            self.prefetcher = Prefetcher(store, self._byte_ranges, _ROW_GROUPS_AHEAD)
        # Neighbouring row groups are downloaded together, unless this worker may need only some.
        most = 0 if run.needs.runs or groups.filter else _MOST_RANGE_BYTES
        self._spans = spans = lru_cache(256)(
            lambda file: parquet.merged(chain.from_iterable(groups.spans[file]), most)
        )
        self._opened = lru_cache(2)(
            lambda file: parquet.opened(groups.read[file], store, spans(file))
        )

    def blocks(self, part: int, wanted: int) -> Iterator[tuple[int, Block]]:
        groups, first = self._groups, 0
        file, number = int(groups.files[part]), int(groups.numbers[part])
        row_group = groups.read[file], number, groups.constants(file)
        for table in self._decoder.tables(self._opened(file), *row_group):
            if groups.filter is None:
                block = Table.of(table)
            else:
                block = Table.of(table.select(groups.schema.names)).take(groups.filter.kept(table))
            count = len(block)
            if self._watcher:
                self._watcher.scanned(part, count)
            if first + count > self.sizes[part]:
                break
            if count:
                yield first, block
            first += count
        raise changed_error(groups.read[file])

    def _byte_ranges(self, part: int) -> list[ByteRange]:
        """Return the ranges to download for a row group. There are none if its file is local."""
        file = int(self._groups.files[part])
        spans, by_row_group = self._spans(file), self._groups.spans[file]
        indices = [
            bisect_right(spans, (start, inf)) - 1
            for start, _ in by_row_group and by_row_group[self._groups.numbers[part]]
        ]
        return [ByteRange(self._groups.read[file], *spans[index]) for index in indices]
