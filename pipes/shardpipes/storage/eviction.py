"""Keeping the cached downloads under `cache_limit`, by evicting the least recently used.

A file's modification time records when it was last opened. A prefetched file that is still unread
has a time in the future, so that it is evicted last.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from shardpipes.storage.cache import lock_for, partial_for

_UNREAD_SECONDS = 3600


def mark_used(path: Path, *, unread: bool = False) -> None:
    """Record that `path` was just used, or, if `unread`, that it was prefetched."""
    when = time.time() + _UNREAD_SECONDS * unread
    # The file may have been evicted, or belong to another user.
    with suppress(FileNotFoundError, PermissionError):
        os.utime(path, (when, when))


def reserve(target: Path, limit: int, *, ahead: bool) -> bool:
    """Evict files to make room for `target`, and return whether to download it.

    A prefetch (`ahead`) never evicts unread files, and is refused if it does not fit. A download
    that a reader needs is always allowed.
    """
    with lock_for(target.with_name("eviction")):
        now = time.time()
        # Read files go first, oldest first. Unread files follow, newest first, as the file that was
        # prefetched last is needed last.
        others = sorted(_entries(target), key=lambda entry: (entry[0] > now, -abs(entry[0] - now)))
        excess = sum(_size(path) for _, path in others) + _size(target) - limit
        if ahead:
            others = [(used, path) for used, path in others if used <= now]
            if sum(_size(path) for _, path in others) < excess:
                return False
        for _, path in others:
            if excess <= 0:
                break
            # A running download holds its lock, and is skipped. A reader can keep reading a file
            # that is deleted while open.
            with suppress(Timeout, PermissionError), lock_for(path, wait=False):
                path.unlink(missing_ok=True)
                partial_for(path).unlink(missing_ok=True)
                excess -= _size(path)
        if ahead and excess > 0:
            return False
        partial_for(target).touch()
    return True


def _size(path: Path) -> int:
    """Return a cache file's size when complete, which is the end of its name."""
    return int(path.name.rpartition("-")[2])


def _entries(target: Path) -> list[tuple[float, Path]]:
    """Return the time and final path of each complete or partial file other than `target`."""
    times = {}
    for entry in os.scandir(target.parent):
        name = entry.name.removeprefix(".").removesuffix(".part")
        if name != target.name and name.partition("-")[2].isdecimal():
            try:
                times[name] = entry.stat().st_mtime
            except FileNotFoundError:
                times[name] = time.time()  # its download has just ended, and renamed it
    return [(used, target.with_name(name)) for name, used in times.items()]
