"""The first records of files and an estimate of their number, for `peek`.

Only the beginnings of the files are read.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from shardpipes.commands.file_arguments import formats_in
from shardpipes.core.graph import sources
from shardpipes.core.run import Run
from shardpipes.core.stage import Source
from shardpipes.formats import arrow_ipc, parquet
from shardpipes.formats.arrow_block import Table
from shardpipes.formats.files import RecordFiles
from shardpipes.formats.mds import Mds
from shardpipes.formats.table import SELF_COUNTING, configured, only_format
from shardpipes.index.record_batches import ArrowFiles
from shardpipes.index.row_groups import RowGroups
from shardpipes.order.keys import span
from shardpipes.showing.lengths import quick_count
from shardpipes.showing.text import with_noun
from shardpipes.sources.files.arrow import Arrow, arrow_source
from shardpipes.sources.files.mds_shards import find_shards
from shardpipes.sources.files.opening import ReaderOptions, source_of
from shardpipes.sources.files.parquet import Parquet, parquet_source
from shardpipes.sources.files.source import Files
from shardpipes.sources.files.tokens import Tokens
from shardpipes.storage.compression import compressed
from shardpipes.storage.paths import File
from shardpipes.storage.store import Store

_FOOTERS_AT_ONCE = 16
_WINDOW = 16  # tokens


@dataclass(frozen=True)
class Preview:
    """What `peek` shows of a set of files."""

    source: Source
    files: Sequence[File]
    amount: str  # the number of records in words, such as "62 rows"
    records: list[Any]
    fields: dict[str, str] | None = None  # each field's type, if the files have a schema
    heading: Sequence[str] = ()  # the lines to show in place of the reader's call


def preview_of(arguments: argparse.Namespace) -> Preview:
    name = arguments.format or only_format(formats_in(arguments) or {"lines"})
    if name == "arrow" and not (arguments.counts or arguments.dtype):
        store = Store(arguments.storage_options, arguments.cache_limit)
        source = arrow_source(arguments.paths, None, arguments.index, store)
        return _arrow_preview(source, arguments.n)
    if name in SELF_COUNTING and (arguments.counts or arguments.index):
        raise ValueError(f"files of {name} hold their own counts, and need no --counts or --index")
    if name != "tokens" and arguments.dtype:
        raise ValueError(f"--dtype needs --format tokens; these files would be read as {name}")
    if name == "parquet":
        return _preview_parquet(arguments)
    return _preview_tokens(arguments) if name == "tokens" else _preview_records(name, arguments)


def source_preview(source: Source, n: int) -> Preview:
    """Preview the first `n` records of a source over record files or tables."""
    if isinstance(source, Files):
        return _records_preview(source, n)
    if isinstance(source, Arrow):
        return _arrow_preview(source, n)
    assert isinstance(source, Parquet)
    return _parquet_preview(source, n)


def _preview_records(name: str, arguments: argparse.Namespace) -> Preview:
    options = ReaderOptions(
        counts=arguments.counts,
        index=arguments.index,
        storage_options=arguments.storage_options,
        cache_limit=arguments.cache_limit or 0,  # the cache would fetch files to their end
    )
    format, fields = configured(name, vars(arguments)), None
    if isinstance(format, Mds):
        format, fields = _without_pickles(format, arguments)
    [source] = sources(source_of(arguments.paths, format, options))
    assert isinstance(source, Files)
    return replace(_records_preview(source, arguments.n), fields=fields)


def _without_pickles(format: Mds, arguments: argparse.Namespace) -> tuple[Mds, dict[str, str]]:
    """Return `format` for the columns that can be read, and the first shard's encodings."""
    store = Store(arguments.storage_options, arguments.cache_limit)
    files, found = find_shards(arguments.paths, format, store, decodes=False)
    fields = {column.name: column.encoding for column in found.shards[files[0].url].columns}
    if pickled := [name for name, encoding in fields.items() if encoding == "pkl"]:
        format = replace(format, columns=tuple(name for name in fields if name not in pickled))
    return format, fields | dict.fromkeys(pickled, "pkl, which columns= must leave out")


def _records_preview(source: Files, n: int) -> Preview:
    data = source.data
    records = list(islice(chain.from_iterable(map(data.items, range(len(data.files)))), n))
    count = len(records) if len(records) < n else quick_count(source)
    amount = _estimate(data) if count is None else with_noun(count, "record")
    return Preview(source, data.files, amount, records)


def _estimate(data: RecordFiles) -> str:
    """Estimate the number of records from the first chunk, if offsets are those on disk."""
    if not (data.format.recodes or any(compressed(file.name) for file in data.files)):
        for chunk in chain.from_iterable(map(data.scan, range(len(data.files)))):
            seen = chunk.offset + int(chunk.ends[-1])
            return _about(chunk.starts.size, seen, data.files, "records")
    return "`shardpipes count` finds the number of records"


def _about(count: int, in_bytes: int, files: Sequence[File], noun: str) -> str:
    """Describe the total in `files`, given that the first `in_bytes` bytes hold `count` items."""
    scaled = count * sum(file.size for file in files) / max(in_bytes, 1)
    return f"about {float(f'{scaled:.2g}'):,.0f} {noun}, estimated from the first"


def _preview_parquet(arguments: argparse.Namespace) -> Preview:
    remote = arguments.storage_options, arguments.cache_limit
    source = parquet_source(arguments.paths, None, None, "hive", *remote)
    assert isinstance(source, Parquet)
    return _parquet_preview(source, arguments.n)


def _parquet_preview(source: Parquet, n: int) -> Preview:
    files, rows, seen, count = source.files, list[Any](), 0, 0
    while seen < len(files) and len(rows) < n:
        next_files = files[seen : (seen := seen + _FOOTERS_AT_ONCE)]
        groups = RowGroups(
            next_files, source.store, source.columns, source.filter, source.keys_above
        )
        rows += islice(_rows(groups, source.store), n - len(rows))
        count += int(groups.sizes.sum())
    if (exact := count if seen >= len(files) else quick_count(source)) is None:
        amount = _about(count, sum(file.size for file in files[:seen]), files, "rows")
    else:
        amount = with_noun(exact, "row")
    return Preview(
        source, files, amount, rows, {field.name: str(field.type) for field in groups.schema}
    )


def _rows(groups: RowGroups, store: Store) -> Iterator[Any]:
    """Yield rows, fetching little. `read_parquet` fetches whole row groups, maybe of gigabytes."""
    decoder = parquet.Decoder(groups.schema)
    for file_index, number in zip(groups.files.tolist(), groups.numbers.tolist(), strict=True):
        file = groups.read[file_index]
        for table in decoder.tables(
            parquet.opened(file, store), file, number, groups.constants(file_index)
        ):
            yield from Table.of(table).rows()


def _arrow_preview(source: Arrow, n: int) -> Preview:
    """Read only the first parts, as counting a remote file takes a request for each batch."""
    rows: list[Any] = []
    count = seen = 0
    for file in source.files:
        layout = arrow_ipc.layout_of(file, source.store, most_rows=n - len(rows))
        if rows and not layout.parts:
            continue
        schema = ArrowFiles((file,), source.store, [layout]).schema(source.columns)
        opened = arrow_ipc.OpenFile(file, source.store, layout, schema)
        for part in layout.parts:
            tables = (table.slice(0, n) for _, table in opened.tables(part))
            found = chain.from_iterable(Table.of(table).rows() for table in tables)
            rows += islice(found, n - len(rows))
            count, seen = count + part.rows, seen + part.stop - part.start
        if len(rows) == n:
            break
    if (exact := len(rows) if len(rows) < n else quick_count(source)) is None:
        amount = _about(count, seen, source.files, "rows")
    else:
        amount = with_noun(exact, "row")
    return Preview(
        source, source.files, amount, rows, {field.name: str(field.type) for field in schema}
    )


def _preview_tokens(arguments: argparse.Namespace) -> Preview:
    store = Store(arguments.storage_options, arguments.cache_limit)
    source = Tokens.checked(arguments.paths, 1, arguments.dtype, 0, False, store)
    parts = source.data.parts
    total = sum(part.tokens for part in parts)
    source = replace(source, length=max(min(_WINDOW, total), 1))
    view = source.open_view(Run())
    windows = list(map(np.ndarray.tolist, view.take(span(0, min(arguments.n, view.length)))))
    fields = {"input_ids": source.data.dtype.name}
    if all(part.boundaries for part in parts):
        fields["position_ids"] = "with positions=True"
    return Preview(
        source, [part.file for part in parts], with_noun(total, "token"), windows, fields
    )
