"""The `sp.read_*` functions, which make pipes over local or remote files."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

from shardpipes import late
from shardpipes.core.recipes import with_recipe
from shardpipes.formats.base import MAX_RECORD_BYTES
from shardpipes.formats.csv import Csv
from shardpipes.formats.csv_columns import Selection
from shardpipes.formats.custom import Custom, RecordFormat
from shardpipes.formats.json_array import JsonArray
from shardpipes.formats.jsonl import JsonLines
from shardpipes.formats.lines import Lines
from shardpipes.formats.mds import Mds
from shardpipes.formats.tar import Tar
from shardpipes.pipe import Pipe
from shardpipes.sources.files.arrow import arrow_source
from shardpipes.sources.files.choosing import column_names
from shardpipes.sources.files.opening import ReaderOptions, source_of
from shardpipes.sources.files.parquet import parquet_source
from shardpipes.sources.files.tokens import Tokens
from shardpipes.storage.paths import Paths
from shardpipes.storage.store import Store

# pyarrow imports these when it first converts a column, pandas only if it is installed.
_ARROW_IMPORTS = ("pyarrow.compute", "pyarrow.pandas_compat", "pyarrow.vendored.version", "pandas")


def read_lines(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[ReaderOptions],
) -> Pipe[str]:
    """Read each line of text files, without its ending. Only LF, CRLF and CR end a line.

    Args:
        paths: A path, folder, glob, brace range or URL, or a list of them.
        encoding: The files' text encoding.
        max_record_bytes: A longer record is an error.
        **options: `counts`, a file from `shardpipes count`; `index`, a folder from `shardpipes
            index`; `on_error="skip"`, to leave out bad records with a warning; `storage_options`,
            for fsspec; and `cache_limit`, the most bytes that downloads may take on disk.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "a.txt").write_text("one\\ntwo\\n")
        ...     list(sp.read_lines(folder))
        ['one', 'two']
    """
    return Pipe(with_recipe(source_of, paths, Lines(max_record_bytes, encoding), options))


def read_jsonl(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[ReaderOptions],
) -> Pipe[Any]:
    """Read the JSON value on each line. Blank lines are skipped.

    Args:
        paths: A path, folder, glob, brace range or URL, or a list of them.
        encoding: The files' text encoding.
        max_record_bytes: A longer record is an error.
        **options: As for `read_lines`.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "a.jsonl").write_text('{"id": 1}\\n{"id": 2}\\n')
        ...     list(sp.read_jsonl(folder))
        [{'id': 1}, {'id': 2}]
    """
    return Pipe(with_recipe(source_of, paths, JsonLines(max_record_bytes, encoding), options))


def read_json(
    paths: Paths,
    field: str | None = None,
    *,
    encoding: str = "utf-8",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[ReaderOptions],
) -> Pipe[Any]:
    """Read each element of the one array that each JSON file holds. No file is loaded whole.

    Args:
        paths: A path, folder, glob, brace range or URL, or a list of them.
        field: The field of the top-level object that holds the array. None if the file is the array
            itself.
        encoding: The files' text encoding.
        max_record_bytes: A longer element is an error.
        **options: As for `read_lines`.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "a.json").write_text('{"v": 1, "data": ["red", "green"]}')
        ...     list(sp.read_json(folder, field="data"))
        ['red', 'green']
    """
    return Pipe(
        with_recipe(source_of, paths, JsonArray(max_record_bytes, encoding, field), options)
    )


def read_csv(
    paths: Paths,
    *,
    columns: Sequence[str] | Sequence[int] | None = None,
    dtypes: Mapping[str, type] | Mapping[int, type] | None = None,
    decimal: str | None = None,
    header: bool = True,
    delimiter: str | None = None,
    quoting: bool = True,
    skip_lines: int = 0,
    encoding: str = "utf-8",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[ReaderOptions],
) -> Pipe[Any]:
    """Read each row as a dict, or as a list if there is no `header`. Empty rows are skipped.

    Args:
        paths: A path, folder, glob, brace range or URL, or a list of them.
        columns: The columns to keep, in this order: names, or positions if there is no header.
        dtypes: `int`, `float`, `bool` or `str` for some columns, whose empty cells are then None. A
            cell that doesn't fit is an error. The other columns stay str, unchanged.
        decimal: The decimal mark, "." or ",". By default each file's first lines decide, and a
            number that they leave in doubt, such as 1,234, is an error.
        header: Whether each file's first row names the columns.
        delimiter: By default a tab for `.tsv`, and otherwise whichever of comma, semicolon, tab and
            bar fits the first lines.
        quoting: False takes quotes as plain text.
        skip_lines: The number of lines to skip at the top of each file, such as a title.
        encoding: The files' text encoding.
        max_record_bytes: A longer row is an error.
        **options: As for `read_lines`.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "a.csv").write_text("item;age;price\\ntea;;3,50\\n")
        ...     list(sp.read_csv(folder, dtypes={"age": int, "price": float}))
        [{'item': 'tea', 'age': None, 'price': 3.5}]
    """
    selection = Selection.of(columns, dtypes, decimal, header)
    format = Csv(max_record_bytes, encoding, header, delimiter, quoting, skip_lines, selection)
    return Pipe(with_recipe(source_of, paths, format, options))


def read_tar(
    paths: Paths, *, max_record_bytes: int = MAX_RECORD_BYTES, **options: Unpack[ReaderOptions]
) -> Pipe[dict[str, Any]]:
    """Read WebDataset samples: dicts of `__key__`, and bytes by extension. See `Pipe.decode`.

    Args:
        paths: A path, folder, glob, brace range or URL, or a list of them.
        max_record_bytes: A longer record is an error.
        **options: As for `read_lines`.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = sp.write(sp.source([{"__key__": "a", "txt": "cat"}]), folder + "/{}.tar")
        ...     list(sp.read_tar(folder))
        [{'__key__': 'a', 'txt': b'cat'}]
    """
    return Pipe(with_recipe(source_of, paths, Tar(max_record_bytes), options))


def read_mds(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[ReaderOptions],
) -> Pipe[dict[str, Any]]:
    """Read each sample of MosaicML's MDS shards as a dict. Images stay bytes; see `Pipe.decode`.

    Args:
        paths: The folder or URL that has `index.json`, or one whose subfolders each have one. Also
            a glob or a list of such folders, or of single shards.
        columns: The columns to decode, in this order. Any of the encoding `pkl` must be left out.
        max_record_bytes: A longer sample is an error.
        **options: As for `read_lines`. The pipe has a `len()` without `counts` or `index`.

    Examples:
        >>> import json, pathlib, struct, tempfile
        >>> shard = {"format": "mds", "samples": 1, "raw_data": {"basename": "a.mds", "bytes": 20}}
        >>> shard |= {"column_names": ["id"], "column_encodings": ["int"], "column_sizes": [8]}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "a.mds").write_bytes(struct.pack("<3Iq", 1, 12, 20, 7))
        ...     index = json.dumps({"version": 2, "shards": [shard]})
        ...     _ = pathlib.Path(folder, "index.json").write_text(index)
        ...     list(sp.read_mds(folder))
        [{'id': 7}]
    """
    return Pipe(
        with_recipe(source_of, paths, Mds(max_record_bytes, column_names(columns)), options)
    )


def read_files(
    paths: Paths,
    format: RecordFormat,
    *,
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[ReaderOptions],
) -> Pipe[Any]:
    """Read each record of files in a format of your own, as its `decode` returns it.

    Args:
        paths: A path, folder, glob, brace range or URL, or a list of them.
        format: An instance of your subclass of `sp.formats.RecordFormat`.
        max_record_bytes: A longer record is an error.
        **options: As for `read_lines`.

    Examples:
        >>> import pathlib, tempfile
        >>> class Pairs(sp.formats.RecordFormat):
        ...     name = "pairs"
        ...     def record_size(self, data):
        ...         return 2
        ...     def decode(self, record):
        ...         return tuple(record)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "a.bin").write_bytes(bytes([1, 2, 3, 4]))
        ...     list(sp.read_files(folder, Pairs()))
        [(1, 2), (3, 4)]
    """
    return Pipe(with_recipe(source_of, paths, Custom.of(format, max_record_bytes), options))


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    filters: Any = None,
    partitioning: Literal["hive"] | None = "hive",
    storage_options: Mapping[str, Any] | None = None,
    cache_limit: int | None = None,
) -> Pipe[dict[str, Any]]:
    """Read each row as a dict. `.batch(n).columns()` and the default collate build no dicts.

    Args:
        paths: A path, folder, glob, brace range or URL, or a list of them.
        columns: The columns to read, in this order.
        filters: The rows to keep, as pyarrow takes them: `[("score", ">", 0.5)]`, a list of such
            lists of which any may hold, or an expression. The pipe keeps its `len()`.
        partitioning: "hive" makes columns of folders such as `label=cat`; None ignores them.
        storage_options: For fsspec, such as credentials.
        cache_limit: The most bytes that downloads may take on disk.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = sp.write(sp.source([{"id": 1}, {"id": 2}]), folder + "/{}.parquet")
        ...     list(sp.read_parquet(folder, filters=[("id", ">", 1)]))
        [{'id': 2}]
    """
    late.before_workers(*_ARROW_IMPORTS)
    options = columns, filters, partitioning, storage_options, cache_limit
    return Pipe(with_recipe(parquet_source, paths, *options))


def read_arrow(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    index: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_limit: int | None = None,
) -> Pipe[dict[str, Any]]:
    """Read each row of Arrow IPC or Feather files as a dict, as `read_parquet` does.

    Args:
        paths: A path, folder, glob, brace range or URL, or a list of them. A folder from Hugging
            Face's `save_to_disk` gives the files that it lists.
        columns: The columns to read, in this order.
        index: A folder from `shardpipes index`, which saves counting the rows on each machine.
        storage_options: For fsspec, such as credentials.
        cache_limit: The most bytes that downloads may take on disk.

    Examples:
        >>> import tempfile, pyarrow.feather
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     pyarrow.feather.write_feather(pyarrow.table({"id": [1, 2]}), folder + "/a.arrow")
        ...     list(sp.read_arrow(folder))
        [{'id': 1}, {'id': 2}]
    """
    late.before_workers(*_ARROW_IMPORTS)
    return Pipe(
        with_recipe(arrow_source, paths, columns, index, Store(storage_options, cache_limit))
    )


def read_tokens(
    paths: Paths,
    length: int,
    dtype: Any = None,
    overlap: int = 0,
    positions: bool = False,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_limit: int | None = None,
) -> Pipe[Any]:
    """Read windows of the files' concatenated tokens, as int64 arrays. The pipe has a `len()`.

    The tokens at the very end that fill no window are left out.

    Args:
        paths: Shards from `sp.write`, Megatron's `.bin` with its `.idx`, `.npy`, or raw tokens.
        length: The tokens in a window.
        dtype: The type of raw tokens, such as "uint16". Other files store their type.
        overlap: The tokens that a window shares with the next; 1 gives next-token targets.
        positions: Yield dicts of "input_ids" and "position_ids", which restart at each document and
            in each window.
        storage_options: For fsspec, such as credentials.
        cache_limit: The most bytes that downloads may take on disk.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = sp.write(sp.source([[1, 2, 3], [4, 5, 6]]), folder + "/{}.bin", dtype="uint16")
        ...     [window.tolist() for window in sp.read_tokens(folder, 3, overlap=1)]
        [[1, 2, 3], [3, 4, 5]]
    """
    store = Store(storage_options, cache_limit)
    return Pipe(with_recipe(Tokens.checked, paths, length, dtype, overlap, positions, store))
