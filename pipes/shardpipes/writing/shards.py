"""`ShardWriter`, the contract of a format that can be written: samples go in, drafts come out."""

import fnmatch
import io
import os
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, BinaryIO, ClassVar, NamedTuple

from shardpipes.index import written
from shardpipes.index.counts import FileCount
from shardpipes.storage.compression import compressed, compressing
from shardpipes.writing.batches import Batch
from shardpipes.writing.pattern import Pattern

# To incompressible data, gzip and zstd add less than size / _GROWTH + _ENDING_BYTES bytes.
_GROWTH, _ENDING_BYTES = 256, 64


class WriterSettings(NamedTuple):
    """The arguments of one lane's `ShardWriter`."""

    pattern: Pattern
    rank: int
    max_bytes: int
    options: Mapping[str, Any]  # the arguments of `sp.write` that only some formats take
    numbers: range  # a number for each sample to come, unique among all lanes


class Draft(NamedTuple):
    """A finished shard under a temporary name in the job's folder, with its counts."""

    name: str
    counted: FileCount


def drafts_of(pattern: Pattern, rank: int) -> list[str]:
    return fnmatch.filter(pattern.folder.names(pattern.job_folder), f"rank-{rank}.*.draft")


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
        self._open = ExitStack()  # what writes to the current draft, and ends before it
        self._draft: BinaryIO = io.BytesIO()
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
        # The error, such as a full disk, has been raised already.
        with suppress(OSError), closing(self._draft):
            self._open.close()

    def _begin_draft(self) -> BinaryIO:
        # A new name each time, as a killed job's workers may write on for a moment.
        self._name = f"rank-{self.settings.rank}.{uuid.uuid4().hex}.draft"
        pattern = self.settings.pattern
        self._draft = pattern.folder.create(pattern.in_job(self._name))
        return self._draft

    def _end_draft(self) -> None:
        """Store the draft. A remote one is uploaded first, so a lane has one on disk at most."""
        self._open.close()
        with self._draft as file:
            size, pattern = file.seek(0, os.SEEK_END), self.settings.pattern
            ending = written.ending_of(size, partial(_read, file))
            version = pattern.folder.commit(pattern.in_job(self._name), file)
        count = FileCount(size, self._records, self._record_bytes, modified=version, ending=ending)
        self.drafts.append(Draft(self._name, count))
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
        if compressed(name := f"shard{self.settings.pattern.suffix}"):
            self._stream = self._open.enter_context(compressing(self._file, name))
        self._open.callback(self._stream.write, self.trailer)
        self._room = self._room_left()

    def _room_left(self) -> int:
        room = self.settings.max_bytes - self._file.tell() - len(self.trailer)
        return room if self._stream is self._file else room - room // _GROWTH - _ENDING_BYTES


def _read(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)
