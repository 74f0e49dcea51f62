"""Arrow IPC files. Their parts are record batches, or runs of small ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from shardpipes.core.arrow import arrow_module
from shardpipes.core.block import Block
from shardpipes.core.run import Run
from shardpipes.core.traits import SourceTrait, Traits
from shardpipes.errors import DataError
from shardpipes.formats import arrow_ipc
from shardpipes.formats.arrow_block import Table
from shardpipes.formats.table import SELF_COUNTING
from shardpipes.index.folder import is_index_file
from shardpipes.index.record_batches import ArrowFiles, RecordBatches, stored_layouts
from shardpipes.sources.files.choosing import column_names, files_to_read
from shardpipes.sources.files.forward import Parts, Prefetcher
from shardpipes.sources.files.tables import Tables
from shardpipes.storage.files import ByteRange
from shardpipes.storage.paths import File, Paths
from shardpipes.storage.store import Store

_PARTS_AHEAD = 32
_MOST_OPEN_FILES = 4096


@dataclass(frozen=True, eq=False)
class Arrow(Tables):
    """The source of `read_arrow`."""

    data: ArrowFiles

    name = "read_arrow"

    def own_traits(self) -> Traits:
        # A file is large, and often sorted. So a shuffle takes its parts from all the files.
        return super().own_traits() | {SourceTrait.PREFERS_RUNS}

    @cached_property
    def schema(self) -> Any:
        return self.data.schema(self.columns)

    @property
    def counts(self) -> RecordBatches:
        return self.data.batches

    def parts(self, run: Run) -> Parts:
        return _BatchParts(self, run)


def arrow_files(paths: Paths, store: Store, *, all_splits: bool = False) -> tuple[File, ...]:
    """List the data files of `paths`."""
    files = files_to_read(paths, SELF_COUNTING["arrow"].suffixes, store, all_splits=all_splits)
    if not (files := tuple(file for file in files if not is_index_file(file))):
        raise DataError("the paths name an index, and no data")
    return files


def arrow_source(paths: Paths, columns: Sequence[str] | None, index: Any, store: Store) -> Arrow:
    """Check the arguments of `read_arrow`, list the files, and return the source."""
    chosen = column_names(columns)
    arrow_module()
    files = arrow_files(paths, store)
    layouts = None if index is None else stored_layouts(index, files, store)
    return Arrow((), files, store, chosen, ArrowFiles(files, store, layouts))


class _BatchParts:
    """The record batches as a `ForwardReader`'s parts."""

    def __init__(self, source: Arrow, run: Run) -> None:
        files, store, schema, batches = source.files, source.store, source.schema, source.counts
        self._files, self._batches, self._watcher = files, batches, run.watcher
        self.sizes, self.prefetcher = batches.sizes, None
        if any(file.remote for file in files):
            self.prefetcher = Prefetcher(store, self._byte_ranges, _PARTS_AHEAD)
        self._opened = lru_cache(_MOST_OPEN_FILES)(
            lambda file: arrow_ipc.OpenFile(files[file], store, batches.layouts[file], schema)
        )

    def blocks(self, part: int, wanted: int) -> Iterator[tuple[int, Block]]:
        opened = self._opened(int(self._batches.files[part]))
        for first, table in opened.tables(self._batches.parts[part], wanted):
            if self._watcher:
                self._watcher.scanned(part, len(table))
            yield first, Table.of(table)

    def _byte_ranges(self, part: int) -> list[ByteRange]:
        file = int(self._batches.files[part])
        spans = self._batches.layouts[file].spans(self._batches.parts[part])
        return [ByteRange(self._files[file], *span) for span in spans]
