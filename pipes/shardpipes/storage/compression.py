"""Reading and writing compressed files, which are recognised by their suffix or first bytes."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from shardpipes import checks

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_READ_BYTES = 1 << 16
_GZIP_LEVEL = 6  # as the gzip command
_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
}


class _MultiStreamReader(io.RawIOBase):
    """The decompressed content of several concatenated compressed streams.

    The standard library's readers mistake a damaged later stream for trailing junk, or zero padding
    for damage. `allow_gaps` permits zeros between streams, and not only after the last.
    """

    def __init__(
        self, stream: BinaryIO, new_decompressor: Callable[[], Any], *, allow_gaps: bool
    ) -> None:
        self._stream, self._new_decompressor, self._allow_gaps, self._start = (
            stream,
            new_decompressor,
            allow_gaps,
            stream.tell(),
        )
        self._decompressor, self._position = new_decompressor(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self._decompress(1 << 20):
            pass
        wanted = offset if whence == io.SEEK_SET else self._position + offset
        if wanted < self._position:
            self._stream.seek(self._start)
            self._decompressor, self._position = self._new_decompressor(), 0
        while self._position < wanted and self._decompress(min(wanted - self._position, 1 << 20)):
            pass
        return self._position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._decompress(1 << 20), b""))

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")
        data = self._decompress(len(into)) if into else b""
        into[: len(data)] = data
        return len(data)

    def _decompress(self, max_bytes: int) -> bytes:
        """Return up to `max_bytes` of decompressed data, or b"" at the end."""
        while self._decompressor is not None:
            raw = b""
            if self._decompressor.eof:
                raw = self._skip_padding(self._decompressor.unused_data)
                self._decompressor = self._new_decompressor() if raw else None
            elif self._decompressor.needs_input and not (raw := self._stream.read(_READ_BYTES)):
                raise EOFError("the compressed data ends before its end marker")
            if self._decompressor is not None and (
                data := self._decompressor.decompress(raw, max_bytes)
            ):
                self._position += len(data)
                return cast(bytes, data)
        return b""

    def _skip_padding(self, raw: bytes) -> bytes:
        """Skip the zeros after a stream, and return the next stream's first bytes, if any."""
        padded = False
        while raw := raw or self._stream.read(_READ_BYTES):
            padded = padded or raw[0] == 0
            if raw := raw.lstrip(b"\0"):
                if padded and not self._allow_gaps:
                    raise OSError("there are zeros where a compressed stream should start")
                break
        return raw


def _zstd() -> Any:
    zstd = checks.optional_module(_ZSTD, "zstd")
    # Allow the window that `zstd --long=31` needs. Only a file that uses it takes the memory.
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: window.bounds()[1]})


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zstd": _zstd,
}
# For each suffix: its compression, and the suffix that replaces it after decompression.
_FORMATS = {
    ".gz": ("gzip", ""),
    ".tgz": ("gzip", ".tar"),
    ".bz2": ("bzip2", ""),
    ".tbz2": ("bzip2", ".tar"),
    ".xz": ("xz", ""),
    ".txz": ("xz", ".tar"),
    ".zst": ("zstd", ""),
    ".zstd": ("zstd", ""),
    ".tzst": ("zstd", ".tar"),
    # Only MDS shards are known to use these. Other `.snappy` files have one of several framings.
    ".mds.br": ("brotli", ".mds"),
    ".mds.snappy": ("snappy", ".mds"),
}
_ANY_MAGIC = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), magic) for name, magic in _MAGIC.items())
)


def compression_of(head: bytes) -> str | None:
    """Return the compression that a file's first 10 bytes show, or None.

    >>> compression_of(gzip.compress(b"a")), compression_of(b"BZh, said he")
    ('gzip', None)
    """
    return found.lastgroup if (found := _ANY_MAGIC.match(head)) else None


_SUFFIXES = tuple(_FORMATS)  # a quick first test, as a listing may be long


def _suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name.lower())
    return suffix if suffix in _FORMATS else os.path.splitext(stem)[1] + suffix


def compressed(name: str) -> bool:
    """Whether `name` ends in the suffix of a compressed file."""
    return name.lower().endswith(_SUFFIXES) and _suffix(name) in _FORMATS


def strip_compression(name: str) -> str:
    """The name that a file would have once decompressed.

    >>> strip_compression("a.tsv.gz"), strip_compression("a.tgz"), strip_compression("a.txt")
    ('a.tsv', 'a.tar', 'a.txt')
    """
    if not compressed(name):
        return name
    return name[: -len(suffix := _suffix(name))] + _FORMATS[suffix][1]


def decompressed(stream: BinaryIO, name: str) -> BinaryIO:
    """Return the content of the seekable `stream`, decompressed if `name` has such a suffix.

    Closing a decompressing stream does not close `stream`. For any other name, the result is
    `stream` itself. Reading a truncated or damaged file raises one of `damage_errors()`.
    """
    return unpacked(stream, compression_named(name)) if compressed(name) else stream


def compression_named(name: str) -> str:
    """Return the compression that the suffix of `name` stands for. It must have such a suffix."""
    return _FORMATS[_suffix(name)][0]


def unpacked(stream: BinaryIO, presumed: str | None = None) -> BinaryIO:
    """Like `decompressed`, but detect the compression from the first bytes of `stream`.

    If they show none, `presumed` is used. Without that, `stream` itself is returned.
    """
    if presumed in ("brotli", "snappy"):  # these have no magic number
        return _unpacked_at_once(stream, presumed)
    start = stream.tell()
    head = stream.read(10)
    stream.seek(start)
    compression = compression_of(head)
    if compression != "gzip" and compression not in _DECOMPRESSORS:
        compression = presumed
    if compression is None:
        return stream
    if not head.strip(b"\0"):
        # gzip reads an empty file as empty text, and xz does so with a file of zeros. A bare magic
        # number makes gzip report truncation.
        return cast(BinaryIO, gzip.open(io.BytesIO(b"\x1f\x8b")))
    if compression == "gzip":
        return cast(BinaryIO, gzip.open(stream))
    # Only xz allows zeros between its streams.
    return io.BufferedReader(
        _MultiStreamReader(stream, _DECOMPRESSORS[compression], allow_gaps=compression == "xz"),
        _READ_BYTES,
    )


def _unpacked_at_once(stream: BinaryIO, compression: str) -> BinaryIO:
    """Decompress all of `stream` into memory. Raw Snappy can't be read in any other way."""
    cramjam = checks.optional_module("cramjam", "mds")
    unpack = cramjam.brotli.decompress if compression == "brotli" else cramjam.snappy.decompress_raw
    try:
        return io.BytesIO(unpack(stream.read()))
    except cramjam.DecompressionError as error:
        raise OSError(error) from None


def compressing(stream: BinaryIO, name: str) -> BinaryIO:
    """Return a writer of one gzip or zstd stream, which ends in a checksum.

    Closing the writer leaves `stream` open.
    """
    if compression_named(name) == "gzip":
        # With no name and no time in it, the same content makes the same file.
        return cast(BinaryIO, gzip.GzipFile("", "wb", _GZIP_LEVEL, stream, mtime=0))
    zstd = checks.optional_module(_ZSTD, "zstd")
    options = {zstd.CompressionParameter.checksum_flag: 1}
    return cast(BinaryIO, zstd.ZstdFile(stream, "w", options=options))


def damage_errors() -> tuple[type[Exception], ...]:
    """Return the exception types that reading a damaged file raises.

    Call this in the `except` clause itself, as zstd's error is included only once zstd is imported.
    """
    zstd = sys.modules.get(_ZSTD)
    return (EOFError, OSError, zlib.error, lzma.LZMAError, *([zstd.ZstdError] if zstd else []))
