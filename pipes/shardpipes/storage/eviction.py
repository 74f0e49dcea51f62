"""Deleting downloads, to keep within `cache_limit`, to leave room on the disk, or when outdated.

The least recently used go first. A file's modification time records when it was last opened. A
prefetched file that is still unread has a time in the future, so that it is evicted last.
"""

import os
import re
import shutil
import time
from contextlib import nullcontext, suppress
from hashlib import sha256
from math import inf
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from shardpipes.storage.cache import lock_for, writer_slot
from shardpipes.storage.files import File

_UNREAD_SECONDS = 3600
# The downloads leave free a tenth of the room that they could fill, but at most this much.
_MAX_MARGIN_BYTES = 10 << 30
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
    that a reader needs is always allowed.
    """
    folder = partial.parent
    # A scan frees the whole margin, and the next comes when half of that is used up.
    if not limit and _free_bytes(folder) - missing >= _margins.get(folder, _MAX_MARGIN_BYTES) / 2:
        return True
    with writer_slot(folder / "eviction"):
        others, now, free = _entries(partial), time.time(), _free_bytes(folder)
        room = free + sum(entry.on_disk for entry in others)
        margin = _margins[folder] = min(room / 10, _MAX_MARGIN_BYTES)
        over_limit = sum(entry.size for entry in others) + size - (limit or inf)
        over_disk = margin + missing - free
        # Read files go first, oldest first. Unread files follow, newest first, as the file that was
        # prefetched last is needed last.
        others.sort(key=lambda entry: (entry.used > now, -abs(entry.used - now)))
        if ahead:
            others = [entry for entry in others if entry.used <= now]
            if sum(entry.size for entry in others) < max(over_limit, over_disk):
                return False
        for entry in others:
            if max(over_limit, over_disk) <= 0:
                break
            if _evict(entry.path):
                over_limit, over_disk = over_limit - entry.size, over_disk - entry.on_disk
        if ahead and max(over_limit, over_disk) > 0:
            return False
        partial.touch()
    return True


def evict_other_versions(file: File, target: Path) -> None:
    """Record that `target` holds bytes of `file`, and delete what is cached of other versions.

    Call it only after a download, which shows that this version is the server's.
    """
    record = target.with_name(f".{_digest(file.url)}.copies")
    version = _digest((file.size, file.version.strip('"')))
    with suppress(OSError):  # the record may belong to another user
        text = record.read_text() if record.exists() else ""
        if text and not text.startswith(version):
            for other, name in re.findall(r"(\w+) (\w+-\d+)\n", text):
                if other != version and name != target.name:
                    _evict(target.with_name(name))
            record.unlink()
            text = ""
        if target.name not in text:
            with record.open("a") as out:
                out.write(f"{version} {target.name}\n")


def _digest(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:32]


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
