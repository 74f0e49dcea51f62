"""Finding the cuts and the failed checksums that the decoders pass over in silence."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import TypeAlias

from shardpipes.media import matroska

_PNG_SIGNATURE_BYTES = 8

# By a file's first bytes: the byte order of its sizes, and the chunk that holds the samples.
_WAVES = {
    b"RIFF": ("<", b"data"),
    b"RF64": ("<", b"data"),
    b"RIFX": (">", b"data"),
    b"FORM": (">", b"SSND"),  # AIFF
}
_FIRST_CHUNK, _CHUNK_HEADER_BYTES = 12, 8
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_RF64_SIZES = struct.Struct("<20xQQ")  # of the file and of its samples
# A program that writes to a pipe states one of these sizes, or one that is a little smaller.
_PLACEHOLDERS, _PLACEHOLDER_RANGE = (0x7F00_0008, 2**31, 2**32), 2**16

_OGG_PAGE = struct.Struct("<5xB16xIB")  # the flags, the checksum and the number of segments
_OGG_CHECKSUM = slice(22, 26)
_FIRST_PAGE, _LAST_PAGE = 2, 4
_MOST_OGG_PAGE_BYTES = _OGG_PAGE.size + 255 * 256
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

_ID3_HEADER_BYTES = 10
# The tag that states an MP3's length is in its first block, after the header and side information.
_MP3_LENGTH_TAG = re.compile(rb"\0*\xff.{12,37}?(?:Xing|Info)\0\0\0(.)....(....)", re.DOTALL)
_STATES_FRAMES, _STATES_BYTES = 1, 2
_MP3_HEAD_BYTES = 2**16  # Zeros may come before the first block.
# Encoders differ on whether a lossy file's first and last blocks count towards its length.
_MISCOUNTED_FRAMES = 2 * 1152

_HEAD_BYTES, _TS_PACKET_BYTES = 1024, 188
_MP4_BOX = struct.Struct(">I4sQ")  # the length, the name, and the length again if the first is 1
_MP4_BOXES = b"ftyp styp moov moof mdat sidx meta free skip wide uuid".split()


class FileBytes:
    """The bytes of an open file, of which only the slices that are taken are read."""

    def __init__(self, file: io.BytesIO | io.FileIO) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self._size)
        self._file.seek(start)
        return self._file.read(max(0, stop - start))


Bytes: TypeAlias = bytes | FileBytes


def preview(data: Bytes, size: int | None = None) -> str:
    """Describe a file for an error message. Give its `size` if `data` is only its start."""
    return f"({size or len(data)} bytes, starting {data[:16]!r})"


def check_length(file: io.BytesIO | io.FileIO) -> None:
    """Raise if an MP4, Matroska, AVI or MPEG-TS file is shorter than its structure says."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    stated = 0
    if head[4:8] in _MP4_BOXES:
        stated = _mp4_length(file, size)
    elif head.startswith(matroska.SIGNATURE):
        stated = matroska.stated_length(head)
    elif head[8:12] == b"AVI " and head[4:8] != b"\xff" * 4:
        stated = int.from_bytes(head[4:8], "little") + _CHUNK_HEADER_BYTES
    elif head[::_TS_PACKET_BYTES] == b"GGGGGG":
        stated = size + -size % _TS_PACKET_BYTES
    if stated > size:
        raise ValueError(f"it is cut short: it has {size:,} of at least {stated:,} bytes")
    file.seek(0)


def _mp4_length(file: io.BytesIO | io.FileIO, size: int) -> int:
    """Return where the last of the known boxes ends. Phones append data that is not a box."""
    end = 0
    while end < size:
        file.seek(end)
        length, name, long_length = _MP4_BOX.unpack(file.read(_MP4_BOX.size).ljust(_MP4_BOX.size))
        length = long_length if length == 1 else length
        if name not in _MP4_BOXES or length < _CHUNK_HEADER_BYTES:
            break
        end += length
    return end


def check_png(data: bytes) -> None:
    """Raise if the pixels or the EXIF data fail their checksums. Pillow checks the header's."""
    view, start = memoryview(data), _PNG_SIGNATURE_BYTES
    while (end := start + 8 + int.from_bytes(view[start : start + 4])) + 4 <= len(data):
        name, stored = data[start + 4 : start + 8], int.from_bytes(view[end : end + 4])
        if name == b"IEND":
            return
        if name in (b"IDAT", b"eXIf") and zlib.crc32(view[start + 4 : end]) != stored:
            raise ValueError(f"it is damaged: the chunk at byte {start:,} fails its checksum")
        start = end + 4


def checked_wave(data: Bytes) -> Bytes:
    """Raise if a WAV or AIFF file is cut short, and return the bytes for libsndfile to read.

    They are `data`, unless its writer left the length at 0, which libsndfile would believe.
    """
    if data[:4] not in _WAVES:
        return data
    order, samples_name = _WAVES[data[:4]]
    file_size = int.from_bytes(data[4:8], "little" if order == "<" else "big")
    for name, start, size in _chunks(data, order, _FIRST_CHUNK):
        if name != samples_name:
            continue
        present = len(data) - start
        if data[:4] == b"RF64":
            file_size, size = _RF64_SIZES.unpack(data[: _RF64_SIZES.size])
            if file_size == 0:
                stated = struct.pack("<QQ", len(data) - _CHUNK_HEADER_BYTES, present)
                return data[: _RF64_SIZES.size - len(stated)] + stated + data[_RF64_SIZES.size :]
        elif size == 0 and not _is_whole_chunk(data, order, start):
            return data[: start - 4] + b"\xff" * 4 + data[start:]
        is_open = any(0 <= limit - size <= _PLACEHOLDER_RANGE for limit in _PLACEHOLDERS)
        # Some writers count the header among the samples. The file's own size is then right.
        is_miscounted = file_size <= len(data) and start + size > file_size + _CHUNK_HEADER_BYTES
        if size > present and not is_open and not is_miscounted:
            raise ValueError(f"it is cut short: it has {present:,} of {size:,} bytes of samples")
        return data
    if file_size > len(data):
        raise ValueError(f"it is cut short before its samples {preview(data)}")
    return data


def _chunks(data: Bytes, order: str, start: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name of each chunk from `start` on, and the offset and stated size of its body."""
    while (body := start + _CHUNK_HEADER_BYTES) <= len(data):
        name, size = struct.unpack(f"{order}4sI", data[start:body])
        yield name, body, size
        start = body + size
        # A chunk of an odd size is padded with a zero, which some writers leave out.
        start += size % 2 and not _CHUNK_NAME.match(data[start : start + 4])


def _is_whole_chunk(data: Bytes, order: str, start: int) -> bool:
    name, body, size = next(_chunks(data, order, start), (b"", 0, 0))
    return bool(_CHUNK_NAME.match(name)) and body + size <= len(data)


def check_ogg(data: Bytes, start: int = 0, stop: int | None = None) -> None:
    """Raise if an Ogg file ends inside a page, has a damaged page, or is several files joined.

    A recorder that is stopped marks no page as the last, so that is not required. `start` and
    `stop` limit the check to what a decoder used while it moved between these bytes of the file.
    """
    if data[:4] != b"OggS":
        return
    # A decoder has read ahead of the page that it is in.
    start, has_ended = _ogg_page_after(data, start - 3 * _MOST_OGG_PAGE_BYTES), False
    while start < (stop or len(data)) and (not has_ended or data[start : start + 4] == b"OggS"):
        flags, end = _ogg_page(data, start)
        if end is None:
            raise ValueError(f"it is cut short or damaged, in the page at byte {start:,}")
        if has_ended and flags & _FIRST_PAGE:
            raise ValueError("it is several files joined, and only the first can be read")
        start, has_ended = end, has_ended or bool(flags & _LAST_PAGE)


def _ogg_page(data: Bytes, start: int) -> tuple[int, int | None]:
    """Return the flags of the page at `start`, and its end, or None if it is not intact."""
    segments = start + _OGG_PAGE.size
    flags, stored, count = _OGG_PAGE.unpack(data[start:segments].ljust(_OGG_PAGE.size))
    end = segments + count + sum(data[segments : segments + count])
    return flags, end if end <= len(data) and _ogg_checksum(data[start:end]) == stored else None


def _ogg_page_after(data: Bytes, byte: int) -> int:
    """Return where the first intact page from `byte` on starts, or `byte` if none is near."""
    if byte <= 0:
        return 0
    marks = re.finditer(b"OggS", data[byte : byte + 2 * _MOST_OGG_PAGE_BYTES])
    starts = (byte + mark.start() for mark in marks)
    return next((start for start in starts if _ogg_page(data, start)[1]), byte)


def _ogg_checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's, with the bits in the opposite order and without its inversions."""
    mirrored = bytearray(page.translate(_BITS_REVERSED))
    mirrored[_OGG_CHECKSUM] = bytes(4)
    checksum = zlib.crc32(mirrored, 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return int.from_bytes(checksum.to_bytes(4, "little").translate(_BITS_REVERSED))


def has_lost_frames(data: Bytes, format: str, missing_frames: int) -> bool:
    """Whether a file that gave fewer frames than libsndfile expected has really lost some."""
    if format != "MP3":
        return format == "FLAC" or missing_frames > _MISCOUNTED_FRAMES
    start = 0
    while data[start : start + 3] == b"ID3":
        size_digits = reversed(data[start + 6 : start + _ID3_HEADER_BYTES])
        start += _ID3_HEADER_BYTES + sum(digit << 7 * n for n, digit in enumerate(size_digits))
    tag = _MP3_LENGTH_TAG.match(data[start : start + _MP3_HEAD_BYTES])
    if tag is None or not (flags := ord(tag[1])) & _STATES_FRAMES:
        return False  # libsndfile's number was only a guess.
    # Some encoders count the ID3 tag among the bytes.
    is_smaller = bool(flags & _STATES_BYTES) and int.from_bytes(tag[2]) > len(data)
    return is_smaller or missing_frames > _MISCOUNTED_FRAMES
