"""Seekable streams over a remote file, which differ in the byte ranges that they request."""

import io
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from shardpipes.storage.files import ByteRange, File
from shardpipes.storage.responses import RangeIgnoredError

_BLOCK_BYTES = 1 << 16
_MAX_OPEN_READERS = 32
# A read more than _FAR_BYTES ahead of the download does not wait, but requests _STEP_BYTES ranges.
_FAR_BYTES = 32 << 20
_STEP_BYTES = 8 << 20


class RangeReader(Protocol):
    """A reader of one byte range: a `CachedReader` or an `UncachedReader`."""

    def read(self, offset: int, max_bytes: int) -> bytes: ...
    def close(self) -> None: ...


class RemoteStream(io.RawIOBase):
    """A seekable stream that requests the whole file as one byte range.

    A subclass overrides `_choose_range` to request smaller ranges. If the server turns out to
    ignore range requests, the stream falls back to the whole file.
    """

    def __init__(self, file: File, open_reader: Callable[[ByteRange], RangeReader]) -> None:
        self._file, self._open_reader = file, open_reader
        self._readers: dict[ByteRange, RangeReader] = {}
        self._position, self._ranges_work = 0, True

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"can't seek to byte {position} of {self._file}")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self._read_to(self._file.size)

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")
        data = self._read_some(self._position + len(into))
        into[: len(data)] = data
        return len(data)

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()
        super().close()

    def _read_to(self, stop: int) -> bytes:
        """Read all bytes from the current position up to `stop` or the end of the file."""
        return b"".join(iter(lambda: self._read_some(stop), b""))

    def _read_some(self, stop: int) -> bytes:
        """Read at least one byte and not past `stop`, or b"" if there are none."""
        if self.closed:
            raise ValueError("read of a closed file")
        offset, stop = self._position, min(stop, self._file.size)
        if offset >= stop:
            return b""
        byte_range, upto = (
            self._choose_range(offset, stop)
            if self._ranges_work
            else (ByteRange.of(self._file), stop)
        )
        try:
            data = self._reader(byte_range).read(offset, min(upto, byte_range.stop) - offset)
        except RangeIgnoredError:
            self._fall_back_to_whole()
            return self._read_some(stop)
        self._position += len(data)
        return data

    def _choose_range(self, offset: int, stop: int) -> tuple[ByteRange, int]:
        """Return the range to read byte `offset` from, and the offset at which to stop."""
        return ByteRange.of(self._file), stop

    def _fall_back_to_whole(self) -> None:
        """Switch to reading the whole file, because the server ignores range requests."""
        self._ranges_work = False

    def _reader(self, byte_range: ByteRange) -> RangeReader:
        """Return the reader of a range. Beyond the limit, close the least recently used."""
        reader = self._readers.pop(byte_range, None) or self._open_reader(byte_range)
        self._readers[byte_range] = reader
        if len(self._readers) > _MAX_OPEN_READERS:
            self._readers.pop(next(iter(self._readers))).close()
        return reader


class DownloadingStream(RemoteStream):
    """A stream that reads a file while all of it is being downloaded to the cache.

    A read far ahead of the download requests smaller ranges instead. They have fixed boundaries, so
    that processes share them in the cache.
    """

    def __init__(
        self,
        file: File,
        open_reader: Callable[[ByteRange], RangeReader],
        cached_bytes: Callable[[], int],
        prefetch: Callable[[list[ByteRange]], None],
    ) -> None:
        super().__init__(file, open_reader)
        self._cached_bytes, self._prefetch = cached_bytes, prefetch
        self._downloaded = 0  # an estimate of how much of the file has been downloaded

    def _choose_range(self, offset: int, stop: int) -> tuple[ByteRange, int]:
        file, start = self._file, offset - offset % _STEP_BYTES
        if offset - self._downloaded > _FAR_BYTES:
            self._downloaded = max(self._downloaded, self._cached_bytes())
        if offset - self._downloaded <= _FAR_BYTES:
            self._downloaded = max(self._downloaded, offset)
            return ByteRange.of(file), stop
        starts = range(start, file.size, _STEP_BYTES)[:3]
        byte_range, *later = (
            ByteRange(file, first, min(first + _STEP_BYTES, file.size)) for first in starts
        )
        if byte_range not in self._readers:
            for passed in [opened for opened in self._readers if not opened.whole]:
                self._readers.pop(passed).close()
            self._prefetch(later)
        return byte_range, stop


class PartialStream(RemoteStream):
    """A stream that downloads only what is read, as for some columns of a Parquet file.

    Each of `spans` is one request. A read elsewhere requests at least a block, so that a footer
    takes one request. `check_fallback` is called before a fallback to the whole file, and may
    raise.
    """

    def __init__(
        self,
        file: File,
        open_reader: Callable[[ByteRange], RangeReader],
        spans: Iterable[tuple[int, int]],
        check_fallback: Callable[[], None],
    ) -> None:
        super().__init__(file, open_reader)
        self._spans = [ByteRange(file, int(start), int(stop)) for start, stop in spans]
        self._check_fallback = check_fallback
        self._block = ByteRange(file, 0, 0)

    def read(self, size: int | None = -1) -> bytes:
        # Never return fewer bytes, as pyarrow would mistake that for the end of the file.
        return self.readall() if size is None or size < 0 else self._read_to(self._position + size)

    def _choose_range(self, offset: int, stop: int) -> tuple[ByteRange, int]:
        size = self._file.size
        span = next((span for span in self._spans if span.start <= offset < span.stop), None)
        if span and stop <= span.stop:
            return span, stop
        # pyarrow reads the last block in search of the footer, whatever else lies in it.
        if stop < size or offset < size - _BLOCK_BYTES:
            if span:
                return span, stop
            stop = min([stop, *(span.start for span in self._spans if span.start > offset)])
        if not (self._block.start <= offset and stop <= self._block.stop):
            first = max(min(offset, size - _BLOCK_BYTES), 0)
            self._block = ByteRange(self._file, first, min(max(stop, first + _BLOCK_BYTES), size))
        return self._block, stop

    def _fall_back_to_whole(self) -> None:
        self._check_fallback()
        super()._fall_back_to_whole()
