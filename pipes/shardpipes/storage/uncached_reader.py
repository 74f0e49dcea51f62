"""Streaming a byte range of a remote file without caching it."""

import os
from collections.abc import Generator, Mapping
from typing import Any

from shardpipes.storage.files import ByteRange
from shardpipes.storage.responses import RangeIgnoredError
from shardpipes.storage.transfer import stream_range
from shardpipes.storage.urls import is_web

# How far a read may seek backward, and forward, without a new request.
_MAX_BACKWARD_BYTES = 1 << 16
_MAX_FORWARD_BYTES = 1 << 20

# Responses inherited through a fork stay open, as closing them would touch the parent's connection.
_inherited: list[object] = []


class UncachedReader:
    """A reader of one byte range. It keeps a response open, and a far seek makes a new request.

    With `skip`, it also serves a server that ignores range requests, by dropping bytes.
    """

    def __init__(self, byte_range: ByteRange, options: Mapping[str, Any], *, skip: bool) -> None:
        self.byte_range, self._options, self._skip = byte_range, options, skip
        self._chunks: Generator[bytes, None, None] | None = None
        # The last bytes received, the offset at which they end, and the process that asked.
        self._buffer, self._end, self._pid = b"", 0, 0
        self._ranges_work = True

    def read(self, offset: int, max_bytes: int) -> bytes:
        """Return 1 to `max_bytes` bytes from `offset` in the file."""
        # Without ranges, a new request would start at the file's first byte again.
        most_forward = _MAX_FORWARD_BYTES if self._ranges_work else self.byte_range.size
        near = -len(self._buffer) <= offset - self._end <= most_forward
        if self._chunks is None or not near or self._pid != os.getpid():
            self.close()
            start = self.byte_range.start if self.byte_range.size <= _MAX_BACKWARD_BYTES else offset
            self._chunks = self._stream(self.byte_range._replace(start=start))
            self._buffer, self._end, self._pid = b"", start, os.getpid()
        while offset >= self._end:
            chunks, self._chunks = self._chunks, None  # a generator that raises can't be reused
            chunk = next(chunks)
            self._chunks = chunks
            self._buffer, self._end = (
                self._buffer[-_MAX_BACKWARD_BYTES:] + chunk,
                self._end + len(chunk),
            )
        first = offset - self._end + len(self._buffer)
        return self._buffer[first : first + max_bytes]

    def _stream(self, rest: ByteRange) -> Generator[bytes, None, None]:
        # Only a web server is tried without `skip`. Other stores check their version if it is set.
        skip = self._skip and not (self._ranges_work and is_web(rest.file.url))
        try:
            yield from stream_range(rest, self._options, skip=skip)
        except RangeIgnoredError:  # It comes before the first byte.
            if not self._skip:
                raise
            self._ranges_work = False
            yield from stream_range(rest, self._options, skip=True)

    def close(self) -> None:
        if self._chunks is not None and self._pid != os.getpid():
            _inherited.append(self._chunks)
        elif self._chunks is not None:
            self._chunks.close()
        self._chunks = None
