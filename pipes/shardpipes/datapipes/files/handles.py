"""`LazyFile`, the file in a `(path, file)` item, and helpers to open and check such items."""

import bz2
import gzip
import io
import lzma
import reprlib
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, BinaryIO, TypeAlias

from shardpipes import checks
from shardpipes.errors import DataError
from shardpipes.formats.base import Malformed
from shardpipes.storage.compression import damage_errors
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store
from shardpipes.storage.urls import redacted

Item: TypeAlias = tuple[str, Any]


class LazyFile:
    """A file object that opens only when used, so that items can be buffered and pickled.

    `stored()` opens a fresh stream of the bytes. `unpacked` means that those are decompressed
    already, whatever the path's suffix says. `newline` is as for the builtin `open`.
    """

    def __init__(
        self,
        stored: Callable[[], BinaryIO],
        encoding: str | None = None,
        unpacked: bool = False,
        newline: str | None = None,
    ) -> None:
        self.stored, self.text_encoding = stored, encoding
        self.unpacked, self.newline = unpacked, newline

    @classmethod
    def of(cls, file: Any) -> "LazyFile":
        """Return a `LazyFile` as it is, and wrap bytes or the whole content of another stream."""
        if isinstance(file, LazyFile):
            return file
        if not (isinstance(file, bytes) or hasattr(file, "read")):
            raise TypeError(f"expected a file or bytes after the path, not {reprlib.repr(file)}")
        content = file if isinstance(file, bytes) else file.read()
        if isinstance(content, str):
            return cls(partial(io.BytesIO, content.encode()), "utf-8", True, "")
        inner = getattr(file, "file_obj", file)  # unwraps torch's StreamWrapper
        unpacked = isinstance(inner, gzip.GzipFile | bz2.BZ2File | lzma.LZMAFile)
        return cls(partial(io.BytesIO, content), None, unpacked)

    @cached_property
    def _stream(self) -> Any:
        if self.text_encoding is None:
            return self.stored()
        encoding = "utf-8-sig" if self.text_encoding == "utf-8" else self.text_encoding
        return io.TextIOWrapper(self.stored(), encoding, newline=self.newline)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stream, name)

    def __iter__(self) -> Iterator[Any]:
        # This keeps the file alive and so open. `yield from` would close it after a `break`.
        for line in self._stream:  # noqa: UP028
            yield line

    def __next__(self) -> Any:
        return next(self._stream)

    def __enter__(self) -> "LazyFile":
        return self

    def __exit__(self, *error: object) -> None:
        self.__del__()

    def __del__(self) -> None:
        if "_stream" in vars(self):
            self._stream.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stored, self.text_encoding, self.unpacked, self.newline)


def pair(item: Any) -> Item:
    """Return an item's path and content, or raise TypeError if it is not such a pair."""
    if not (isinstance(item, tuple | list) and len(item) > 1):
        raise TypeError(f"expected (path, content), as open_files yields, not {reprlib.repr(item)}")
    return item[0], item[1]


def file_of(item: Any) -> tuple[str, LazyFile]:
    """Return an item's path, and its content as a `LazyFile`."""
    path, file = pair(item)
    return path, LazyFile.of(file)


@contextmanager
def naming(path: str, *others: type[Exception]) -> Iterator[None]:
    """Turn what a damaged file raises into a `DataError` with its path."""
    try:
        yield
    except Exception as error:
        damage = ValueError, Malformed, zipfile.BadZipFile, *others, *damage_errors()
        if isinstance(error, DataError) or not isinstance(error, damage):
            raise
        raise DataError(f"{redacted(str(path))} can't be read: {error}") from error


def text_encoding(mode: str, encoding: str | None) -> str | None:
    """Check `mode`, and return the encoding to read with, or None for a binary mode."""
    binary = "b" in checks.choice("mode", mode, ("r", "t", "rt", "b", "rb"))
    if binary and encoding is not None:
        raise ValueError(f"encoding={encoding!r} has no meaning in mode {mode!r}; omit it")
    return None if binary else encoding or "utf-8"


def opener(
    mode: str, encoding: str | None, options: Mapping[str, Any] | None = None
) -> Callable[[Any], tuple[str, LazyFile]]:
    """Return the function that turns a path into `(path, LazyFile)`."""
    return partial(open_lazily, text_encoding(mode, encoding), Store(options))


def open_lazily(encoding: str | None, store: Store, path: Any) -> tuple[str, LazyFile]:
    return str(path), LazyFile(partial(_open, store, path), encoding)


def _open(store: Store, path: Any) -> BinaryIO:
    files = expand(path, storage_options=store.storage_options)
    if len(files) > 1:
        raise ValueError(
            f"open_files takes one file for each item, but an item matches {len(files)}"
        )
    return store.open(files[0])
