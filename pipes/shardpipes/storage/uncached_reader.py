"""Streaming a byte range of a remote file without caching it."""

import os
from collections.abc import Generator, Mapping
from typing import Any

from shardpipes.storage.files import ByteRange
from shardpipes.storage.transfer import stream_range

# How far a read may seek backward, and forward, without a new request.
_MAX_BACKWARD_BYTES = 1 << 16
_MAX_FORWARD_BYTES = 1 << 20

# Responses inherited through a fork stay open, as closing them would touch the parent's connection.
_inherited: list[object] = []


class UncachedReader:
    """A reader of one byte range. It keeps a response open, and a far seek makes a new request."""

    def __init__(self, byte_range: ByteRange, options: Mapping[str, Any], *, skip: bool) -> None:
        self.byte_range, self._options, self._skip = byte_range, options, skip
        self._chunks: Generator[bytes, None, None] | None = None
        # The last bytes received, the offset at which they end, and the process that asked.
        self._buffer, self._end, self._pid = b"", 0, 0

    def read(self, offset: int, max_bytes: int) -> bytes:
        """Return 1 to `max_bytes` bytes from `offset` in the file."""
        near = -len(self._buffer) <= offset - self._end <= _MAX_FORWARD_BYTES
        if self._chunks is None or not near or self._pid != os.getpid():
            self.close()
            start = self.byte_range.start if self.byte_range.size <= _MAX_BACKWARD_BYTES else offset
            self._chunks = stream_range(
                self.byte_range._replace(start=start), self._options, skip=self._skip
            )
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

    def close(self) -> None:
        if self._chunks is not None and self._pid != os.getpid():
            _inherited.append(self._chunks)
        elif self._chunks is not None:
            self._chunks.close()
        self._chunks = None
