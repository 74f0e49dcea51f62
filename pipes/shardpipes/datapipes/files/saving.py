"""Saving items as files, which appear only when they are whole."""

import os
import reprlib
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import Any

from shardpipes import checks
from shardpipes.datapipes.files.handles import Item, pair
from shardpipes.datapipes.files.streams import byte_chunks
from shardpipes.storage.filesystems import connect
from shardpipes.storage.urls import is_url, redacted

# The prefix of our unfinished files, locks and records. The listers skip such files.
HELPER_PREFIX = ".shardpipes-"
WRITING_MODES = ("w", "wt", "wb")


def helper_file(beside: Path, suffix: str, owner: str = "") -> Path:
    """Return the path of a hidden helper file in the folder of `beside`.

    The name is a hash, so it is short however long the name of `beside` is.
    """
    key = blake2b(os.fsencode(f"{owner}/{beside.name}"), digest_size=12).hexdigest()
    return beside.parent / f"{HELPER_PREFIX}{key}{suffix}"


@contextmanager
def staged(path: str, content: Any, owner: str) -> Iterator[Path]:
    """Write `content` to a temporary file, and rename it to `path` unless the block raises.

    Only one process at a time may use a given `owner`. It overwrites what a killed process with
    that `owner` left behind.
    """
    temporary = helper_file(Path(path), ".part", owner)
    temporary.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary.open("wb") as out:
            out.writelines(byte_chunks(content))
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def path_from(filepath_fn: Callable[[Any], Any] | None, metadata: Any) -> str:
    """Return `filepath_fn(metadata)` as a str, or without a function, the metadata itself."""
    path = metadata if filepath_fn is None else filepath_fn(metadata)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"filepath_fn must give one path for each item, not {reprlib.repr(path)}")
    return str(os.fspath(path))


def local(path: str) -> str:
    """Return the path, or raise if it is a URL."""
    if is_url(path):
        raise ValueError(f"{redacted(path)} is not a local path; give a filepath_fn that makes one")
    return path


@dataclass(frozen=True)
class Save:
    """A function that saves `(metadata, content)` and returns the path.

    The path may be a URL only if `options`, the file system's options, is not None.
    """

    mode: str
    filepath_fn: Callable[[Any], Any] | None
    options: Mapping[str, Any] | None = field(default=None, repr=False)
    for_open: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        checks.choice("mode", self.mode, (*WRITING_MODES, "a", "at", "ab"))
        if self.filepath_fn is not None:
            checks.function("filepath_fn", self.filepath_fn)

    def __call__(self, item: Item) -> str:
        metadata, content = pair(item)
        target = path = path_from(self.filepath_fn, metadata)
        if self.options is not None:
            target = path.removeprefix("file://")
            if is_url(target) or self.for_open:
                self._through_fsspec(path if is_url(path) else f"file://{path}", content)
                return path
        if self.mode in WRITING_MODES:
            with staged(local(target), content, secrets.token_hex()):
                return path
        Path(local(target)).parent.mkdir(parents=True, exist_ok=True)
        with open(target, "ab") as out:
            out.write(b"".join(byte_chunks(content)))
        return path

    def _through_fsspec(self, url: str, content: Any) -> None:
        # Read everything first. If reading failed midway, the store would keep a partial file.
        data = b"".join(byte_chunks(content))
        system, path = connect(url, self.options or {})
        as_text = "b" not in self.mode
        with system.open(path, self.mode[0] + "bt"[as_text], **self.for_open or {}) as out:
            out.write(data.decode() if as_text else data)
