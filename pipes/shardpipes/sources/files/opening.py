"""Building the source for a reader of record files, from the reader's arguments."""

import os
import shlex
from collections.abc import Mapping
from typing import Any, TypedDict

from shardpipes import checks
from shardpipes.core.stage import Stage
from shardpipes.errors import DataError, warn
from shardpipes.formats.base import Format
from shardpipes.formats.custom import Custom
from shardpipes.formats.files import RecordFiles
from shardpipes.formats.mds import Mds
from shardpipes.formats.table import flags_of
from shardpipes.index import counts, written
from shardpipes.index.folder import StoredOffsets, is_index_file
from shardpipes.sources.files.choosing import files_to_read
from shardpipes.sources.files.mds_shards import find_shards, stated_counts
from shardpipes.sources.files.source import Access, Files
from shardpipes.sources.files.uncounted import UncountedFiles
from shardpipes.stages.skipping import OnError, SkipErrors, skips
from shardpipes.storage.compression import compressed
from shardpipes.storage.paths import Paths
from shardpipes.storage.store import Store

# Larger data is not scanned before the first batch. The order for a seed depends on this.
MOST_INDEXED_BYTES = 4 << 30
_REGISTER = " Run it through shardpipes.cli.main, after sp.formats.register of your format."


class ReaderOptions(TypedDict, total=False):
    """The keyword arguments that all readers of record files take."""

    counts: str | os.PathLike[str] | None  # a file from `shardpipes count`
    index: str | os.PathLike[str] | None  # a folder from `shardpipes index`
    on_error: OnError  # "skip" leaves out bad records, and warns of them
    storage_options: Mapping[str, Any] | None  # for fsspec
    cache_limit: int | None  # the most bytes that downloads may take on disk


def source_of(paths: Paths, format: Format, options: ReaderOptions) -> Stage:
    """List the files, find their counts or index, and return the stage that reads them."""
    for name in options:
        checks.choice(f"an option of {format.reader}", name, ReaderOptions.__annotations__)
    store = Store(options.get("storage_options"), options.get("cache_limit"))
    if isinstance(format, Mds):
        files, format = find_shards(paths, format, store)
    else:
        files = files_to_read(paths, format.suffixes, store)
    count_file = counts.locate(options.get("counts"), store)
    # The count file or the index may be in the same folder as the data.
    files = tuple(file for file in files if file != count_file and not is_index_file(file))
    if not files:
        raise DataError("the paths name a count file or an index, and no data")
    data = RecordFiles(files, format, store, skips(options.get("on_error", "raise")))
    known: counts.Counts | StoredOffsets | None = None
    if (index := options.get("index")) is not None:
        if count_file is not None:
            raise ValueError("an index holds the counts too, so give index= without counts=")
        known = StoredOffsets(index, data)
    elif count_file is not None:
        known = counts.Counts.given(count_file, data)
    elif isinstance(format, Mds):
        known = stated_counts(files, format)
    elif not _is_indexed_automatically(data):
        known = written.counts_of(data)
    access = _choose_access(data, known, paths)
    source = (UncountedFiles if access is Access.UNCOUNTED else Files)((), data, access, known)
    return SkipErrors((source,)) if data.skips else source


def _is_uncompressed(data: RecordFiles) -> bool:
    return not any(compressed(file.name) for file in data.files)


def _is_indexed_automatically(data: RecordFiles) -> bool:
    small = sum(file.size for file in data.files) <= MOST_INDEXED_BYTES
    return small and not data.remote and _is_uncompressed(data)


def _choose_access(
    data: RecordFiles, known: counts.Counts | StoredOffsets | None, paths: Any
) -> Access:
    """Decide how the files are read. Warn if only their size keeps them from being indexed."""
    if _is_indexed_automatically(data):
        return Access.INDEXED
    plain, size = _is_uncompressed(data), sum(file.size for file in data.files)
    if plain and isinstance(known, StoredOffsets) and not data.format.recodes:
        return Access.IN_RUNS
    if known is not None:
        return Access.COUNTED
    if plain and not (data.remote or data.skips):
        warn(
            f"the files are too large to be indexed automatically ({size / 2**30:.1f} GiB, above "
            f"{MOST_INDEXED_BYTES >> 30}), so the pipe has no len(), and only neighbouring files "
            "are shuffled together. "
            f"Run `{_index_command(data, paths)}` once, and give "
            f"{data.format.reader} index='INDEX'.{_REGISTER * isinstance(data.format, Custom)}"
        )
    return Access.UNCOUNTED


def _index_command(data: RecordFiles, paths: Paths) -> str:
    """Return the `shardpipes index` command for these files, with the reader's options as flags."""
    named = os.fsdecode(paths) if isinstance(paths, str | os.PathLike) else "PATHS"
    return shlex.join(["shardpipes", "index", named, *flags_of(data.format), "-o", "INDEX"])
