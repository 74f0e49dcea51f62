"""Reading and writing packs, the files that an index consists of (see docs/reference/files.md).

A pack covers several data files. It holds a `ROW` for each record, then a JSON `Directory`, and
then a trailer with the directory's length. A cached pack of tar files has a member table after
its rows; see `members.py`.
"""

import json
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardpipes.errors import DataError
from shardpipes.formats.files import RecordFiles
from shardpipes.index.maps import mapped
from shardpipes.index.members import Layout, Table, TableWriter
from shardpipes.order.keys import derive
from shardpipes.storage.compression import compressed
from shardpipes.storage.files import File
from shardpipes.storage.outputs import Output

FORMAT = 1
ROW = np.dtype([("start", "<i8"), ("size", "<u4"), ("crc", "<u4")])
PACK_NAME = re.compile(r"shardpipes-[0-9a-f]{16}\.idx")
NO_ROWS = -1

Rows: TypeAlias = NDArray[np.void]

_TRAILER = struct.Struct("<Q8s")
_MAGIC = b"SPINDEX1"
_MAX_FILES = 1024
_MIN_BYTES, _MAX_BYTES = 1 << 20, 256 << 20


class Entry(msgspec.Struct, array_like=True, gc=False):
    """One data file's entry in a pack's directory or in a manifest."""

    name: str
    size: int
    version: str
    records: int
    record_bytes: int
    row: int  # where its rows begin in the pack; NO_ROWS for a compressed file
    pack: int = 0  # the index of its pack, in the manifest or among the loaded packs


class Directory(msgspec.Struct):
    """A pack's table of contents. `machine` and `members` are only for packs in the cache."""

    reader: str
    options: dict[str, Any]
    machine: str
    files: list[Entry]
    scan_version: int = 1  # of the format that found the records
    members: Layout | msgspec.UnsetType = msgspec.UNSET


def version_of(file: File) -> str:
    """Return the file's version with a hash of its path.

    The path is needed, as files in two folders may have the same name, size and modification time.
    """
    return f"{file.version} at {derive(ascii(str(file))):016x}"


def file_groups(files: Sequence[File], count: int) -> Iterator[range]:
    """Split the files into about `count` groups, one for each pack, alike in every process."""
    limit = min(max(sum(file.size for file in files) // count, _MIN_BYTES), _MAX_BYTES)
    first = size = 0
    for stop, file in enumerate(files, 1):
        if (size := size + file.size) >= limit or stop - first == _MAX_FILES or stop == len(files):
            yield range(first, stop)
            first, size = stop, 0


def write_pack(
    folder: Output,
    data: RecordFiles,
    named: Sequence[tuple[str, str]],
    *,
    machine: str = "",
    checksums: bool,
    members: TableWriter | None = None,
    report: Callable[[int], object] = lambda size: None,
) -> None:
    """Scan the files of `data` into a pack in `folder`. `named` has their names and versions.

    `members` must be told of the samples by the scan.
    """

    def write(out: IO[bytes]) -> str:
        entries = [
            Entry(name, file.size, version, *_write_rows(data, index, out, checksums, report))
            for index, (file, (name, version)) in enumerate(zip(data.files, named, strict=True))
        ]
        record_bytes = sum(entry.record_bytes for entry in entries)
        format, layout = (
            data.format,
            (members and members.write(out, record_bytes)) or msgspec.UNSET,
        )
        directory = dumps(
            Directory(
                format.reader, format.options(), machine, entries, format.scan_version, layout
            )
        )
        out.write(directory + _TRAILER.pack(len(directory), _MAGIC))
        return f"shardpipes-{derive(directory.decode()):016x}.idx"

    folder.put(write)


def _write_rows(
    data: RecordFiles, index: int, out: IO[bytes], checksums: bool, report: Callable[[int], object]
) -> tuple[int, int, int]:
    """Write the rows of one file to `out`, and return its (records, record bytes, first row)."""
    file, records, record_bytes, reported = data.files[index], 0, 0, 0
    row = NO_ROWS if compressed(file.name) else out.tell() // ROW.itemsize
    data.store.prefetch(data.files[index + 1 : index + 3])
    for chunk in data.scan(index):
        sizes = chunk.ends - chunk.starts
        records, record_bytes = records + sizes.size, record_bytes + int(sizes.sum())
        if row != NO_ROWS:
            if sizes.max() >> 32:
                raise DataError(f"{file} has a record of 4 GiB or more, which no index can hold")
            rows = np.zeros(sizes.size, ROW)
            rows["start"], rows["size"] = chunk.starts + chunk.offset, sizes
            if checksums:
                rows["crc"] = list(map(zlib.crc32, chunk.records(slice(None))))
            out.write(rows.data)
            reached = min(chunk.offset, file.size)
            report(reached - reported)
            reported = reached
    report(file.size - reported)
    return records, record_bytes, row


def read_directory(pack_size: int, read: Callable[[int, int], bytes]) -> Directory | None:
    """Return a pack's directory, or None if the pack is truncated or damaged.

    `read` gives the pack's bytes from a start up to a stop.
    """
    if (end := pack_size - _TRAILER.size) < 0 or len(
        trailer := read(end, pack_size)
    ) < _TRAILER.size:
        return None
    size, magic = _TRAILER.unpack(trailer)
    if magic != _MAGIC or (start := end - size) < 0:
        return None
    try:
        directory: Directory = loads(read(start, end), Directory)
    except ValueError:
        return None
    row_bytes = ROW.itemsize + (directory.members.row_bytes if directory.members else 0)
    return directory if _row_count(directory) * row_bytes == start else None


def _row_count(directory: Directory) -> int:
    return sum(entry.records for entry in directory.files if entry.row != NO_ROWS)


def packs_in(folder: Path, seen: set[str]) -> Iterator[tuple[str, NDArray[np.uint8], Directory]]:
    """Yield (name, content, directory) of each intact pack not in `seen`, and add it there."""
    for name in sorted(filter(PACK_NAME.fullmatch, set(os.listdir(folder)) - seen)):
        try:
            pack = mapped(folder / name)
            directory = read_directory(pack.size, partial(_bytes_of, pack))
        except (OSError, RuntimeError):
            if (folder / name).exists():  # otherwise it has just been evicted
                raise
            continue
        if directory is not None:
            seen.add(name)
            yield name, pack, directory


def _bytes_of(pack: NDArray[np.uint8], start: int, stop: int) -> bytes:
    return pack[start:stop].tobytes()


def rows_of(pack: NDArray[np.uint8]) -> Rows:
    """View a pack's bytes as rows. The last of them are other bytes, and not records."""
    return pack[: pack.size - pack.size % ROW.itemsize].view(ROW)


def member_table(pack: NDArray[np.uint8], directory: Directory) -> Table | None:
    """View a pack's member table, if it has one."""
    if not (layout := directory.members):
        return None
    count = _row_count(directory)
    rows = pack[count * ROW.itemsize : count * (ROW.itemsize + layout.row_bytes)]
    return Table(layout, rows.reshape(count, layout.row_bytes))


def dumps(value: Any) -> bytes:
    """Encode with Python's json, as msgspec refuses file names that are not valid UTF-8."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def loads(text: bytes, cls: Any) -> Any:
    """Decode what `dumps` wrote as the type `cls`, or raise `ValueError`."""
    try:
        return msgspec.json.decode(text, type=cls)
    except (ValueError, msgspec.DecodeError):
        try:
            return msgspec.convert(json.loads(text), cls)
        except msgspec.ValidationError as error:
            raise ValueError(error) from None
