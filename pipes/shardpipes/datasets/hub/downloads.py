"""Remote record files that are small enough to be downloaded whole, and indexed as local ones."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

from shardpipes.errors import explaining_full_disk
from shardpipes.index.cached import CachedOffsets
from shardpipes.index.offsets import Offsets
from shardpipes.order.keys import derive
from shardpipes.sources.files.source import Files
from shardpipes.storage import old_copies, progress
from shardpipes.storage.cache import build_once, cache_root
from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import File
from shardpipes.storage.hub.copies import opener

_THREADS = 8
_REMEDY = "Move the cache with SHARDPIPES_CACHE."


@dataclass(frozen=True, eq=False)
class DownloadedFiles(Files):
    """Remote files that are read from copies, which each machine downloads once, at first use.

    The copies are not in the cache of downloads, whose files may be evicted under their index.
    """

    split: tuple[str, ...] = field(kw_only=True)  # the names of the data set, config and split

    @cached_property
    def _offsets(self) -> Offsets:
        files, folder = self.data.files, _folder() / f"{derive(ascii(self.split)):016x}"
        old_copies.keep_copies(files)
        with (
            progress.showing("downloading", "B", sum(file.size for file in files)),
            explaining_full_disk(cache_root(), _REMEDY),
        ):
            paths = in_threads(partial(_copy, opener(files), folder), files, _THREADS, len(files))
            copies = [File.from_status(str(path), path.stat()) for path in paths]
        with suppress(OSError):  # The cache may belong to another user.
            _delete_old(folder, set(map(old_copies.version_name, files)))
        return CachedOffsets.of(replace(self.data, files=tuple(copies)))

    def __getstate__(self) -> dict[str, Any]:
        # The machine that unpickles this may not have the copies yet.
        return {name: value for name, value in vars(self).items() if name != "_offsets"}


def local_copy(file: File) -> Path:
    """Return the path of this machine's copy of a remote file, which the first caller downloads."""
    with explaining_full_disk(cache_root(), _REMEDY):
        return _copy(opener([file]), _folder(), file)


def _folder() -> Path:
    return cache_root() / "datasets" / "hub"


def _delete_old(folder: Path, current: set[str]) -> None:
    """Delete a split's copies, except those in use, and those that were used last before them.

    A resumed job may count the latest commit before it goes back to its own, so it needs both.
    """
    others = {
        path: path.stat().st_mtime_ns for path in folder.iterdir() if path.name not in current
    }
    now, latest = time.time_ns(), max(others.values(), default=0)
    for name in current:
        os.utime(folder / name, ns=(now, now))
    if old := [path for path, used in others.items() if used < latest]:
        kept = old_copies.kept_versions()
        for path in old:
            if path.name not in kept:
                shutil.rmtree(path, ignore_errors=True)


def _copy(open_remote: Callable[[File], BinaryIO], folder: Path, file: File) -> Path:
    """Return the path of a file's copy. It is the same in all commits that leave the file alone."""

    def download(target: Path) -> None:
        with open_remote(file) as remote, target.open("wb") as out:
            while data := remote.read(1 << 20):
                progress.advance(out.write(data))

    return build_once(folder / old_copies.version_name(file) / file.name, download)
