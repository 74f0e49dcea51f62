"""Opening files that every machine of a job copies whole, for one resolve request in all."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import BinaryIO

from shardpipes.storage.files import File, HubFile
from shardpipes.storage.hub import records
from shardpipes.storage.hub.reading import HubObject
from shardpipes.storage.store import Store

_FEW_FILES = 20  # So few are no burden on the quota, even for a hundred machines.
_MOST_SHARED_BYTES = 256 << 20  # They stay in the memory of the job's store.


def opener(files: Sequence[File]) -> Callable[[File], BinaryIO]:
    """Return a function that streams one of `files`, and caches nothing.

    Ranks share a large file's link. A small one has none, so they share its bytes.
    """
    if len(files) <= _FEW_FILES or not records.job.is_shared():
        return Store(cache_limit=0).open
    small = sum(file.size for file in files if isinstance(file, HubFile) and not file.is_large)
    return partial(_open, shares_bytes=small <= _MOST_SHARED_BYTES)


def _open(file: File, *, shares_bytes: bool) -> BinaryIO:
    store = Store(cache_limit=0)
    if isinstance(file, HubFile) and file.is_large:
        HubObject(file.url, {}, file).share_link()
    elif isinstance(file, HubFile) and shares_bytes:
        read = partial(store.fetch, file, 0, file.size)
        return io.BytesIO(records.job.once(f"hub/files/{file.version}", read))
    return store.open(file)
