"""`RecordFiles`, which scans and parses a set of files, and adds file and line to errors."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, repeat
from typing import Any, BinaryIO

import numpy as np

from shardpipes.core.cursor import tally
from shardpipes.errors import DataError
from shardpipes.formats.base import CHUNK_BYTES, Chunk, Format, Malformed, Read, Record
from shardpipes.formats.records import Records
from shardpipes.order.keys import Positions, derive, span
from shardpipes.stages.skipping import Failed
from shardpipes.storage.compression import compression_of, damage_errors, decompressed
from shardpipes.storage.paths import File
from shardpipes.storage.responses import CHANGED
from shardpipes.storage.store import Store

# The size limit of a block of unparsed records, and the bytes counted for each record on top of
# its own. Shuffled orders depend on both values.
BLOCK_BYTES = 96 << 20
RECORD_OVERHEAD = 160


def changed_error(file: File) -> DataError:
    """Return the error for a file that has changed since it was listed."""
    return DataError(f"can't read {file}: {CHANGED}")


def status_of(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        raise DataError(f"can't read {path}: {error.strerror}") from None


def check_unchanged(file: File) -> None:
    """Raise if a local file has changed since it was listed. The `Store` checks remote files."""
    if file.version and not file.remote and not file.matches(status_of(file.url)):
        raise changed_error(file) from None


def _check_not_compressed(stream: BinaryIO, file: File) -> None:
    compression = compression_of(stream.read(10))
    stream.seek(0)
    if compression is not None:
        raise Malformed(
            f"the content is compressed with {compression}, which the name {file.name!r} does "
            "not say. Unpack the file, or end its name in .gz, .bz2, .xz or .zst if it is one of "
            "those"
        )


def fingerprint(files: tuple[File, ...]) -> str:
    """Return a summary of the files' names and sizes, by which a state recognises its data."""
    listing = derive(*(ascii((file.name, file.size)) for file in files))
    return f"{len(files)} files of {sum(file.size for file in files)} bytes #{listing:016x}"


@dataclass(frozen=True, eq=False)
class RecordFiles:
    """Files of one record format. Methods name a file by its `index` in `files`."""

    files: tuple[File, ...]
    format: Format
    store: Store
    skips: bool = False  # whether the reader has on_error="skip"
    by_ranges: bool = False  # whether to fetch only the ranges of a remote file that are read
    # Called for each scanned chunk, with the file's index and the number of records.
    on_scan: Callable[[int, int], None] | None = None
    _layouts: dict[int, Any] = field(default_factory=dict, init=False)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.files)

    @cached_property
    def remote(self) -> bool:
        return any(file.remote for file in self.files)

    def check_unchanged(self, index: int) -> None:
        check_unchanged(self.files[index])

    def scan(self, index: int, offset: int = 0) -> Iterator[Chunk]:
        """Yield a file's unparsed records in chunks, from the record at `offset`."""
        layout = self.layout(index)
        with self.reading(index, offset) as read:
            for chunk in self.format.scan(read, offset, layout):
                if self.on_scan:
                    self.on_scan(index, chunk.starts.size)
                self.check_unchanged(index)
                yield chunk
        self.check_unchanged(index)

    def items(self, index: int) -> Iterator[Any]:
        """Yield all the samples of one file, in order."""
        done = 0
        for chunk in self.scan(index):
            numbers = span(done, done := done + chunk.starts.size)
            yield from self.parse(chunk.records(slice(None)), np.full_like(numbers, index), numbers)

    def reporting(self, on_scan: Callable[[int, int], None]) -> "RecordFiles":
        """Return a copy that calls `on_scan` as it scans."""
        return replace(self, on_scan=on_scan)

    def parse_block(self, block: Records) -> Iterator[Any]:
        return self.parse(block.contents(), block.files, block.numbers)

    def parse(self, raw: Iterable[Record], files: Positions, numbers: Positions) -> Iterator[Any]:
        """Parse the records in `raw`. Record `i` is number `numbers[i]` in file `files[i]`."""
        records, taken = tally(raw)

        def reject(cause: str) -> Failed:
            last = taken() - 1
            index, number = int(files[last]), int(numbers[last])
            describe: Callable[[], str] = lambda: f"{self._record_location(index, number)}: {cause}"  # noqa: E731
            if self.skips:
                return Failed(describe)
            raise DataError(describe()) from None

        layout = self.layout if self.format.has_layout else self.files.__getitem__
        return self.format.parse(records, map(layout, files.tolist()), reject)

    @contextmanager
    def reading(self, index: int, offset: int = 0) -> Iterator[Read]:
        """Open a file, decompressed, at `offset`. Errors in its content become `DataError`."""
        file = self.files[index]
        with (self.store.open_ranges if self.by_ranges else self.store.open)(file) as stored:
            try:
                with decompressed(stored, file.name) as stream:
                    if not offset and not self.format.may_look_compressed:
                        _check_not_compressed(stream, file)
                    yield self.format.reading(stream, offset)
            except Malformed as error:
                check_unchanged(file)
                raise DataError(f"{self._location(index, error.offset)}: {error}") from None
            except damage_errors() as error:
                check_unchanged(file)
                raise DataError(f"{file} is cut off or damaged: {error}") from error

    def layout(self, index: int) -> Any:
        """Return the format's cached `layout` of a file, or the `File` if the format has none."""
        if not self.format.has_layout:
            return self.files[index]
        if index not in self._layouts:
            with self.reading(index) as read:
                self._layouts[index] = self.format.layout(read, self.files[index].name)
        return self._layouts[index]

    def _record_location(self, index: int, number: int) -> str:
        for chunk in self.scan(index):
            if number < chunk.starts.size:
                return self._location(index, chunk.offset + int(chunk.starts[number]))
            number -= chunk.starts.size
        return str(self.files[index])

    def _location(self, index: int, offset: int | None) -> str:
        """Return the file and the line or byte of `offset`, for an error message.

        Lines are counted here, so that reads without an error don't have to count them.
        """
        if offset is None or not self.format.has_lines:
            return f"{self.files[index]}{'' if offset is None else f', byte {offset}'}"
        line, last = 1, b""
        with self.reading(index) as read:
            for size in chain(repeat(CHUNK_BYTES, offset // CHUNK_BYTES), [offset % CHUNK_BYTES]):
                data = read(size)
                line += data.count(b"\n") + data.count(b"\r") - (last + data).count(b"\r\n")
                last = data[-1:]
        return f"{self.files[index]}, line {line}"
