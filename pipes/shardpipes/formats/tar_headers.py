"""Parsing tar headers. `tarfile` would take ten times as long as all the rest of a read."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from zlib import adler32

from shardpipes.formats.base import Record

BLOCK = 512
# Values of a header's type flag.
FILE = ord("0")
REGULAR = frozenset(b"0\x007")
NO_DATA = frozenset(b"5DgV")  # folders, and notes on the whole archive
HARD_LINK, SPARSE = b"1S"
# Links, devices, folders and pipes. No content follows their header, whatever size it states.
CONTENTLESS = frozenset(b"123456")

# Unpacks a header's name, size and type, and the first byte of the name's prefix.
fields = struct.Struct("100s24x12s20xB188xB").unpack_from
_ADLER_MODULUS = 65521


def has_right_checksum(header: bytes) -> bool:
    # The low half of Adler-32 is 1 plus the sum of the bytes, at a tenth of what `sum` costs.
    return ((adler32(header) & 0xFFFF) - _sum_expected(header[148:156])) % _ADLER_MODULUS == 0


@lru_cache(4096)  # An archive's headers are so alike that they have few different checksums.
def _sum_expected(field: bytes) -> int:
    """Return what a header with this checksum field adds up to. The field counts as spaces."""
    return number(field) + (adler32(field) & 0xFFFF) - 8 * ord(" ")


def member(data: Record, offset: int) -> tuple[str, int, int, int]:
    """Return the name, type, data offset and size of the member whose headers begin at `offset`."""
    name, size, member_type, has_prefix = fields(data, offset)
    name, size = text(name), number(size)
    if has_prefix and data[offset + 257 : offset + 263] == b"ustar\0":
        name = f"{text(bytes(data[offset + 345 : offset + 500]))}/{name}"
    if member_type == FILE:
        return name, member_type, offset + BLOCK, size
    if member_type not in b"xLK":
        return name, member_type, offset + BLOCK, 0 if member_type in CONTENTLESS else size
    # A POSIX extended header or a GNU long name, which describes the member after it.
    notes = bytes(data[offset + BLOCK : offset + BLOCK + size])
    name, real_type, start, size = member(data, offset + BLOCK + size + -size % BLOCK)
    if member_type == ord("L"):
        name = text(notes)
    elif member_type == ord("x") and (
        b" path=" in notes or b" size=" in notes or b"GNU.sparse" in notes
    ):
        extended = dict(_extended_fields(notes))
        name = text(extended.get(b"GNU.sparse.name") or extended.get(b"path", b"")) or name
        size = int(extended.get(b"size", size))
        real_type = SPARSE if any(key.startswith(b"GNU.sparse") for key in extended) else real_type
    if size < 0:
        raise ValueError("negative size")
    return name, real_type, start, 0 if real_type in CONTENTLESS else size


def _extended_fields(notes: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of a POSIX extended header."""
    while notes:
        length = int(notes.partition(b" ")[0])
        key, value = notes[: max(length - 1, 0)].partition(b" ")[2].split(b"=", 1)
        yield key, value
        notes = notes[length:]


def text(field: bytes) -> str:
    """Decode a NUL-terminated header field."""
    return field.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def number(field: bytes) -> int:
    """Decode a numeric header field, which is octal or in GNU's base 256."""
    if field[0] == 0x80:  # GNU's base 256
        return int.from_bytes(field[1:])
    return abs(int(field.rstrip(b"\0 ") or b"0", 8))
