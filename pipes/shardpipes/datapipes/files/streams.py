"""Reading an item's content, whether it is a file, a text or bytes."""

import copy
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from shardpipes.datapipes.files.handles import Item, LazyFile, pair
from shardpipes.errors import DataError
from shardpipes.formats.base import CHUNK_BYTES

_WHOLE = (str, bytes, bytearray, memoryview)


class BadContent(DataError, RuntimeError):
    """A `DataError` that is also the `RuntimeError` which torchdata's users may catch."""


def _opened(file: Any) -> Any:
    """Return a context manager for the stream.

    A `LazyFile` is read from its start through a copy, because its item may come more than once.
    """
    if not hasattr(file, "read"):
        raise TypeError(f"expected a file after the path, not {reprlib.repr(file)}")
    return copy.copy(file) if isinstance(file, LazyFile) else nullcontext(file)


def read_from_stream(item: Item) -> Item:
    path, file = pair(item)
    with _opened(file) as stream:
        return path, stream.read()


def chunks_from_stream(size: int, item: Item) -> Iterator[Item]:
    path, file = pair(item)
    with _opened(file) as stream:
        while chunk := stream.read(size):
            yield path, chunk


def byte_chunks(content: Any) -> Iterator[bytes]:
    """Yield the bytes of a file, bytes, a str, or an iterable of bytes or strs. Text is UTF-8."""
    if hasattr(content, "read"):
        content = (chunk for _, chunk in chunks_from_stream(CHUNK_BYTES, ("", content)))
    elif isinstance(content, _WHOLE) or not isinstance(content, Iterable):
        content = [content]
    for chunk in content:
        if not isinstance(chunk, _WHOLE):
            raise TypeError(f"expected bytes, a str or a file, not {reprlib.repr(chunk)}")
        yield chunk.encode() if isinstance(chunk, str) else bytes(chunk)
