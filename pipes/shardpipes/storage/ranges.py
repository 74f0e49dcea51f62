"""Reading pieces of a remote file without transferring it."""

import io
from collections.abc import Mapping
from typing import Any

from shardpipes.storage.files import File
from shardpipes.storage.transfer import remote, retried

_BLOCK_BYTES = 1 << 16


class Ranges(io.RawIOBase):
    """Fetches at least a block at a time, so that a footer and its length take one request."""

    def __init__(self, file: File, options: Mapping[str, Any]) -> None:
        self._file, self._options = file, options
        self._at = self._held_from = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._file.size)[whence]
        if at < 0:
            raise OSError(f"can't seek to byte {at} of {self._file}")
        self._at = at
        return at

    def readall(self) -> bytes:
        return self.read(max(self._file.size - self._at, 0))

    def readinto(self, buffer: Any) -> int:
        into, size = memoryview(buffer).cast("B"), self._file.size
        start, stop = self._at, min(self._at + len(into), size)
        if start >= stop:
            return 0
        if start < self._held_from or stop > self._held_from + len(self._held):
            first = max(min(start, size - _BLOCK_BYTES), 0)
            self._held = self._fetch(first, min(max(stop, first + _BLOCK_BYTES), size))
            self._held_from = first
        into[: stop - start] = self._held[start - self._held_from : stop - self._held_from]
        self._at = stop
        return stop - start

    def _fetch(self, start: int, stop: int) -> bytes:
        file, options = self._file, self._options
        chunks = remote(file.url, options).chunks
        return retried(
            lambda: b"".join(chunks(start, stop, file.size, file.version)), file.url, options
        )
