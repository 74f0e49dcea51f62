"""Opening local files for the duration of one read request."""

import os
from collections.abc import Callable, Sequence
from typing import Self

from shardpipes.errors import DataError
from shardpipes.formats.files import changed_error
from shardpipes.storage.files import File
from shardpipes.storage.store import READ_BINARY

_MOST_OPEN = 128
# Only so many descriptors stay open between reads, in the whole process, as a mix has many readers.
_MOST_KEPT = 64
_all_kept: set[int] = set()


class KeptFiles(dict[int, tuple[File, int, int]]):
    """The files that stay open between reads: each one's local file, descriptor and ctime."""

    def offer(self, file: int, stored: File, descriptor: int, ctime: int) -> None:
        """Keep a descriptor if there is room. Give it up if the file was renamed or deleted."""
        if file not in self and len(_all_kept) < _MOST_KEPT:
            self[file] = stored, descriptor, ctime
            _all_kept.add(descriptor)
        elif file in self and self[file][2] != ctime:
            _all_kept.remove(self.pop(file)[1])

    def close(self) -> None:
        while self:
            _all_kept.remove(descriptor := self.popitem()[1][1])
            os.close(descriptor)


class Descriptors(dict[int, int]):
    """File descriptors by file number, each opened when it is first looked up.

    Closing raises if a file has changed since it was listed. `listed` has the files as messages
    name them, and `stored` returns the local file to open. Some files stay open in `kept`, if it is
    given, and the caller must close that.
    """

    def __init__(
        self, listed: Sequence[File], stored: Callable[[int], File], kept: KeptFiles | None = None
    ) -> None:
        self._listed, self._stored, self._kept = listed, stored, kept
        self._opened: list[tuple[int, File, int]] = []  # number, local file and descriptor

    def __missing__(self, file: int) -> int:
        if len(self) >= _MOST_OPEN:
            self._check_and_close()
        try:
            if self._kept and file in self._kept:
                stored, descriptor, _ = self._kept[file]
            else:
                descriptor = os.open((stored := self._stored(file)).url, READ_BINARY)
        except OSError as error:
            raise DataError(f"can't read {self._listed[file]}: {error.strerror}") from None
        self[file] = descriptor
        self._opened.append((file, stored, descriptor))
        return descriptor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._check_and_close()

    def _check_and_close(self) -> None:
        opened, self._opened = self._opened, []
        self.clear()
        kept = self._kept
        try:
            for file, stored, descriptor in opened:
                if not stored.matches(status := os.fstat(descriptor)):
                    raise changed_error(self._listed[file])
                if kept is not None:
                    kept.offer(file, stored, descriptor, status.st_ctime_ns)
        finally:
            for file, _, descriptor in opened:
                if kept is None or file not in kept:
                    os.close(descriptor)
