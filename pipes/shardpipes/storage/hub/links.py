"""The signed URLs of large files. One resolve request gives one, which serves until it expires.

A link holds no token, but lets anyone read its file for a while. So only its owner may read the
record, and old records are deleted.
"""

import getpass
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardpipes.storage.hub import records

_KEPT_SECONDS = 24 * 3600


def shared_link(key: tuple[str, ...], expired: str | None, resolve: Callable[[], str]) -> str:
    """Return the link that the job's processes share for a file, unless that is `expired`."""
    name = records.digest(*key)
    path = _folder() / name
    if (link := records.read(path, str)) not in (None, expired):
        return str(link)
    # The files share a few locks, as each lock leaves a file behind.
    with records.locked(path.with_name(name[:2])):
        if (link := records.read(path, str)) not in (None, expired):
            return str(link)
        link = records.from_job(records.path_for("links", name, expired), str, resolve)
        if link == expired:
            link = resolve()
        _delete_old(path.parent)
        records.write(path, link, 0o600)
    return link


def known_link(key: tuple[str, ...]) -> str | None:
    """Return a file's link if one is stored."""
    return records.read(_folder() / records.digest(*key), str)


def _folder() -> Path:
    return records.path_for("links", os.getuid() if hasattr(os, "getuid") else getpass.getuser())


@cache
def _delete_old(folder: Path) -> None:
    with suppress(OSError):
        for entry in os.scandir(folder):
            with suppress(OSError):
                if entry.name[0] != "." and entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    os.unlink(entry.path)
