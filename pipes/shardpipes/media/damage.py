"""Finding the cuts and the failed checksums that the decoders pass over in silence."""

import io
import re
import struct
import zlib
from collections.abc import Iterator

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
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

_ID3_HEADER_BYTES = 10
# The tag that states an MP3's length is in its first block, after the header and side information.
_MP3_LENGTH_TAG = re.compile(rb"\0*\xff.{12,37}?(?:Xing|Info)\0\0\0(.)....(....)", re.DOTALL)
_STATES_FRAMES, _STATES_BYTES = 1, 2
# Encoders differ on whether a lossy file's first and last blocks count towards its length.
_MISCOUNTED_FRAMES = 2 * 1152

_HEAD_BYTES, _TS_PACKET_BYTES = 1024, 188
_MP4_BOX = struct.Struct(">I4sQ")  # the length, the name, and the length again if the first is 1
_MP4_BOXES = b"ftyp styp moov moof mdat sidx meta free skip wide uuid".split()


def preview(data: bytes, size: int | None = None) -> str:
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


def checked_wave(data: bytes) -> bytes:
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
        if data.startswith(b"RF64"):
            file_size, size = _RF64_SIZES.unpack_from(data)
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


def _chunks(data: bytes, order: str, start: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name of each chunk from `start` on, and the offset and stated size of its body."""
    while (body := start + _CHUNK_HEADER_BYTES) <= len(data):
        name, size = struct.unpack_from(f"{order}4sI", data, start)
        yield name, body, size
        start = body + size
        # A chunk of an odd size is padded with a zero, which some writers leave out.
        start += size % 2 and not _CHUNK_NAME.match(data, start)


def _is_whole_chunk(data: bytes, order: str, start: int) -> bool:
    name, body, size = next(_chunks(data, order, start), (b"", 0, 0))
    return bool(_CHUNK_NAME.match(name)) and body + size <= len(data)


def check_ogg(data: bytes) -> None:
    """Raise if an Ogg file ends inside a page, has a damaged page, or is several files joined.

    A recorder that is stopped marks no page as the last, so that is not required.
    """
    if not data.startswith(b"OggS"):
        return
    start, has_ended = 0, False
    while start < len(data) and (not has_ended or data.startswith(b"OggS", start)):
        segments = start + _OGG_PAGE.size
        flags, stored, count = _OGG_PAGE.unpack(data[start:segments].ljust(_OGG_PAGE.size))
        end = segments + count + sum(data[segments : segments + count])
        if end > len(data) or _ogg_checksum(data[start:end]) != stored:
            raise ValueError(f"it is cut short or damaged, in the page at byte {start:,}")
        if has_ended and flags & _FIRST_PAGE:
            raise ValueError("it is several files joined, and only the first can be read")
        start, has_ended = end, has_ended or bool(flags & _LAST_PAGE)


def _ogg_checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's, with the bits in the opposite order and without its inversions."""
    mirrored = bytearray(page.translate(_BITS_REVERSED))
    mirrored[_OGG_CHECKSUM] = bytes(4)
    checksum = zlib.crc32(mirrored, 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return int.from_bytes(checksum.to_bytes(4, "little").translate(_BITS_REVERSED))


def has_lost_frames(data: bytes, format: str, missing_frames: int) -> bool:
    """Whether a file that gave fewer frames than libsndfile expected has really lost some."""
    if format != "MP3":
        return format == "FLAC" or missing_frames > _MISCOUNTED_FRAMES
    start = 0
    while data.startswith(b"ID3", start):
        size_digits = reversed(data[start + 6 : start + _ID3_HEADER_BYTES])
        start += _ID3_HEADER_BYTES + sum(digit << 7 * n for n, digit in enumerate(size_digits))
    tag = _MP3_LENGTH_TAG.match(data, start)
    if tag is None or not (flags := ord(tag[1])) & _STATES_FRAMES:
        return False  # libsndfile's number was only a guess.
    # Some encoders count the ID3 tag among the bytes.
    is_smaller = bool(flags & _STATES_BYTES) and int.from_bytes(tag[2]) > len(data)
    return is_smaller or missing_frames > _MISCOUNTED_FRAMES
