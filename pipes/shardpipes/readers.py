"""Pipes over files as they are, local or remote."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from shardpipes import checks
from shardpipes.core.stage import Stage
from shardpipes.pipe import Pipe
from shardpipes.sources import counts
from shardpipes.sources.counted_files import CountedFiles
from shardpipes.sources.formats.base import MAX_RECORD_BYTES, Format
from shardpipes.sources.formats.csv import Csv
from shardpipes.sources.formats.jsonl import JsonLines
from shardpipes.sources.formats.lines import Lines
from shardpipes.sources.formats.tar import Tar
from shardpipes.sources.indexed_files import IndexedFiles
from shardpipes.sources.parquet import Parquet
from shardpipes.sources.records import RecordFiles
from shardpipes.sources.uncounted_files import UncountedFiles
from shardpipes.stages.skipping import OnError, Skip, skips
from shardpipes.storage.compression import compressed
from shardpipes.storage.paths import Paths, expand
from shardpipes.storage.store import Store

# Larger data is not scanned before the first batch. The order for a seed depends on this.
MOST_INDEXED_BYTES = 4 << 30


class ReaderOptions(TypedDict, total=False):
    """What the readers of text and tar files take."""

    counts: str | os.PathLike[str] | None  # a file from `shardpipes count`
    on_error: OnError  # "skip" leaves out bad records, and warns of them
    storage_options: Mapping[str, Any] | None  # for fsspec
    cache_limit: int | None  # the most bytes that downloads may take on disk


def read_lines(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[ReaderOptions],
) -> Pipe[str]:
    """Each line of text files, without its ending. Only LF, CRLF and CR end a line.

    `paths` is a path, folder, glob, brace range or fsspec URL, or a list of them.
    """
    return _read(paths, Lines(max_record_bytes, encoding), options)


def read_jsonl(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[ReaderOptions],
) -> Pipe[Any]:
    """The JSON value on each line. Blank lines are skipped."""
    return _read(paths, JsonLines(max_record_bytes, encoding), options)


def read_csv(
    paths: Paths,
    *,
    header: bool = True,
    delimiter: str | None = None,
    quoting: bool = True,
    skip_lines: int = 0,
    encoding: str = "utf-8",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[ReaderOptions],
) -> Pipe[Any]:
    """Each row as a dict of str, or as a list if there is no `header`. Empty rows are skipped.

    The delimiter is a tab for `.tsv`, and otherwise whichever of comma, semicolon, tab and bar
    fits the first lines. `quoting=False` takes quotes as plain text. `skip_lines` passes over a
    title at the top of each file.
    """
    format = Csv(max_record_bytes, encoding, header, delimiter, quoting, skip_lines)
    return _read(paths, format, options)


def read_tar(
    paths: Paths, *, max_record_bytes: int = MAX_RECORD_BYTES, **options: Unpack[ReaderOptions]
) -> Pipe[dict[str, Any]]:
    """WebDataset samples: dicts of `__key__`, and bytes by extension. See `Pipe.decode`."""
    return _read(paths, Tar(max_record_bytes), options)


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_limit: int | None = None,
) -> Pipe[dict[str, Any]]:
    """Each row as a dict. `.batch().collate()` gathers whole columns, and makes no rows."""
    if columns is not None and (isinstance(columns, str) or len({*columns}) < max(len(columns), 1)):
        raise ValueError(f"columns must be a list of distinct names, or None, not {columns!r}")
    store = Store(storage_options, cache_limit)
    files = expand(paths, storage_options=storage_options, suffixes=(".parquet", ".parq", ".pq"))
    return Pipe(Parquet((), files, store, None if columns is None else tuple(columns)))


def _read(paths: Paths, format: Format, options: ReaderOptions) -> Pipe[Any]:
    for name in options:
        checks.choice(f"an option of {format.reader}", name, ReaderOptions.__annotations__)
    store = Store(options.get("storage_options"), options.get("cache_limit"))
    files = expand(paths, storage_options=store.storage_options, suffixes=format.suffixes)
    count_file = counts.locate(options.get("counts"), store)
    files = tuple(file for file in files if file != count_file)  # it may lie among the data
    data = RecordFiles(files, format, store, skips(options.get("on_error", "raise")))
    claimed = None if count_file is None else counts.load(count_file, data)
    plain = not any(file.remote or compressed(file.name) for file in files)
    source: Stage
    if plain and sum(file.size for file in files) <= MOST_INDEXED_BYTES:
        source = IndexedFiles((), data, claimed)
    elif claimed is not None:
        source = CountedFiles((), data, claimed)
    else:
        source = UncountedFiles((), data)
    return Pipe(Skip((source,)) if data.skips else source)
