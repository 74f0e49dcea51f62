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
from shardpipes.storage.urls import is_url, public

# Begins the names of unfinished files, locks and records. The listers pass over them.
OWN_PREFIX = ".shardpipes-"
WRITING_MODES = ("w", "wt", "wb")


def own_file(beside: Path, suffix: str, owner: str = "") -> Path:
    """Its name is short, however long that of `beside` is."""
    key = blake2b(os.fsencode(f"{owner}/{beside.name}"), digest_size=12).hexdigest()
    return beside.parent / f"{OWN_PREFIX}{key}{suffix}"


@contextmanager
def staged(path: str, content: Any, owner: str) -> Iterator[Path]:
    """A file with `content`, which becomes `path` if the block ends well.

    Only one process at a time may be `owner`. It writes over what a killed one has left.
    """
    part = own_file(Path(path), ".part", owner)
    part.parent.mkdir(parents=True, exist_ok=True)
    try:
        with part.open("wb") as out:
            out.writelines(byte_chunks(content))
        yield part
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def path_from(filepath_fn: Callable[[Any], Any] | None, given: Any) -> str:
    path = given if filepath_fn is None else filepath_fn(given)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"filepath_fn must give one path for each item, not {reprlib.repr(path)}")
    return str(os.fspath(path))


def local(path: str) -> str:
    if is_url(path):
        raise ValueError(f"{public(path)} is no local path; give a filepath_fn that makes one")
    return path


@dataclass(frozen=True)
class Save:
    """Saves `(metadata, content)`, and gives the path. With `options`, that may be a URL."""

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
        # Read first: a store would keep what came before a failure.
        data = b"".join(byte_chunks(content))
        system, path = connect(url, self.options or {})
        as_text = "b" not in self.mode
        with system.open(path, self.mode[0] + "bt"[as_text], **self.for_open or {}) as out:
            out.write(data.decode() if as_text else data)
