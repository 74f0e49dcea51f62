"""A stream that lies inside another: decompressed content, or a member of an archive."""

import io
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO

from shardpipes.datapipes.files.handles import LazyFile, naming
from shardpipes.storage.compression import unpacked

# Makes the inner stream from the outer one.
Enter = Callable[[BinaryIO], Any]


class _Inner(io.RawIOBase):
    """A seekable range of an inner stream.

    Its errors name the path, and closing it closes the outer stream too.
    """

    def __init__(
        self, path: str, outer: LazyFile, enter: Enter, start: int, size: int | None, errors: Any
    ) -> None:
        self._open, self._naming = ExitStack(), partial(naming, path, *errors)
        self._start, self._size, self._position = start, size, 0
        with self._naming():
            stored = self._open.enter_context(outer.stored())
            self._stream = self._open.enter_context(enter(stored))
        self.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._naming():
            if whence == io.SEEK_END:
                offset += self._stream.seek(0, whence) if self._size is None else self._size
            self._position = max(offset + (self._position if whence == io.SEEK_CUR else 0), 0)
            self._stream.seek(self._start + self._position)
        return self._position

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")
        wanted = (
            len(into) if self._size is None else min(len(into), max(self._size - self._position, 0))
        )
        with self._naming():
            data = self._stream.read(wanted)
            if wanted and not data and self._size is not None:
                raise EOFError("the archive is cut off")
        into[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(partial(self.read, 1 << 20), b""))

    def close(self) -> None:
        self._open.close()
        super().close()


def inner_stream(
    path: str,
    outer: LazyFile,
    enter: Enter,
    start: int = 0,
    size: int | None = None,
    errors: tuple[type[Exception], ...] = (),
) -> BinaryIO:
    """Open `size` bytes, from offset `start`, of the stream that `enter` makes of `outer`.

    `errors` are the further exception types that this stream raises for damaged data.
    """
    return io.BufferedReader(_Inner(path, outer, enter, start, size, errors), 1 << 16)


def unpacking(path: str, file: LazyFile, compression: str) -> LazyFile:
    """Return a file of the decompressed content of `file`."""
    enter = partial(unpacked, presumed=compression)
    return LazyFile(partial(inner_stream, path, file, enter), unpacked=True)
