"""Megatron's `.idx` files. They can take gigabytes, so they are searched in pages and not loaded.

After the header come each sequence's length (int32), each sequence's offset in the `.bin` (int64),
and each document's first sequence (int64). A multimodal one adds a byte for each sequence.
"""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardpipes.errors import DataError
from shardpipes.formats.tokens import DocumentStarts, Fetch, TokenFile, check_size
from shardpipes.order.keys import Positions
from shardpipes.storage.files import File

_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
# The magic, the version, the type, the sequences, and the entries for documents.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats
_PAGE, _KEPT_PAGES = 2048, 1024  # the values in a page, and the pages in the cache


@lru_cache(_KEPT_PAGES)
def _values(fetch: Fetch, file: File, start: int, stop: int) -> Positions:
    """Return the int64 values in a byte range of `file`, and check that they ascend."""
    values = np.frombuffer(fetch(file, start, stop), "<i8")
    if (np.diff(values, prepend=0) < 0).any():
        raise _out_of_order(file)
    return values


def _out_of_order(index: File) -> DataError:
    return DataError(f"{index} is damaged: it is out of order")


class _Ascending(NamedTuple):
    """An array of `size` int64 values at `offset` in a file, ascending from 0 to about `most`."""

    file: File
    offset: int
    size: int
    most: int

    def between(self, fetch: Fetch, low: int, high: int) -> tuple[int, Positions]:
        """Return the index of the first value in the range `[low, high)`, and all such values."""
        number, values = self._first_page(fetch, low), []
        first_index = number * _PAGE
        while number * _PAGE < self.size:
            page = self._page(fetch, number)
            start, stop = page.searchsorted((low, high)).tolist()
            values.append(page[start:stop])
            first_index, number = first_index + start, number + 1
            if stop < page.size:
                break
        return first_index, np.concatenate(values or [np.empty(0, np.int64)])

    def last(self, fetch: Fetch) -> int:
        end = self.offset + 8 * self.size
        return int(_values(fetch, self.file, end - 8, end)[0]) if self.size else 0

    def _first_page(self, fetch: Fetch, value: int) -> int:
        """Return the page at which to start looking for the first value of at least `value`.

        Values grow evenly, so interpolation usually beats bisection. After three tries, every
        second step bisects.
        """
        first, stop, below, above = 0, -(-self.size // _PAGE), 0, self.most
        for step in range(self.size):
            if first >= stop:
                break
            fraction = (value - below) / max(above - below, 1) if step < 3 or step % 2 else 0.5
            guess = min(max(first + int(fraction * (stop - first)), first), stop - 1)
            page = self._page(fetch, guess)
            if page[-1] < value:
                first, below = guess + 1, int(page[-1])
            elif page[0] >= value:
                stop, above = guess, int(page[0])
            else:
                return guess
        return first

    def _page(self, fetch: Fetch, number: int) -> Positions:
        start, stop = number * _PAGE, min((number + 1) * _PAGE, self.size)
        return _values(fetch, self.file, self.offset + 8 * start, self.offset + 8 * stop)


class _Documents(NamedTuple):
    """The document `Boundaries` of a `.bin` file, as its `.idx` gives them."""

    offsets: _Ascending
    first_sequences: _Ascending
    token_bytes: int

    def marks(self, fetch: Fetch, first: int, stop: int) -> DocumentStarts:
        if self.first_sequences.last(fetch) != self.offsets.size:
            raise DataError(
                f"{self.offsets.file} is damaged, or was written without its documents: they don't "
                "end at its last sequence. Its tokens can be read without positions=True."
            )
        marks, size = np.zeros(stop - first, np.bool_), self.token_bytes
        sequence, offsets = self.offsets.between(fetch, first * size, stop * size)
        if offsets.size:
            _, leading = self.first_sequences.between(fetch, sequence, sequence + offsets.size)
            try:
                marks[offsets[leading - sequence] // size - first] = True
            except IndexError:
                raise _out_of_order(self.offsets.file) from None
        return marks


def header_of(index: File, fetch: Fetch) -> bytes | None:
    """Return the header of an `.idx` file, or None if the file is not Megatron's."""
    head = fetch(index, 0, min(index.size, _HEADER.size))
    return head if _MAGIC.startswith(head[: len(_MAGIC)]) else None


def by_index(file: File, index: File, fetch: Fetch) -> TokenFile | None:
    """Describe a `.bin` file from its `.idx`. Return None if the `.idx` is not Megatron's."""
    if (head := header_of(index, fetch)) is None:
        return None
    if len(head) < _HEADER.size:
        raise DataError(f"{index} is cut off inside its header")
    _, version, code, sequences, entries = _HEADER.unpack(head)
    if version != _VERSION:
        raise DataError(f"{index} has version {version} of Megatron's format; only 1 can be read")
    if code not in _TYPES:
        raise DataError(f"{index} gives the type {code}, which is none of Megatron's integer types")
    dtype = np.dtype(_TYPES[code])
    offsets = _Ascending(index, _HEADER.size + 4 * sequences, sequences, file.size)
    documents = _Ascending(index, offsets.offset + 8 * sequences, entries, sequences)
    if index.size != (end := documents.offset + 8 * entries) + sequences:
        check_size(index, end)
    size = 0
    if sequences:
        (length,) = struct.unpack("<i", fetch(index, offsets.offset - 4, offsets.offset))
        (offset,) = struct.unpack("<q", fetch(index, documents.offset - 8, documents.offset))
        size = offset + length * dtype.itemsize
    check_size(file, size, index.name)
    boundaries = _Documents(offsets, documents, dtype.itemsize)
    return TokenFile(file, dtype, 0, size // dtype.itemsize, boundaries)
