"""The count file of `shardpipes count` and `counts=` (see docs/reference/files.md)."""

import json
import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from shardpipes.errors import DataError
from shardpipes.formats.files import RecordFiles
from shardpipes.index import naming
from shardpipes.storage.compression import compressed
from shardpipes.storage.paths import File, expand
from shardpipes.storage.store import Store

FORMAT = 1
_MARK_EVERY = 64 << 20


class FileCount(msgspec.Struct, frozen=True, omit_defaults=True):
    """One data file's entry in a count file: its size, its record count and their bytes."""

    size: int
    records: int
    record_bytes: int
    # (record, offset) pairs at which reading a plain file can start.
    marks: tuple[tuple[int, int], ...] = ()
    # Set by `sp.write`, to tell its shard from a later file of the same size: the modification
    # time, and a hash of the last bytes.
    modified: str = ""
    ending: str = ""


class CountFile(msgspec.Struct):
    """The JSON document of a count file. `files` is keyed by `naming.short_names`."""

    format: int
    reader: str
    options: dict[str, Any]
    files: dict[str, FileCount]

    def dumps(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


def count(data: RecordFiles, index: int) -> FileCount:
    """Scan file `index` of `data`, and count its records."""
    file, records, record_bytes, last_mark = data.files[index], 0, 0, 0
    marks = []
    for chunk in data.scan(index):
        offset = chunk.offset + int(chunk.starts[0])
        if offset - last_mark >= _MARK_EVERY and not compressed(file.name):
            marks.append((records, last_mark := offset))
        records += chunk.starts.size
        record_bytes += int((chunk.ends - chunk.starts).sum())
    return FileCount(file.size, records, record_bytes, tuple(marks))


def dumps(data: RecordFiles, counts: Iterable[FileCount]) -> bytes:
    files = dict(zip(naming.short_names(data.files), counts, strict=True))
    return CountFile(FORMAT, data.format.reader, data.format.options(), files).dumps()


def locate(location: Any, store: Store) -> File | None:
    """Return the file that a `counts=` argument names, or None for None."""
    if location is None:
        return None
    if not isinstance(location, str | os.PathLike):
        raise TypeError(
            f"counts must be the path or URL of a file from `shardpipes count`, not {location!r}"
        )
    files = expand(location, storage_options=store.storage_options)
    if len(files) > 1:
        raise DataError(f"counts must name one file, but it matches {len(files)}")
    return files[0]


class Counts:
    """The record count of each listed file. `origin` names their source in errors."""

    def __init__(self, files: Sequence[File], entries: Sequence[FileCount], origin: str) -> None:
        self._files, self._entries, self._origin = files, entries, origin
        self.counts = np.array([entry.records for entry in entries], np.int64)
        self.record_bytes = sum(entry.record_bytes for entry in entries)

    @classmethod
    def given(cls, source: File, data: RecordFiles) -> "Counts":
        """Read the file that `counts=` names, and check that it matches `data`."""
        document = read(source, data.store)
        naming.check_format(source, document.reader, document.options, data.format, "count")
        find = naming.finder(document.files)
        entries = [_checked(source, find(file), file) for file in data.files]
        return cls(data.files, entries, "counts=")

    def seek(self, file: int, record: int) -> tuple[int, int]:
        """Return the last (record, offset) at or before `record` at which a scan can start."""
        marks = ((0, 0), *self._entries[file].marks)
        return marks[bisect_right(marks, record, key=lambda mark: mark[0]) - 1]

    def wrong_count(self, file: int, found: str) -> DataError:
        """Return the error for a file that turned out to have `found` records."""
        return DataError(
            f"{self._files[file]} has {found} records, but {self._origin} says "
            f"{self.counts[file]}; run `shardpipes count` again"
        )


def is_count_file(path: Path) -> bool:
    with path.open("rb") as file:
        return b"".join(file.read(64).split()).startswith(b'{"format":')


def read(source: File, store: Store) -> CountFile:
    with store.open(source) as stream:
        text = stream.read()
    try:
        fields = json.loads(text)
        if fields["format"] == FORMAT:
            return msgspec.convert(fields, CountFile)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise DataError(f"{source} is not a file from `shardpipes count`: {error}") from None
    raise DataError(f"{source} has format {fields['format']!r}; upgrade shardpipes to read it")


def _checked(source: File, entry: FileCount | None, file: File) -> FileCount:
    """Return `entry`, or raise if it is missing or does not match `file`."""
    if entry is None:
        raise DataError(f"{source} has no count for {file}; run `shardpipes count` again")
    if entry.size != file.size or entry.records < 0:
        raise DataError(
            f"{source} counts {entry.records} records in {entry.size} bytes, but {file} has "
            f"{file.size} bytes; run `shardpipes count` again"
        )
    return entry
