"""How the workers of a stock loader learn which epoch a pass is.

The process that owns the loader counts. A new worker inherits the announcement; a persistent one
reads it from a small file that only the owner writes.
"""

import os
import struct
import tempfile
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NamedTuple

_ENTRY = struct.Struct("<qq?")
_BY_NAME = -1  # in place of a loader's seed, which is never negative


class EpochMessage(NamedTuple):
    loader_seed: int
    epoch: int
    # Whether that seed decides the order of a pipe that has none.
    seeds_order: bool


class EpochChannel:
    def __init__(self) -> None:
        self._latest: EpochMessage | None = None
        # Whether the next iterator of this process is the loader's.
        self._due = False
        self._journal: Path | None = None
        self._owner = os.getpid()
        self._names_seen = 0

    def name(self, epoch: int) -> None:
        self._write(EpochMessage(_BY_NAME, epoch, False))
        self._names_seen += 1

    def new_name(self) -> int | None:
        """In a worker, the epoch that the owner has named since the last call."""
        names = [entry.epoch for entry in self._read() if entry.loader_seed == _BY_NAME]
        unseen, self._names_seen = names[self._names_seen :], max(len(names), self._names_seen)
        return unseen[-1] if unseen else None

    def announce(self, message: EpochMessage, *, to_workers: bool) -> None:
        """A loader of this process starts a pass."""
        self._latest, self._due = message, not to_workers
        self._write(message)

    def withdraw(self) -> None:
        """The workers have started, and have their copy."""
        self._latest = None

    def join(self, loader_seed: int, *, persistent: bool) -> bool:
        """In a worker, take up the pass that its loader announced under this seed."""
        if self._owner == os.getpid():
            return False
        known = self._read() if persistent else [self._latest] if self._latest else []
        for entry in reversed(known):
            if entry.loader_seed == loader_seed:
                self._latest, self._due = entry, True
                return True
        return False

    def take(self) -> EpochMessage | None:
        due, self._due = self._due, False
        return self._latest if due else None

    def _write(self, entry: EpochMessage) -> None:
        if self._journal is None or self._owner != os.getpid():
            descriptor, name = tempfile.mkstemp(prefix="shardpipes-epochs-")
            os.close(descriptor)
            self._journal, self._owner, self._names_seen = Path(name), os.getpid(), 0
            weakref.finalize(self, _remove, self._journal, self._owner)
        with self._journal.open("ab") as file:
            file.write(_ENTRY.pack(*entry))

    def _read(self) -> list[EpochMessage]:
        data = self._journal.read_bytes() if self._journal else b""
        whole = data[: len(data) - len(data) % _ENTRY.size]
        return [EpochMessage(*fields) for fields in _ENTRY.iter_unpack(whole)]

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            return self.__dict__
        return self.__dict__ | {"_journal": None, "_latest": None, "_due": False}


def _remove(journal: Path, owner: int) -> None:
    if os.getpid() == owner:
        journal.unlink(missing_ok=True)
