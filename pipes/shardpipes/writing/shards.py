"""`ShardWriter`, the contract of a format that can be written: samples go in, drafts come out."""

import os
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

from shardpipes.index import written
from shardpipes.index.counts import FileCount
from shardpipes.storage.compression import compressed, compressing
from shardpipes.writing.batches import Batch

# To incompressible data, gzip and zstd add less than size / _GROWTH + _ENDING_BYTES bytes.
_GROWTH, _ENDING_BYTES = 256, 64


class WriterSettings(NamedTuple):
    """The arguments of one lane's `ShardWriter`."""

    job_folder: Path
    rank: int
    suffix: str
    max_bytes: int
    options: Mapping[str, Any]  # the arguments of `sp.write` that only some formats take
    numbers: range  # a number for each sample to come, unique among all lanes


class Draft(NamedTuple):
    """A finished shard under a temporary name in the job's folder, with its counts."""

    name: str
    counted: FileCount


def drafts_of(job_folder: Path, rank: int) -> list[Path]:
    return list(job_folder.glob(f"rank-{rank}.*.draft"))


class ShardWriter:
    """The base class of writers, which store one lane's samples in drafts, in order.

    A writer may buffer samples until `finish`.
    """

    # The format-specific arguments of `sp.write` that this writer takes.
    options: ClassVar[tuple[str, ...]] = ()
    # The options that have no default, each with an example for the error message.
    required_options: ClassVar[Mapping[str, str]] = {}
    # The compression suffixes that may follow the format's own.
    compressions: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: WriterSettings) -> None:
        self.settings = settings
        self.drafts: list[Draft] = []  # finished drafts, which the caller removes
        self._open = ExitStack()
        self._records = self._record_bytes = 0

    def add(self, sample: Any) -> None:
        """Store a sample, or raise `UnwritableSample`. The caller may change it afterwards."""
        raise NotImplementedError

    def add_batch(self, batch: Batch) -> None:
        for row in batch.rows():
            self.add(row)

    def finish(self) -> None:
        """Write any buffered samples, and end the current draft."""
        if self._records:
            self._end_draft()

    def close(self) -> None:
        """Close any open file, without making a draft of it."""
        with suppress(OSError):  # such as a full disk, which has been raised already
            self._open.close()

    def _begin_draft(self) -> BinaryIO:
        # A new name each time, as a killed job's workers may write on for a moment.
        name = f"rank-{self.settings.rank}.{uuid.uuid4().hex}.draft"
        self._path = self.settings.job_folder / name
        file = self._open.enter_context(self._path.open("xb"))
        self._open.callback(flush_to_disk, file)
        return file

    def _end_draft(self) -> None:
        self._open.close()
        status, ending = self._path.stat(), written.ending_of(self._path)
        sizes = status.st_size, self._records, self._record_bytes
        count = FileCount(*sizes, modified=str(status.st_mtime_ns), ending=ending)
        self.drafts.append(Draft(self._path.name, count))
        self._records = self._record_bytes = 0


class RecordWriter(ShardWriter):
    """The base class of writers whose files are a sequence of records, compressed or not.

    A subclass implements `add`, which encodes the sample and calls `_add_record`.
    """

    separator: ClassVar[bytes] = b""  # written after each record
    trailer: ClassVar[bytes] = b""  # written at the end of each shard

    _stream: BinaryIO
    _room = 0  # the bytes of records that surely still fit, however badly they compress

    def _add_record(self, record: bytes) -> None:
        data = record + self.separator
        if len(data) > self._room:
            self._make_room(len(data))
        self._stream.write(data)
        self._room -= len(data)
        self._records += 1
        self._record_bytes += len(record)

    def _make_room(self, size: int) -> None:
        """Start another draft, unless a flush shows that `size` more bytes fit in this one."""
        if self._records:
            self._stream.flush()
            self._room = self._room_left()
            if size <= self._room:
                return
            self._end_draft()
        self._stream = self._file = self._begin_draft()
        if compressed(name := f"shard{self.settings.suffix}"):
            self._stream = self._open.enter_context(compressing(self._file, name))
        self._open.callback(self._stream.write, self.trailer)
        self._room = self._room_left()

    def _room_left(self) -> int:
        room = self.settings.max_bytes - self._file.tell() - len(self.trailer)
        return room if self._stream is self._file else room - room // _GROWTH - _ENDING_BYTES


def flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def store(path: Path, content: bytes) -> None:
    """Write a file, and wait until it is on disk."""
    with path.open("wb") as file:
        file.write(content)
        flush_to_disk(file)
