"""Parquet files. Their row groups are the parts, and their footers give the counts."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain, repeat
from math import inf
from os import PathLike
from typing import Any, Literal

import numpy as np

from shardpipes import checks
from shardpipes.core.arrow import arrow_module
from shardpipes.core.block import Block
from shardpipes.core.places import in_files, part_of
from shardpipes.core.run import Run
from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import Behaviour, SourceTrait, Traits
from shardpipes.core.view import Shortcuts, View
from shardpipes.errors import PipeOrderError
from shardpipes.formats import hive, parquet, row_filter
from shardpipes.formats.arrow_block import Table
from shardpipes.formats.files import changed_error, fingerprint
from shardpipes.formats.table import SELF_COUNTING
from shardpipes.index.row_groups import RowGroups
from shardpipes.order.keys import Positions, span
from shardpipes.sources.files.choosing import files_to_read
from shardpipes.sources.files.forward import ForwardReader, Prefetcher, blockwise_view
from shardpipes.sources.files.requests import Request
from shardpipes.storage.files import ByteRange
from shardpipes.storage.paths import File, Paths, locations_of
from shardpipes.storage.store import Store

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1024, 4 << 20
_VALUES_AT_ONCE = 1 << 18
_MOST_RANGE_BYTES = 8 << 20
_ROW_GROUPS_AHEAD = 32


@dataclass(frozen=True, eq=False)
class Parquet(Source):
    """The source of `read_parquet`."""

    files: tuple[File, ...]
    store: Store
    columns: tuple[str, ...] | None
    filter: Any  # a pyarrow expression, or None
    keys_above: int | None  # see `hive.keys_above`; None if folders give no columns

    name = "read_parquet"

    def own_traits(self) -> Traits:
        reading = {SourceTrait.HAS_PARTS, SourceTrait.READS_FILES, SourceTrait.FORWARD_ONLY}
        return {Behaviour.KEEPS_COUNT, SourceTrait.HOLDS_ARROW, SourceTrait.NAMES_FILES} | reading

    def outline(self) -> str:
        if self.filter is None:
            return self._fingerprint
        groups = self._row_groups
        return f"{self._fingerprint}, filtered to {groups.sizes.sum()} rows #{groups.digest:08x}"

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self.files)

    def column_types(self) -> dict[Any, Any]:
        return {field.name: field.type for field in self._row_groups.schema}

    def files_read(self, *, expanded: bool) -> tuple[Sequence[File], Store]:
        return self.files, self.store

    def file_names(self) -> Sequence[str]:
        groups = self._row_groups
        if groups.filter is None:
            return [file.name for file in self.files]
        kept, columns = np.unique(groups.files).tolist(), set(groups.filter.schema.names)
        if not all(columns <= groups.constants(file).keys() for file in kept):
            raise PipeOrderError(
                "random_split(key='record') can't number the rows that filters= leaves of a file, "
                "as another filter would give other subsets. Keep filters= for partition folders "
                "and chain .filter(fn) for the rest, or give key= a function that returns an id."
            )
        return [groups.read[file].name for file in kept]

    def open_view(self, run: Run) -> View:
        groups = self._row_groups
        take = ForwardReader(_RowGroupParts(groups, self.store, run)).take

        def gather(positions: Positions, sizes: list[int]) -> Iterator[Any]:
            return take(positions, lambda request: _cut(request, [0, *accumulate(sizes)]))

        items = partial(_items, _references if run.needs.references else Table.rows)
        view = blockwise_view(run, partial(take, items=items), groups.sizes, groups.data_bytes)
        # Files with no row that passes the filter get no number, whether or not they were opened.
        files = np.unique(groups.files, return_inverse=True)[1] if groups.filter else groups.files
        view = in_files(view, self._row_place)
        return replace(view, shortcuts=Shortcuts(gather)).arranged(files=files)

    def field_chunks(self, name: str) -> Iterator[Any]:
        view = replace(self, columns=(name,)).view(Run())
        assert view.shortcuts.gather is not None
        for start in range(0, view.length, _VALUES_AT_ONCE):
            rows = span(start, min(start + _VALUES_AT_ONCE, view.length))
            for block in view.shortcuts.gather(rows, [rows.size]):
                yield block.arrow().column(name).to_numpy()

    def row_place(self, row: int) -> str:
        return self._row_place(*part_of(self.view(Run()), row))

    def _row_place(self, group: int, row: int) -> str:
        groups = self._row_groups
        file = groups.files[group]
        row += int(groups.sizes[:group][groups.files[:group] == file].sum())
        return f"{'matching ' * (self.filter is not None)}row {row} of {self.files[file]}"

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
    if columns is not None and (isinstance(columns, str) or len({*columns}) < max(len(columns), 1)):
        raise ValueError(f"columns must be a list of distinct names, or None, not {columns!r}")
    arrow_module("parquet")
    expression = None if filters is None else row_filter.expression_of(filters)
    store, locations, above = Store(storage_options, cache_limit), locations_of(paths), None
    files = files_to_read(locations, SELF_COUNTING["parquet"].suffixes, store)
    if checks.choice("partitioning", partitioning, ("hive", None)):
        above = hive.keys_above(locations, listed=not isinstance(paths, str | PathLike))
    return Parquet((), files, store, None if columns is None else tuple(columns), expression, above)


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
            if self._watcher:
                self._watcher.scanned(part, len(block))
            if first + len(block) > self.sizes[part]:
                break
            if len(block):
                yield first, block
            first += len(block)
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


def _cut(request: Request, edges: list[int]) -> Iterator[Table]:
    """Return the request's rows as one table between each pair of `edges`."""
    return request.block().cut(edges) if request.blocks else iter(())


def _items(of_block: Callable[[Table], Iterator[Any]], request: Request) -> Iterator[Any]:
    """Apply `of_block` to the request's rows, a few MiB at a time, and chain the results."""
    size, data_bytes = request.positions.size, sum(block.nbytes for _, block in request.blocks)
    step = min(_BYTES_AT_ONCE * size // max(data_bytes, 1) + 1, _ROWS_AT_ONCE)
    return chain.from_iterable(map(of_block, _cut(request, [*range(0, size, step), size])))


def _references(block: Table) -> Iterator[tuple[Table, int]]:
    """Return each row as (block, row number), for `Needs.references`."""
    return zip(repeat(block), range(len(block)))
