"""The Hub's answers, each fetched once: processes share them in the cache, and ranks in the job.

A process takes a record's lock before it asks the job, and never the other way round.
"""

import hashlib
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from shardpipes.storage.cache import cache_root, writer_slot

T = TypeVar("T")

_FORMAT = 1
_locks: dict[tuple[int, int], threading.Lock] = {}  # A forked child does not use its parent's.


class Job:
    """The processes that train together. This one stands for a process that reaches no others."""

    def is_shared(self) -> bool:
        """Whether `once` reaches other ranks."""
        return False

    def once(self, key: str, make: Callable[[], bytes]) -> bytes:
        """Return the job's one value for `key`. The first rank that asks calls `make` for it."""
        return make()


job = Job()  # `runtime/job.py` replaces it, as this layer does not import torch.


def path_for(kind: str, *key: object) -> Path:
    """Return the place in the cache of a record, or of a folder of records."""
    return cache_root() / "hub" / str(_FORMAT) / kind / digest(*key)


def digest(*key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def read(path: Path, kind: type[T]) -> T | None:
    """Return the record at `path`, or None if it is missing or damaged."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    return None


def write(path: Path, value: object, mode: int = 0o666) -> None:
    """Store a record, if the cache can be written. Without it, the Hub is only asked more often."""
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, mode), "wb") as out:
            out.write(msgspec.json.encode(value))
        partial.replace(path)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other threads, and the processes that share the cache, from fetching a record too."""
    with ExitStack() as stack:
        stack.enter_context(_locks.setdefault((os.getpid(), hash(path)), threading.Lock()))
        with suppress(OSError):
            stack.enter_context(writer_slot(path))
        yield


def from_job(path: Path, kind: type[T], make: Callable[[], Any]) -> T:
    """Return the job's value for the record at `path`, which only one of its ranks makes."""
    key = "/".join(path.relative_to(cache_root()).parts)
    return msgspec.json.decode(job.once(key, lambda: msgspec.json.encode(make())), type=kind)


def fetched_once(path: Path, kind: type[T], make: Callable[[], T]) -> T:
    """Return a record that never changes: from the cache, from another rank, or from `make`."""
    if (value := read(path, kind)) is None:
        with locked(path):
            if (value := read(path, kind)) is None:
                write(path, value := from_job(path, kind, make))
    return value
