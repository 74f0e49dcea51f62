"""Opening local files for the duration of one read request."""

import os
from collections.abc import Callable, Sequence
from typing import Self

from shardpipes.errors import DataError
from shardpipes.formats.files import changed_error
from shardpipes.storage.files import File
from shardpipes.storage.store import READ_BINARY

_MOST_OPEN = 128


class Descriptors(dict[int, int]):
    """File descriptors by file number, each opened when it is first looked up.

    Closing raises if a file has changed since it was listed. `listed` has the files as messages
    name them, and `stored` returns the local file to open.
    """

    def __init__(self, listed: Sequence[File], stored: Callable[[int], File]) -> None:
        self._listed, self._stored = listed, stored
        self._opened: list[tuple[int, File, int]] = []  # number, local file and descriptor

    def __missing__(self, file: int) -> int:
        if len(self) >= _MOST_OPEN:
            self._check_and_close()
        try:
            stored = self._stored(file)
            descriptor = self[file] = os.open(stored.url, READ_BINARY)
        except OSError as error:
            raise DataError(f"can't read {self._listed[file]}: {error.strerror}") from None
        self._opened.append((file, stored, descriptor))
        return descriptor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._check_and_close()

    def _check_and_close(self) -> None:
        opened, self._opened = self._opened, []
        self.clear()
        try:
            for file, stored, descriptor in opened:
                if not stored.matches(os.fstat(descriptor)):
                    raise changed_error(self._listed[file])
        finally:
            for _, _, descriptor in opened:
                os.close(descriptor)
