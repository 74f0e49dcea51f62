"""Reading a piece straight off the line, with nothing stored."""

import os
from collections.abc import Generator, Mapping
from typing import Any

from shardpipes.storage.files import Piece
from shardpipes.storage.transfer import streamed

# A step back as short as this, or a step forward as short as that, costs no request.
_KEPT_BYTES = 1 << 16
_PASSED_BYTES = 1 << 20

# Closing a reply that came with a fork would touch the parent's connection.
_inherited: list[object] = []


class Flow:
    def __init__(self, piece: Piece, options: Mapping[str, Any], *, skip: bool) -> None:
        self.piece, self._options, self._skip = piece, options, skip
        self._chunks: Generator[bytes, None, None] | None = None
        self._kept, self._end, self._pid = b"", 0, 0

    def read(self, at: int, most: int) -> bytes:
        """At least one byte, from byte `at` of the file."""
        near = -len(self._kept) <= at - self._end <= _PASSED_BYTES
        if self._chunks is None or not near or self._pid != os.getpid():
            self.close()
            start = self.piece.start if self.piece.size <= _KEPT_BYTES else at
            self._chunks = streamed(
                self.piece._replace(start=start), self._options, skip=self._skip
            )
            self._kept, self._end, self._pid = b"", start, os.getpid()
        while at >= self._end:
            chunks, self._chunks = self._chunks, None  # one that has raised is spent
            chunk = next(chunks)
            self._chunks = chunks
            self._kept, self._end = self._kept[-_KEPT_BYTES:] + chunk, self._end + len(chunk)
        first = at - self._end + len(self._kept)
        return self._kept[first : first + most]

    def close(self) -> None:
        if self._chunks is not None and self._pid != os.getpid():
            _inherited.append(self._chunks)
        elif self._chunks is not None:
            self._chunks.close()
        self._chunks = None
