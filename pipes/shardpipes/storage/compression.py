"""Compressed files, recognised by their suffix."""

import bz2
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from shardpipes import checks

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def _open_zstd(stream: BinaryIO) -> Any:
    return checks.optional_module(_ZSTD, "zstd").open(stream)


def _strict(file: Any) -> Any:
    # bz2 and lzma take a damaged later stream for trailing junk, and end without a word.
    file._buffer.raw._trailing_error = ()
    return file


def _open_bz2(stream: BinaryIO) -> Any:
    return _strict(bz2.BZ2File(stream))


def _open_xz(stream: BinaryIO) -> Any:
    return _strict(lzma.LZMAFile(stream))


# For each suffix: what opens it, and the suffix that it stands for besides.
_FORMATS: dict[str, tuple[Callable[[BinaryIO], Any], str]] = {
    ".gz": (gzip.open, ""),
    ".tgz": (gzip.open, ".tar"),
    ".bz2": (_open_bz2, ""),
    ".tbz2": (_open_bz2, ".tar"),
    ".xz": (_open_xz, ""),
    ".txz": (_open_xz, ".tar"),
    ".zst": (_open_zstd, ""),
    ".zstd": (_open_zstd, ""),
    ".tzst": (_open_zstd, ".tar"),
}


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def compressed(name: str) -> bool:
    return _suffix(name) in _FORMATS


def strip_compression(name: str) -> str:
    """The name that a file would have once decompressed.

    >>> strip_compression("a.tsv.gz"), strip_compression("a.tgz"), strip_compression("a.txt")
    ('a.tsv', 'a.tar', 'a.txt')
    """
    return os.path.splitext(name)[0] + _FORMATS[_suffix(name)][1] if compressed(name) else name


def decompressed(stream: BinaryIO, name: str) -> BinaryIO:
    """The content of the seekable `stream`. Closing the result does not close `stream`.

    A plain name gives `stream` itself. Reading a cut-off or damaged file raises one of
    `damage_errors()`.
    """
    if not compressed(name):
        return stream
    start = stream.tell()
    empty = not stream.read(1)
    stream.seek(start)
    if empty:
        # gzip would take a file of no bytes for an empty text; its magic number alone is cut off.
        return cast(BinaryIO, gzip.open(io.BytesIO(b"\x1f\x8b")))
    return cast(BinaryIO, _FORMATS[_suffix(name)][0](stream))


def damage_errors() -> tuple[type[Exception], ...]:
    """What reading a damaged file raises. Call it in the `except` clause, after zstd has loaded."""
    zstd = sys.modules.get(_ZSTD)
    return (EOFError, OSError, zlib.error, lzma.LZMAError, *([zstd.ZstdError] if zstd else []))
