"""Remote record files that are small enough to be downloaded whole, and indexed as local ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

from shardpipes.errors import explaining_full_disk
from shardpipes.index.cached import CachedOffsets
from shardpipes.index.offsets import Offsets
from shardpipes.order.keys import derive
from shardpipes.sources.files.source import Files
from shardpipes.storage import progress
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

    @cached_property
    def _offsets(self) -> Offsets:
        files = self.data.files
        with (
            progress.showing("downloading", "B", sum(file.size for file in files)),
            explaining_full_disk(cache_root(), _REMEDY),
        ):
            paths = in_threads(partial(_copy, opener(files)), files, _THREADS, len(files))
            copies = [File.from_status(str(path), path.stat()) for path in paths]
        return CachedOffsets.of(replace(self.data, files=tuple(copies)))

    def __getstate__(self) -> dict[str, Any]:
        # The machine that unpickles this may not have the copies yet.
        return {name: value for name, value in vars(self).items() if name != "_offsets"}


def local_copy(file: File) -> Path:
    """Return the path of this machine's copy of a remote file, which the first caller downloads."""
    with explaining_full_disk(cache_root(), _REMEDY):
        return _copy(opener([file]), file)


def _copy(open_remote: Callable[[File], BinaryIO], file: File) -> Path:
    """Return the path of a file's copy. It is the same in all commits that leave the file alone."""
    repository = file.url.partition("@")[0]
    folder = f"{derive(ascii((repository, file.version or file.url, file.size))):016x}"

    def download(target: Path) -> None:
        with open_remote(file) as remote, target.open("wb") as out:
            while data := remote.read(1 << 20):
                progress.advance(out.write(data))

    return build_once(cache_root() / "datasets" / "hub" / folder / file.name, download)
