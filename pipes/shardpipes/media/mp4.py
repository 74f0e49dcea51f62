"""What the boxes of an MP4 or MOV file say, and FFmpeg does not pass on."""

import io
import re
import struct
from collections.abc import Iterator
from typing import TypeAlias

File: TypeAlias = io.BytesIO | io.FileIO
Span: TypeAlias = tuple[int, int]

_HEADER = struct.Struct(">I4sQ")  # the length, the name, and the length again if the first is 1
_NAME = re.compile(rb"[\w ]{4}")
_EDITS = (struct.Struct(">Iii"), struct.Struct(">Qqi"))  # by version: length, start and rate
_MOST_EDITS = 64


def check_fragments(file: File) -> None:
    """Raise if the chain of fragments breaks. FFmpeg takes such a place for the file's end."""
    size, end, is_fragmented = file.seek(0, io.SEEK_END), 0, False
    for name, (_, end) in _boxes(file, (0, size)):  # noqa: B007
        if name == b"mfra":  # the index, which comes last
            return
        is_fragmented = is_fragmented or name == b"moof"
    if is_fragmented and end != size:
        raise ValueError(f"it is cut short or damaged, near byte {min(end, size):,}")


def is_spliced(file: File) -> bool:
    """Whether a video's edit list joins several stretches. FFmpeg seeks wrongly in those."""
    movie = next(_find(file, (0, file.seek(0, io.SEEK_END)), b"moov"), (0, 0))
    for track in _find(file, movie, b"trak"):
        handlers = (_body(file, span, 12)[8:] for span in _find(file, track, b"mdia", b"hdlr"))
        if b"vide" not in handlers:
            continue
        for span in _find(file, track, b"edts", b"elst"):
            body = _body(file, span, 8 + _MOST_EDITS * _EDITS[1].size)
            edit = _EDITS[body.startswith(b"\1")]
            places = range(8, len(body) - edit.size + 1, edit.size)
            # An edit that starts at -1 is a pause.
            if sum(edit.unpack_from(body, at)[1] >= 0 for at in places) > 1:
                return True
    return False


def _boxes(file: File, span: Span) -> Iterator[tuple[bytes, Span]]:
    """Yield the name and the body's span of each box in `span`, up to bytes that are no box."""
    at, end = span
    while at < end:
        file.seek(at)
        length, name, long_length = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        header, length = (16, long_length) if length == 1 else (8, length or end - at)
        if length < header or not _NAME.match(name):
            return
        yield name, (at + header, at + length)
        at += length


def _find(file: File, span: Span, name: bytes, *inner: bytes) -> Iterator[Span]:
    """Yield the bodies of the boxes at this path of names."""
    for each, body in _boxes(file, span):
        if each == name:
            yield from _find(file, body, *inner) if inner else [body]


def _body(file: File, span: Span, most: int) -> bytes:
    file.seek(span[0])
    return file.read(min(span[1] - span[0], most))
