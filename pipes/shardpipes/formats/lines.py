"""Text files with a record on each line. Only LF, CRLF and CR end a line."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes.formats.base import CHUNK_BYTES, Chunk, Malformed, Read, Record, Reject
from shardpipes.formats.text import Text, check_start, not_utf8, zeros_error
from shardpipes.order.keys import Positions

LF, CR = b"\n\r"


@dataclass(frozen=True)
class Lines(Text):
    """The format of `read_lines`, and the base class of the JSON Lines and CSV formats."""

    reader = "read_lines"
    scan_version = 2

    def scan(self, read: Read, offset: int, layout: Any) -> Iterator[Chunk]:
        data, ended = b"", False
        while not ended:
            if len(data) > CHUNK_BYTES:
                data, ended = self._completed(data, read, offset, layout)
            else:
                more = read(CHUNK_BYTES)
                data, ended = data + more, not more
            if offset == 0:
                check_start(data)
                if data.startswith(codecs.BOM_UTF8):
                    data, offset = data[3:], 3
            starts, ends, used = self._spans(data, ended, layout)
            if len(data) > self.max_record_bytes:
                long = np.append(ends - starts, len(data) - used - 1) > self.max_record_bytes
                if long.any():
                    raise self.too_long(offset + int(np.append(starts, used)[long.argmax()]))
            if ended and data.endswith(b"\0"):
                raise zeros_error(offset + (used if used < len(data) else int(starts[-1])))
            if ended and used < len(data):
                raise Malformed(
                    "a quote opens here and never closes. The file is cut off, or its quotes "
                    "are plain text and it needs quoting=False",
                    offset + used,
                )
            chunk = self.without_blanks(Chunk(offset, data, starts, ends), layout)
            if chunk.starts.size:
                yield chunk
            data, offset = data[used:], offset + used

    def _completed(self, start: bytes, read: Read, offset: int, layout: Any) -> tuple[bytes, bool]:
        """Read on until the long record that begins with `start` ends, and return all the bytes.

        Also return whether the file has ended. Each piece is examined alone, and none is copied
        before the record is known to fit `max_record_bytes`.
        """
        pieces, size, examined = [start], len(start), start
        while more := read(CHUNK_BYTES):
            pieces.append(more)
            examined = self.abridged(examined, layout) + more
            if self._spans(examined, False, layout)[2]:
                break
            if (size := size + len(more)) - 1 > self.max_record_bytes:  # less a final CR
                raise zeros_error(offset) if more.endswith(bytes(4)) else self.too_long(offset)
        return b"".join(pieces), not more

    def abridged(self, start: bytes, layout: Any) -> bytes:
        """Return a few bytes after which a record ends in the same place as after `start`."""
        return start[-1:]

    def _spans(self, data: bytes, ended: bool, layout: Any) -> tuple[Positions, Positions, int]:
        """Return the starts and ends of the whole records in `data`, and where the rest begins.

        `ended` is true if `data` reaches the end of the file.
        """
        array = np.frombuffer(data, np.uint8)
        if CR in data:
            ends = np.flatnonzero((array == LF) | (array == CR))
            ends = ends[(array[ends] == CR) | (ends == 0) | (array[ends - 1] != CR)]
            if not ended and data[-1] == CR:
                ends = ends[:-1]  # an LF may follow
            following = array[np.minimum(ends + 1, array.size - 1)]
            next_starts = ends + 1 + ((array[ends] == CR) & (following == LF))
        else:
            ends = np.flatnonzero(array == LF)
            next_starts = ends + 1
        if ended and (next_starts[-1] if next_starts.size else 0) < len(data):
            ends, next_starts = np.append(ends, len(data)), np.append(next_starts, len(data))
        record_ends = self.ending_records(data, ends, layout)
        edges = np.append(0, next_starts[record_ends])
        return edges[:-1], ends[record_ends], int(edges[-1])

    def ending_records(
        self, data: bytes, ends: Positions, layout: Any
    ) -> NDArray[np.bool_] | slice:
        """Return a mask or slice that selects the line ends in `ends` that also end a record."""
        return slice(None)

    def filler(self, layout: Any) -> bytes | None:
        """Return the bytes that a blank line may consist of, or None to keep even empty lines."""
        return None

    def without_blanks(self, chunk: Chunk, layout: Any) -> Chunk:
        """Return `chunk` without the records that hold only `filler` bytes."""
        filler = self.filler(layout)
        if filler is None or not chunk.starts.size:
            return chunk
        is_filler = np.zeros(256, dtype=bool)
        is_filler[[*filler, LF, CR]] = True
        suspects = np.flatnonzero(is_filler[np.frombuffer(chunk.data, np.uint8)[chunk.starts]])
        blank = suspects[[not record.strip(filler) for record in chunk.records(suspects)]]
        return chunk._replace(
            starts=np.delete(chunk.starts, blank), ends=np.delete(chunk.ends, blank)
        )

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        handler = () if self.errors == "strict" else (repeat(self.recoding_errors),)
        while True:
            try:
                yield from map(str, records, repeat("utf-8"), *handler)
            except UnicodeDecodeError as error:
                cause = not_utf8(error)
            else:
                return
            yield reject(cause)


@dataclass(frozen=True)
class EndedLines(Lines):
    """Like `Lines`, but each record keeps its line ending."""

    def _spans(self, data: bytes, ended: bool, layout: Any) -> tuple[Positions, Positions, int]:
        starts, _, used = super()._spans(data, ended, layout)
        return starts, np.append(starts, used)[1:], used
