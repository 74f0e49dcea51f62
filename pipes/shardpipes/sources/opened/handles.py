"""What stands in for an open file in a `(path, file)` item."""

import io
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import IO, Any, BinaryIO

from shardpipes import checks
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store


class LazyFile:
    """Acts as a file, but opens only when used, so that items can be buffered and pickled."""

    def __init__(self, opener: Callable[[], BinaryIO], encoding: str | None = None) -> None:
        self._opener = opener
        self.text_encoding = encoding

    @classmethod
    def of(cls, file: Any) -> "LazyFile":
        """`file` itself, or one over the content of some other stream or of bytes."""
        if isinstance(file, LazyFile):
            return file
        content = file if isinstance(file, bytes) else file.read()
        if isinstance(content, str):
            return cls(partial(io.BytesIO, content.encode()), "utf-8")
        return cls(partial(io.BytesIO, content))

    def open(self, _: Any = None) -> BinaryIO:
        """The bytes from the start. With this, a `LazyFile` can stand in for a `Store`."""
        return self._opener()

    @cached_property
    def _stream(self) -> IO[Any]:
        if self.text_encoding is None:
            return self.open()
        encoding = "utf-8-sig" if self.text_encoding == "utf-8" else self.text_encoding
        return io.TextIOWrapper(self.open(), encoding)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stream, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._stream)

    def __enter__(self) -> "LazyFile":
        return self

    def __exit__(self, *error: object) -> None:
        self.__del__()

    def __del__(self) -> None:
        if "_stream" in vars(self):
            self._stream.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyFile, (self._opener, self.text_encoding)


def opener(mode: str, encoding: str | None) -> Callable[[Any], tuple[str, LazyFile]]:
    binary = "b" in checks.choice("mode", mode, ("r", "t", "rt", "b", "rb"))
    if binary and encoding is not None:
        raise ValueError(f"encoding={encoding!r} has no meaning in mode {mode!r}; omit it")
    return partial(open_lazily, None if binary else encoding or "utf-8")


def open_lazily(encoding: str | None, path: Any) -> tuple[str, LazyFile]:
    return str(path), LazyFile(partial(_open, path), encoding)


def _open(path: Any) -> BinaryIO:
    files = expand(path)
    if len(files) > 1:
        raise ValueError(f"open_files takes one file for each item, but one names {len(files)}")
    return Store().open(files[0])
