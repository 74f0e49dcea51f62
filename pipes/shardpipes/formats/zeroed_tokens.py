"""Noticing token files that end in zeros, as a broken download or copy leaves them.

Zero is a valid token, and reading every file at the start would take too long. So a few bytes of
each are examined, and more only if those are zeros.
"""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from shardpipes.errors import DataError
from shardpipes.formats.tokens import HEAD_BYTES, HEADER, Bitmap, Fetch, TokenFile
from shardpipes.storage.files import File

_LEAST_ZERO_TOKENS = 2048  # fewer are taken for padding, however short a window is
_LAST_DOCUMENTS = 16  # how many documents of average length the examined end of a bitmap covers
_PIECE_BYTES = 8 << 20


class EndCheck:
    """Raises if zeros have replaced what windows of `length` tokens need of a file's end.

    Files that all begin with zeros too are left alone, as `np.zeros` makes them for a trial run.
    """

    def __init__(
        self, parts: Sequence[TokenFile], fetch: Fetch, length: int, positions: bool
    ) -> None:
        self._check = partial(_check_end, fetch=fetch, length=length, positions=positions)
        is_trial = all(part.starts_with_zeros and not part.boundaries for part in parts)
        self._unchecked = {} if is_trial else dict(enumerate(parts))

    def __call__(self, file: int) -> None:
        """Examine the file with this index, unless it has passed before."""
        if (part := self._unchecked.get(file)) is not None:
            self._check(part)
            self._unchecked.pop(file, None)


def _check_end(part: TokenFile, fetch: Fetch, length: int, positions: bool) -> None:
    if isinstance(part.boundaries, Bitmap):
        if part.tokens:
            _check_shard(part.boundaries, fetch, positions)
        return
    count = min(max(length, part.row, _LEAST_ZERO_TOKENS), part.tokens)
    stop = part.offset + part.tokens * part.dtype.itemsize
    if count >= _LEAST_ZERO_TOKENS and _is_zeros(
        fetch, part.file, stop - count * part.dtype.itemsize, stop
    ):
        raise DataError(
            f"{part.file} ends in {count} or more tokens that are all 0, as a broken download or "
            "an unfinished write leaves them. Fetch it again, or cut the zeros off if they are "
            "only padding"
        )


def _check_shard(bitmap: Bitmap, fetch: Fetch, positions: bool) -> None:
    """Check a shard from `sp.write`. Zeros that reach its tokens cover all of its bitmap."""
    file, start = bitmap.file, bitmap.offset
    if fetch(file, start, start + 1)[0] & 1:  # the first token starts a document
        last = -(-(file.size - start) * _LAST_DOCUMENTS // max(bitmap.documents, 1))
        if not (positions and _is_zeros(fetch, file, max(file.size - last, start), file.size)):
            return
        bits = (
            np.unpackbits(np.frombuffer(piece, np.uint8)) for piece in _pieces(fetch, file, start)
        )
        if sum(map(np.count_nonzero, bits)) == bitmap.documents:
            return
        crc = 0
        for piece in _pieces(fetch, file, HEADER.size):
            crc = zlib.crc32(piece, crc)
        if crc == bitmap.crc:
            return
    raise DataError(
        f"{file} is damaged: its end is zeros, as a broken download or copy leaves it; "
        "fetch it again"
    )


def _is_zeros(fetch: Fetch, file: File, start: int, stop: int) -> bool:
    """Whether a range of bytes is all zeros. It is read from its end, in growing pieces."""
    size = HEAD_BYTES
    while start < stop:
        if fetch(file, first := max(stop - size, start), stop).strip(b"\0"):
            return False
        stop, size = first, min(16 * size, _PIECE_BYTES)
    return True


def _pieces(fetch: Fetch, file: File, start: int) -> Iterator[bytes]:
    """Yield the bytes from `start` to the file's end."""
    for first in range(start, file.size, _PIECE_BYTES):
        yield fetch(file, first, min(first + _PIECE_BYTES, file.size))
