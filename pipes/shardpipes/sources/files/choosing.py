"""Choosing the files of a reader.

A list or a glob gives the files that it names. A folder stands for one whole data set, so it is
refused if reading its files would lose, repeat or leak samples.
"""

import os
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

from shardpipes.errors import DataError
from shardpipes.index import written
from shardpipes.sources.files import lake_tables, saved_datasets, splits
from shardpipes.sources.files.descriptions import without_descriptions, without_notes
from shardpipes.storage.compression import strip_compression
from shardpipes.storage.files import File, Folder, hidden, is_companion, is_scratch
from shardpipes.storage.listing import with_sizes
from shardpipes.storage.paths import Paths, expand
from shardpipes.storage.store import Store

_HADOOP_PART = re.compile(r"(part-[\w-]*\d[\w-]*|\d{6}_\d+)(\.(gz|bz2|zst|snappy|deflate))?")
# Paths are joined with zero bytes, as one search of them all is faster than one of each.
_SUFFIXES = re.compile(r"(?:\.[a-zA-Z]\w*)+\0")
_DIGIT = re.compile(r"\d")
_ZEROS = str.maketrans("123456789", "0" * 9)


def column_names(columns: Sequence[str] | None) -> tuple[str, ...] | None:
    """Check a reader's `columns=`."""
    if columns is not None and (isinstance(columns, str) or len({*columns}) < max(len(columns), 1)):
        raise ValueError(f"columns must be a list of distinct names, or None, not {columns!r}")
    return None if columns is None else tuple(columns)


def files_to_read(
    paths: Paths, suffixes: tuple[str, ...], store: Store, *, all_splits: bool = False
) -> tuple[File, ...]:
    """List `paths` for a reader of files with `suffixes`, and check the folders among them.

    With `all_splits`, a folder may hold several splits.
    """

    def choose(folder: Folder) -> list[File]:
        lake_tables.check_live(folder, store)
        written.check_whole(folder, store)
        _check_no_strays(folder, suffixes, store)
        folder = folder._replace(data=without_descriptions(folder, store))
        if ".arrow" in suffixes:
            folder = folder._replace(data=saved_datasets.data_of(folder, store, all_splits))
        if not suffixes:
            folder = folder._replace(data=without_notes(folder))
        if not all_splits:
            splits.check_one_split(folder)
        return folder.data

    files = expand(paths, storage_options=store.storage_options, suffixes=suffixes, choose=choose)
    store.keep_copies(files)
    return files


def _check_no_strays(folder: Folder, suffixes: tuple[str, ...], store: Store) -> None:
    """Raise if a file that the suffixes leave out looks like more of the data."""
    if not (suffixes and folder.others):
        return
    suspects = [
        file
        for file in {*_with_more_suffixes(folder, suffixes), *_numbered_as_shards(folder)}
        if not is_companion(file)
        and not any(hidden(part) or is_scratch(part) for part in folder.path_of(file).split("/"))
    ]
    suspects = with_sizes(suspects, store.storage_options or {})
    if strays := sorted(folder.path_of(file) for file in suspects if file.size):
        raise DataError(
            f"{folder} has files that look like data, but don't end in {' or '.join(suffixes)}: "
            f"{reprlib.repr(strays)}. To read them, rename them or list them in the paths. To "
            f"leave them out, use the glob {folder.glob(folder.pattern_of(folder.data))}."
        )


def _with_more_suffixes(folder: Folder, suffixes: tuple[str, ...]) -> Iterator[File]:
    """Yield files such as `b.jsonl.1` and `b.jsonl.part`.

    One like `a.jsonl.bak` or `a.tar.json` belongs to the data file that it is named after, if that
    is there.
    """
    inner_suffix = re.compile(f"(?:{'|'.join(map(re.escape, suffixes))})(?![a-z])", re.IGNORECASE)
    taken = cache(lambda: {strip_compression(folder.path_of(file)) for file in folder.data})
    for file in folder.others:
        if match := inner_suffix.search(file.name):
            base = folder.path_of(file).removesuffix(file.name) + file.name[: match.end()]
            ending = strip_compression(file.name)[match.end() :]
            if base not in taken() or re.fullmatch(r"(\.\w+)?\W[\d-]+", ending):
                yield file


def _numbered_as_shards(folder: Folder) -> Iterator[File]:
    """Yield files such as `shard-1.zip` beside `shard-0.jsonl`, and Hadoop's `part-00001`.

    A kind of file only accompanies the data if one of them is named after a data file, as `0.jpg`
    is after `0.json`.
    """
    numbered = [file for file in folder.others if _DIGIT.search(file.url, len(folder.url))]
    shapes = set(_shapes(folder.data)) if numbered else set()
    # Of each suffix, the files whose paths are those of data, but for their numbers and suffixes.
    alike: dict[str, list[File]] = defaultdict(list)
    for file, shape in zip(numbered, _shapes(numbered), strict=True):
        if shape in shapes:
            alike[os.path.splitext(file.url)[1]].append(file)
        elif _HADOOP_PART.fullmatch(file.name):
            yield file
    stems = set(_stems(folder.data)) if alike else set()
    for files in alike.values():
        if stems.isdisjoint(_stems(files)):
            yield from files


def _stems(files: list[File]) -> list[str]:
    """Return the files' paths without their suffixes."""
    return _SUFFIXES.sub("\0", "".join(f"{file.url}\0" for file in files)).split("\0")[:-1]


def _shapes(files: list[File]) -> list[str]:
    """Return the files' paths without their suffixes, and with 0 for each digit."""
    return "\0".join([*_stems(files), ""]).translate(_ZEROS).split("\0")[:-1]
