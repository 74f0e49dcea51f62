"""Deleting downloads, to keep within `cache_limit` and to leave room on the disk.

The least recently used go first. A file's modification time records when it was last opened. A
prefetched file that is still unread has a time in the future, so that it is evicted last.
"""

import errno
import os
import re
import shutil
import time
from contextlib import nullcontext, suppress
from math import inf
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from shardpipes.storage.cache import lock_for, writer_slot

_UNREAD_SECONDS = 3600
# The downloads leave free a tenth of the room that they could fill, but at most this much.
_MAX_MARGIN_BYTES = 10 << 30
# How often a download looks at the disk's free room, which other writers use up too.
ROOM_CHECK_BYTES = 32 << 20
# Only a scan sees the other running downloads, so without one there must be room for this many.
_DOWNLOADS_AT_ONCE = 32
# The name of a complete or a partial file, with its name and its size when complete.
_NAME = re.compile(r"\.?([0-9a-f]+-(\d+))(?:\.[\w.]*part)?")

_margins: dict[Path, float] = {}  # for each folder, as of this process's last scan


class _Entry(NamedTuple):
    """A complete or a partial file in the cache."""

    path: Path
    used: float
    size: int  # when complete
    on_disk: int


def mark_used(path: Path, *, unread: bool = False) -> None:
    """Record that `path` was just used, or, if `unread`, that it was prefetched."""
    when = time.time() + _UNREAD_SECONDS * unread
    # The file may have been evicted, or belong to another user.
    with suppress(FileNotFoundError, PermissionError):
        os.utime(path, (when, when))


def make_room(partial: Path, size: int, missing: int, limit: int | None, *, ahead: bool) -> bool:
    """Evict files for a download of `size` bytes, and return whether to fetch the `missing` ones.

    A prefetch (`ahead`) never evicts unread files, and is refused if it does not fit. A download
    that a reader needs may exceed the limit and use the margin. If the disk can't hold it even so,
    this raises `OSError`.
    """
    folder = partial.parent
    # A scan frees the whole margin, and the next comes when half of that is used up.
    needed = missing + _DOWNLOADS_AT_ONCE * min(missing, ROOM_CHECK_BYTES)
    if not limit and _free_bytes(folder) - needed >= _margins.get(folder, _MAX_MARGIN_BYTES) / 2:
        return True
    with writer_slot(folder / "eviction"):
        others, now = _entries(partial), time.time()
        room = _free_bytes(folder) + sum(entry.on_disk for entry in others) + size - missing
        margin = _margins[folder] = min(room / 10, _MAX_MARGIN_BYTES)
        # The running downloads count with the size that they will have.
        total = sum(entry.size for entry in others) + size
        bound = min(room - margin, limit or inf)
        # Read files go first, oldest first. Unread files follow, newest first, as the file that was
        # prefetched last is needed last.
        others.sort(key=lambda entry: (entry.used > now, -abs(entry.used - now)))
        if ahead:
            others = [entry for entry in others if entry.used <= now]
        allowed = bound if ahead else room
        if total - sum(entry.size for entry in others) <= allowed:
            for entry in others:
                if total > bound and _evict(entry.path):
                    total -= entry.size
        if total <= allowed:
            partial.touch()
        elif not ahead:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return total <= allowed


def _evict(path: Path) -> bool:
    """Delete a file, unless it is being downloaded. A reader that has it open can read on."""
    with suppress(Timeout, PermissionError):
        name = path.name.removeprefix(".").removesuffix(".part")
        with nullcontext() if name == path.name else lock_for(path.with_name(name), wait=False):
            path.unlink(missing_ok=True)
        return True
    return False


def _free_bytes(folder: Path) -> float:
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else inf  # some FUSE file systems give no sizes


def _entries(partial: Path) -> list[_Entry]:
    """Return the other downloads in the folder of `partial`."""
    entries = []
    for found in os.scandir(partial.parent):
        if found.name != partial.name and (match := _NAME.fullmatch(found.name)):
            size = int(match[2])
            try:
                status = found.stat()
                entries.append(_Entry(Path(found.path), status.st_mtime, size, status.st_size))
            except FileNotFoundError:  # its download has just ended, and renamed it
                entries.append(_Entry(partial.with_name(match[1]), time.time(), size, size))
    return list({entry.path: entry for entry in entries}.values())
