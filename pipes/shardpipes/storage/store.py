"""Opening listed files, the remote ones through the disk cache."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from shardpipes import checks
from shardpipes.errors import DataError
from shardpipes.storage import background, eviction
from shardpipes.storage.cache import cache_root, lock_for, partial_for
from shardpipes.storage.files import File
from shardpipes.storage.ranges import Ranges
from shardpipes.storage.transfer import transfer


@dataclass(frozen=True)
class Store:
    """How to reach remote files, and how many bytes of them the cache may hold."""

    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)
    cache_limit: int | None = None

    def __post_init__(self) -> None:
        options = self.storage_options
        if options is not None:
            if not isinstance(options, Mapping):
                raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
            object.__setattr__(self, "storage_options", dict(options))
        limit = checks.optional_integer("cache_limit, in bytes,", self.cache_limit)
        object.__setattr__(self, "cache_limit", limit)

    def open(self, file: File) -> BinaryIO:
        """The file's bytes as stored. A remote file is transferred first, once per machine."""
        if not file.remote:
            try:
                return open(file.url, "rb")
            except OSError as error:
                raise DataError(f"can't read {file}: {error.strerror}") from None
        target = _cached_path(file)
        if stream := _open_whole(target, file.size):
            return stream
        with lock_for(target):
            if not _is_whole(target, file.size):
                self._transfer(file, target, ahead=False)
            # Under the lock, so that it can't be evicted before it is open.
            eviction.stamp(target)
            return target.open("rb")

    def open_ranges(self, file: File) -> BinaryIO:
        """As `open`, but of a file that is not cached only what is read is transferred."""
        if not file.remote:
            return self.open(file)
        cached = _open_whole(_cached_path(file), file.size)
        return cached or cast(BinaryIO, Ranges(file, self.storage_options or {}))

    def prefetch(self, files: Iterable[File]) -> None:
        """Start to transfer these files, in order, as far as they fit in the cache."""
        total = 0
        for file in filter(lambda file: file.remote, files):
            total += file.size
            if self.cache_limit and total > self.cache_limit:
                return
            if not _is_whole(target := _cached_path(file), file.size):
                background.submit(target, partial(self._fetch_ahead, file, target))

    def _fetch_ahead(self, file: File, target: Path) -> None:
        # If the lock is taken, someone else is at it, and this thread can start on the next file.
        with lock_for(target, wait=False):
            if not _is_whole(target, file.size):
                self._transfer(file, target, ahead=True)

    def _transfer(self, file: File, target: Path, *, ahead: bool) -> None:
        if self.cache_limit and not eviction.reserve(target, self.cache_limit, ahead=ahead):
            return
        unfinished = partial_for(target)
        if not file.version:
            # Nothing says that what a killed process left is of the same content.
            unfinished.write_bytes(b"")
        transfer(file.url, unfinished, self.storage_options or {}, file.size, file.version)
        eviction.stamp(unfinished, awaited=ahead)
        unfinished.replace(target)


def _cached_path(file: File) -> Path:
    identity = hashlib.sha256(ascii((file.url, file.version)).encode()).hexdigest()
    return cache_root() / "remote" / f"{identity[:40]}-{file.size}"


def _is_whole(path: Path, size: int) -> bool:
    try:
        return path.stat().st_size == size
    except FileNotFoundError:
        return False


def _open_whole(path: Path, size: int) -> BinaryIO | None:
    with suppress(FileNotFoundError):
        stream = path.open("rb")
        if os.fstat(stream.fileno()).st_size == size:
            eviction.stamp(path)
            return stream
        stream.close()
    return None
