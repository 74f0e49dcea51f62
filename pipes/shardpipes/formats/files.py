"""A set of files in one format: scanning them, parsing records, and saying where an error is."""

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
from shardpipes.storage.replies import CHANGED
from shardpipes.storage.store import Store

# What a block of raw records may take, and what each is reckoned at beside its bytes. Orders go by
# these.
BLOCK_BYTES = 96 << 20
RECORD_OVERHEAD = 160


def changed(file: File) -> DataError:
    return DataError(f"can't read {file}: {CHANGED}")


def status_of(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        raise DataError(f"can't read {path}: {error.strerror}") from None


def check_unchanged(file: File) -> None:
    """The store sees to remote files."""
    if file.version and not file.remote and not file.matches(status_of(file.url)):
        raise changed(file) from None


def _check_not_compressed(stream: BinaryIO, file: File) -> None:
    kind = compression_of(stream.read(10))
    stream.seek(0)
    if kind is not None:
        raise Malformed(
            f"the content is compressed with {kind}, which the name {file.name!r} does not say. "
            "Unpack the file, or end its name in .gz, .bz2, .xz or .zst if it is one of those"
        )


def fingerprint(files: tuple[File, ...]) -> str:
    listing = derive(*(ascii((file.name, file.size)) for file in files))
    return f"{len(files)} files of {sum(file.size for file in files)} bytes #{listing:016x}"


@dataclass(frozen=True, eq=False)
class RecordFiles:
    files: tuple[File, ...]
    format: Format
    store: Store
    skips: bool = False
    by_ranges: bool = False  # whether a remote file's top is fetched without the rest
    on_scan: Callable[[int, int], None] | None = None  # told of each file and number of records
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
        layout = self.layout(index)
        with self.reading(index, offset) as read:
            for chunk in self.format.scan(read, offset, layout):
                if self.on_scan:
                    self.on_scan(index, chunk.starts.size)
                self.check_unchanged(index)
                yield chunk
        self.check_unchanged(index)

    def items(self, index: int) -> Iterator[Any]:
        """All of one file, in order."""
        done = 0
        for chunk in self.scan(index):
            numbers = span(done, done := done + chunk.starts.size)
            yield from self.parse(chunk.records(slice(None)), np.full_like(numbers, index), numbers)

    def reporting(self, on_scan: Callable[[int, int], None]) -> "RecordFiles":
        return replace(self, on_scan=on_scan)

    def parse_block(self, block: Records) -> Iterator[Any]:
        return self.parse(block.contents(), block.files, block.numbers)

    def parse(self, raw: Iterable[Record], files: Positions, numbers: Positions) -> Iterator[Any]:
        """Each record comes with its file, and its number in that file."""
        records, taken = tally(raw)

        def reject(cause: str) -> Failed:
            last = taken() - 1
            index, number = int(files[last]), int(numbers[last])
            describe: Callable[[], str] = lambda: f"{self._record_place(index, number)}: {cause}"  # noqa: E731
            if self.skips:
                return Failed(describe)
            raise DataError(describe()) from None

        layout = self.layout if self.format.has_layout else self.files.__getitem__
        return self.format.parse(records, map(layout, files.tolist()), reject)

    @contextmanager
    def reading(self, index: int, offset: int = 0) -> Iterator[Read]:
        file = self.files[index]
        with (self.store.open_ranges if self.by_ranges else self.store.open)(file) as stored:
            try:
                with decompressed(stored, file.name) as stream:
                    if not offset and not self.format.may_look_compressed:
                        _check_not_compressed(stream, file)
                    yield self.format.reading(stream, offset)
            except Malformed as error:
                check_unchanged(file)
                raise DataError(f"{self._place(index, error.offset)}: {error}") from None
            except damage_errors() as error:
                check_unchanged(file)
                raise DataError(f"{file} is cut off or damaged: {error}") from error

    def layout(self, index: int) -> Any:
        """What the format needs to parse a file's records; for most, just the file."""
        if not self.format.has_layout:
            return self.files[index]
        if index not in self._layouts:
            with self.reading(index) as read:
                self._layouts[index] = self.format.layout(read, self.files[index].name)
        return self._layouts[index]

    def _record_place(self, index: int, number: int) -> str:
        for chunk in self.scan(index):
            if number < chunk.starts.size:
                return self._place(index, chunk.offset + int(chunk.starts[number]))
            number -= chunk.starts.size
        return str(self.files[index])

    def _place(self, index: int, offset: int | None) -> str:
        """The file and line. Lines are counted only now, to keep that out of every read."""
        if offset is None or not self.format.has_lines:
            return f"{self.files[index]}{'' if offset is None else f', byte {offset}'}"
        line, last = 1, b""
        with self.reading(index) as read:
            for size in chain(repeat(CHUNK_BYTES, offset // CHUNK_BYTES), [offset % CHUNK_BYTES]):
                data = read(size)
                line += data.count(b"\n") + data.count(b"\r") - (last + data).count(b"\r\n")
                last = data[-1:]
        return f"{self.files[index]}, line {line}"
