"""Keeping the transferred files under a limit.

A file's modification time is when it was last opened. One that was fetched ahead and is still
unread carries a time in the future, so that it goes last.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from shardpipes.storage.cache import lock_for, partial_for

_AWAITED_SECONDS = 3600


def stamp(path: Path, *, awaited: bool = False) -> None:
    when = time.time() + _AWAITED_SECONDS * awaited
    # It may be evicted by now, or another user's.
    with suppress(FileNotFoundError, PermissionError):
        os.utime(path, (when, when))


def reserve(target: Path, limit: int, *, ahead: bool) -> bool:
    """Make room for `target`, whose name ends in its size, and return whether to transfer it.

    A transfer ahead of need gives way to unread files; one that is needed always goes on.
    """
    with lock_for(target.with_name("eviction")):
        now = time.time()
        # Of the unread files, the one fetched last is needed last.
        others = sorted(_entries(target), key=lambda entry: (entry[0] > now, -abs(entry[0] - now)))
        excess = sum(_size(path) for _, path in others) + _size(target) - limit
        if ahead:
            others = [(used, path) for used, path in others if used <= now]
            if sum(_size(path) for _, path in others) < excess:
                return False
        for _, path in others:
            if excess <= 0:
                break
            # A transfer in progress holds its lock. A reader keeps its open file.
            with suppress(Timeout, PermissionError), lock_for(path, wait=False):
                path.unlink(missing_ok=True)
                partial_for(path).unlink(missing_ok=True)
                excess -= _size(path)
        if ahead and excess > 0:
            return False
        partial_for(target).touch()
    return True


def _size(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _entries(target: Path) -> list[tuple[float, Path]]:
    """The other files and partial files, each under its final name, with its time."""
    times = {}
    for entry in os.scandir(target.parent):
        name = entry.name.removeprefix(".").removesuffix(".part")
        if name != target.name and name.partition("-")[2].isdecimal():
            try:
                times[name] = entry.stat().st_mtime
            except FileNotFoundError:
                times[name] = time.time()  # renamed just now, as its transfer ended
    return [(used, target.with_name(name)) for name, used in times.items()]
