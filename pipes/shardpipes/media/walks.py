"""Finding damage to a container's structure, by following it beside FFmpeg.

FFmpeg skips from such a place to the next that it can read, and so loses frames in silence.
"""

import io
import re
from typing import Any

import numpy as np

from shardpipes.media import damage, matroska

_HEAD_BYTES = 1024


class Walk:
    """Follows a file's chain of elements as far as FFmpeg has read, and raises where it breaks."""

    def __init__(self, file: io.BytesIO | io.FileIO, stream_id: int, from_start: bool) -> None:
        self._file, self._stream_id = file, stream_id
        self._size = file.seek(0, io.SEEK_END)
        first, self._end = self._extent(self._read(0, _HEAD_BYTES))
        self._at = first if from_start else None

    def past(self, packet: Any) -> None:
        """Go on past the element that holds the start of a packet. After a seek, begin with it."""
        if packet.pos is not None:
            self._at = self._element_of(packet.pos) if self._at is None else self._at
            self._go_to(packet.pos + 1)

    def finish(self) -> None:
        """Go on to the end of the file."""
        self._go_to(self._end)

    def _go_to(self, byte: int) -> None:
        while self._at is not None and self._at < min(byte, self._size):
            length = self._length(self._at)
            if not length or self._at + length > self._size:
                raise _broken(self._at)
            self._at += length

    def _extent(self, head: bytes) -> tuple[int, int]:
        """Return where the chain starts and ends, in the file that starts with `head`."""
        return 0, self._size

    def _element_of(self, byte: int) -> int | None:
        """Return where the element starts whose packet FFmpeg places at `byte`, if it is known."""
        return byte

    def _length(self, at: int) -> int | None:
        """Return how far it is from this element to the next, or None if there is none here."""
        raise NotImplementedError

    def _read(self, at: int, size: int) -> bytes:
        self._file.seek(at)
        return self._file.read(size)


def _broken(byte: int) -> ValueError:
    return ValueError(f"it is cut short or damaged, near byte {byte:,}")


class _Matroska(Walk):
    """Matroska and WebM: segments hold clusters, and those hold blocks."""

    def _extent(self, head: bytes) -> tuple[int, int]:
        return 0, matroska.stated_length(head) or self._size

    def _element_of(self, byte: int) -> int | None:
        before = self._read(byte - matroska.MAX_HEADER_BYTES, matroska.MAX_HEADER_BYTES)
        length = matroska.block_header_length(before)
        return length and byte - length

    def _length(self, at: int) -> int | None:
        return matroska.step(self._read(at, matroska.MAX_HEADER_BYTES))


class _Avi(Walk):
    """AVI: lists hold chunks, each with a name and a size."""

    _NAME = re.compile(rb"[\w ]{4}")

    def _extent(self, head: bytes) -> tuple[int, int]:
        return 0, 8 + int.from_bytes(head[4:8], "little")

    def _element_of(self, byte: int) -> int | None:
        return byte - 8

    def _length(self, at: int) -> int | None:
        header = self._read(at, 8)
        if header[:4] in (b"RIFF", b"LIST"):
            return 12
        length = 8 + int.from_bytes(header[4:], "little")
        # A chunk of an odd size is padded with a byte, which some writers leave out.
        is_padded = length % 2 and self._read(at + length, 1) == b"\0"
        return length + is_padded if self._NAME.match(header) else None


class _Flv(Walk):
    """FLV: tags of sound, video or metadata, each followed by its length."""

    _TAG = re.compile(rb"[\x08\x09\x0f\x12](...)....\0\0\0", re.DOTALL)

    def _extent(self, head: bytes) -> tuple[int, int]:
        return int.from_bytes(head[5:9]) + 4, self._size

    def _length(self, at: int) -> int | None:
        tag = self._TAG.match(self._read(at, 11))
        return tag and tag.end() + int.from_bytes(tag[1]) + 4


class _Ogg(Walk):
    """Ogg: pages with checksums."""

    def _length(self, at: int) -> int | None:
        header = self._read(at, 27 + 255).ljust(27)
        length = 27 + header[26] + sum(header[27 : 27 + header[26]])
        try:
            damage.check_ogg(self._read(at, length))
        except ValueError:
            return None
        return length if header.startswith(b"OggS") else None


class _Gif(Walk):
    """GIF: pictures and extensions, whose data is in pieces that each start with their size."""

    def _extent(self, head: bytes) -> tuple[int, int]:
        return 13 + self._palette_bytes(head[10]), self._size

    def _element_of(self, byte: int) -> int | None:
        return None

    def _length(self, at: int) -> int | None:
        header = self._read(at, 10).ljust(10)
        if header.startswith(b";"):  # the end, after which anything may follow
            return self._size - at
        if not header.startswith((b"!", b",")):
            return None
        length = 2 if header.startswith(b"!") else 11 + self._palette_bytes(header[9])
        while size := int.from_bytes(self._read(at + length, 1)):
            length += 1 + size
        return length + 1

    @staticmethod
    def _palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0


class _TransportStream(Walk):
    """MPEG-TS: packets of one size, which each stream counts from 0 to 15 over and over."""

    _SYNC, _MOST_PACKETS = 0x47, 4096
    # The sizes of a packet, each with how many of its bytes come before the sync byte.
    _LAYOUTS = ((188, 0), (192, 4))

    def _extent(self, head: bytes) -> tuple[int, int]:
        self._counter: Any = np.empty(0, np.uint8)
        self._keyframe = None
        for first in range(192):
            for width, lead in self._LAYOUTS:
                if head[first + lead :: width].startswith(b"GGGG"):
                    self._width, self._lead = width, lead
                    return first, self._size
        self._size = 0  # Nothing is checked in a file of another layout.
        return 0, 0

    def past(self, packet: Any) -> None:
        self._keyframe = packet.pos if packet.is_keyframe else None
        super().past(packet)

    def _go_to(self, byte: int) -> None:
        while self._at is not None and self._at < min(byte, self._size):
            count = min(-((self._at - byte) // self._width), self._MOST_PACKETS)
            data = self._read(self._at, count * self._width)
            if len(data) % self._width:
                raise _broken(self._size)
            packets = np.frombuffer(data, np.uint8).reshape(-1, self._width)
            self._check(self._at, packets[:, self._lead : self._lead + 6])
            self._at += len(data)

    def _check(self, at: int, headers: Any) -> None:
        """Raise if a packet has no sync byte, or if the video's counter leaves out a number."""
        if (lost := np.flatnonzero(headers[:, 0] != self._SYNC)).size:
            raise _broken(at + lost[0] * self._width)
        ids = (headers[:, 1] & 0x1F).astype(int) << 8 | headers[:, 2]
        counted = np.flatnonzero((ids == self._stream_id) & (headers[:, 3] & 0x10 > 0))
        counters = np.concatenate([self._counter, headers[counted, 3]])
        self._counter = counters[-1:]
        steps = np.diff(counters) & 15
        for row in counted[len(counted) - len(steps) :][steps > 1]:
            flags, field_bytes, field_flags = headers[row, 3:]
            is_announced = flags & 0x20 and field_bytes and field_flags & 0x80
            # The count starts afresh at a keyframe where whole files were joined.
            if not is_announced and at + row * self._width != self._keyframe:
                raise _broken(at + row * self._width)


class _Asf(Walk):
    """ASF, of which only the stated length is checked."""

    _PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")

    def _element_of(self, byte: int) -> int | None:
        return 0

    def _length(self, at: int) -> int | None:
        _, _, properties = self._read(0, 64 * _HEAD_BYTES).partition(self._PROPERTIES)
        is_live = int.from_bytes(properties[72:73]) & 1
        if not is_live and int.from_bytes(properties[24:32], "little") > self._size:
            raise _broken(self._size)
        return self._size


# By FFmpeg's name for the format.
WALKS: dict[str, type[Walk]] = {
    "matroska": _Matroska,
    "avi": _Avi,
    "flv": _Flv,
    "ogg": _Ogg,
    "gif": _Gif,
    "mpegts": _TransportStream,
    "asf": _Asf,
}
