"""From a reader's arguments to its source."""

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
from shardpipes.formats.table import flags_of
from shardpipes.index import counts, written
from shardpipes.index.folder import StoredOffsets, is_index_file
from shardpipes.sources.files.source import Files, Way
from shardpipes.sources.files.uncounted import DealtFiles
from shardpipes.stages.skipping import OnError, Skip, skips
from shardpipes.storage.compression import compressed
from shardpipes.storage.paths import Paths, expand
from shardpipes.storage.store import Store

# Larger data is not scanned before the first batch. The order for a seed depends on this.
MOST_INDEXED_BYTES = 4 << 30
_REGISTER = " Run it through shardpipes.cli.main, after sp.formats.register of your format."


class ReaderOptions(TypedDict, total=False):
    """What the readers of text and tar files take."""

    counts: str | os.PathLike[str] | None  # a file from `shardpipes count`
    index: str | os.PathLike[str] | None  # a folder from `shardpipes index`
    on_error: OnError  # "skip" leaves out bad records, and warns of them
    storage_options: Mapping[str, Any] | None  # for fsspec
    cache_limit: int | None  # the most bytes that downloads may take on disk


def source_of(paths: Paths, format: Format, options: ReaderOptions) -> Stage:
    for name in options:
        checks.choice(f"an option of {format.reader}", name, ReaderOptions.__annotations__)
    store = Store(options.get("storage_options"), options.get("cache_limit"))
    files = expand(paths, storage_options=store.storage_options, suffixes=format.suffixes)
    count_file = counts.locate(options.get("counts"), store)
    # Either may lie among the data.
    files = tuple(file for file in files if file != count_file and not is_index_file(file))
    if not files:
        raise DataError("the paths name a count file or an index, and no data")
    data = RecordFiles(files, format, store, skips(options.get("on_error", "raise")))
    jobs = written.finished_jobs(files)
    known: counts.Counts | StoredOffsets | None = None
    if (index := options.get("index")) is not None:
        if count_file is not None:
            raise ValueError("an index holds the counts too, so give index= without counts=")
        known = StoredOffsets(index, data)
    elif count_file is not None:
        known = counts.Counts.given(count_file, data)
    elif not _is_indexed_unasked(data):
        known = written.counts_of(data, jobs)
    way = _way(data, known, paths)
    source = (DealtFiles if way is Way.UNCOUNTED else Files)((), data, way, known)
    return Skip((source,)) if data.skips else source


def _is_plain(data: RecordFiles) -> bool:
    return not any(compressed(file.name) for file in data.files)


def _is_indexed_unasked(data: RecordFiles) -> bool:
    small = sum(file.size for file in data.files) <= MOST_INDEXED_BYTES
    return small and not data.remote and _is_plain(data)


def _way(data: RecordFiles, known: counts.Counts | StoredOffsets | None, paths: Any) -> Way:
    if _is_indexed_unasked(data):
        return Way.INDEXED
    plain, size = _is_plain(data), sum(file.size for file in data.files)
    if plain and isinstance(known, StoredOffsets) and not data.format.recodes:
        return Way.IN_RUNS
    if known is not None:
        return Way.COUNTED
    if plain and not (data.remote or data.skips):
        warn(
            f"the files are too large to be indexed unasked ({size / 2**30:.1f} GiB, above "
            f"{MOST_INDEXED_BYTES >> 30}), so the pipe has no len and no equal steps, and shuffles "
            f"only neighbouring files together. Run `{_index_command(data, paths)}` once, and give "
            f"{data.format.reader} index='INDEX'.{_REGISTER * isinstance(data.format, Custom)}"
        )
    return Way.UNCOUNTED


def _index_command(data: RecordFiles, paths: Paths) -> str:
    """With the flags for whatever options the reader was given."""
    named = os.fsdecode(paths) if isinstance(paths, str | os.PathLike) else "PATHS"
    return shlex.join(["shardpipes", "index", named, *flags_of(data.format), "-o", "INDEX"])
