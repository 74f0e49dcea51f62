"""The contract of a format that can be written: samples in, finished drafts out."""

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

# More than gzip and zstd add to data that they can't shrink: a part of it, and some bytes to end.
_GROWTH, _ENDING_BYTES = 256, 64


class Setting(NamedTuple):
    """What one lane writes with."""

    job_folder: Path
    rank: int
    suffix: str
    max_bytes: int
    options: Mapping[str, Any]  # the arguments of `sp.write` that only some formats take
    numbers: range  # of the samples to come; no other lane has any of them


class Draft(NamedTuple):
    """A whole shard, under a hidden name."""

    name: str
    counted: FileCount


def drafts_of(job_folder: Path, rank: int) -> list[Path]:
    return list(job_folder.glob(f"rank-{rank}.*.draft"))


class ShardWriter:
    """Cuts one lane's samples into drafts, in order. It may hold samples back until `finish`."""

    # The format-specific arguments of `sp.write` that this writer takes.
    options: ClassVar[tuple[str, ...]] = ()
    # The options that have no default, each with an example for the error message.
    required_options: ClassVar[Mapping[str, str]] = {}
    # The compression suffixes that may follow the format's own.
    compressions: ClassVar[tuple[str, ...]] = ()

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.drafts: list[Draft] = []  # for the caller to take
        self._open = ExitStack()
        self._records = self._record_bytes = 0

    def add(self, sample: Any) -> None:
        """Raises `Unfit`. The caller may change the sample afterwards."""
        raise NotImplementedError

    def add_batch(self, batch: Batch) -> None:
        for row in batch.rows():
            self.add(row)

    def finish(self) -> None:
        if self._records:
            self._end_draft()

    def close(self) -> None:
        with suppress(OSError):  # such as a full disk, which has been raised already
            self._open.close()

    def _begin_draft(self) -> BinaryIO:
        # A new name each time, as a killed job's workers may write on for a moment.
        name = f"rank-{self.setting.rank}.{uuid.uuid4().hex}.draft"
        self._path = self.setting.job_folder / name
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
    """For a format whose files are a run of records, compressed or not."""

    separator: ClassVar[bytes] = b""
    trailer: ClassVar[bytes] = b""

    _stream: BinaryIO
    _room = 0  # for so many more bytes of records, however badly they compress

    def _add_record(self, record: bytes) -> None:
        data = record + self.separator
        if len(data) > self._room:
            self._make_room(len(data))
        self._stream.write(data)
        self._room -= len(data)
        self._records += 1
        self._record_bytes += len(record)

    def _make_room(self, size: int) -> None:
        if self._records:
            self._stream.flush()
            self._room = self._room_left()
            if size <= self._room:
                return
            self._end_draft()
        self._stream = self._file = self._begin_draft()
        if compressed(name := f"shard{self.setting.suffix}"):
            self._stream = self._open.enter_context(compressing(self._file, name))
        self._open.callback(self._stream.write, self.trailer)
        self._room = self._room_left()

    def _room_left(self) -> int:
        room = self.setting.max_bytes - self._file.tell() - len(self.trailer)
        return room if self._stream is self._file else room - room // _GROWTH - _ENDING_BYTES


def flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def store(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        flush_to_disk(file)
