"""Remote record files that are small enough to be downloaded whole, and indexed as local ones."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shardpipes.errors import explaining_full_disk
from shardpipes.index.cached import CachedOffsets
from shardpipes.index.offsets import Offsets
from shardpipes.order.keys import derive
from shardpipes.sources.files.source import Files
from shardpipes.storage.cache import build_once, cache_root
from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import File
from shardpipes.storage.store import Store

_THREADS = 8


@dataclass(frozen=True, eq=False)
class DownloadedFiles(Files):
    """Remote files that are read from copies, which each machine downloads once, at first use.

    The copies are not in the cache of downloads, whose files may be evicted under their index.
    """

    @cached_property
    def _offsets(self) -> Offsets:
        files, copies = self.data.files, list[File]()
        total = sum(file.size for file in files)
        bar = tqdm(
            desc="downloading", total=total, unit="B", unit_scale=True, disable=None, delay=1
        )
        with bar, explaining_full_disk(cache_root(), "Move the cache with SHARDPIPES_CACHE."):
            for path in in_threads(lambda file: _copy(file, bar), files, _THREADS, len(files)):
                copies.append(File.from_status(str(path), path.stat()))
        return CachedOffsets.of(replace(self.data, files=tuple(copies)))

    def __getstate__(self) -> dict[str, Any]:
        # The machine that unpickles this may not have the copies yet.
        return {name: value for name, value in vars(self).items() if name != "_offsets"}


def _copy(file: File, bar: Any) -> Path:
    """Return the path of a file's copy. It is the same in all commits that leave the file alone."""
    repository = file.url.partition("@")[0]
    folder = f"{derive(ascii((repository, file.version or file.url, file.size))):016x}"

    def download(partial: Path) -> None:
        with Store(cache_limit=0).open(file) as remote, partial.open("wb") as out:
            while data := remote.read(1 << 20):
                bar.update(out.write(data))

    return build_once(cache_root() / "datasets" / "hub" / folder / file.name, download)
