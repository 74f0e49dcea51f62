"""Which epoch a pass is.

The process that owns the loader counts. A new worker inherits the count; a persistent one reads
it from a small file that only the owner writes.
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


class Pass(NamedTuple):
    loader_seed: int
    epoch: int
    named: bool


class Epochs:
    def __init__(self, named: int | None = None) -> None:
        self.named = named
        self.direct = self._next_of_loader = named or 0
        self._announced: Pass | None = None
        self._armed = False
        self._journal: Path | None = None
        self._owner = os.getpid()
        self.names = 0  # calls of `name`
        self._names_seen = 0

    def name(self, epoch: int) -> None:
        self.named = self.direct = self._next_of_loader = epoch
        self._write(Pass(_BY_NAME, epoch, True))
        self.names += 1
        self._names_seen += 1

    def announce(self, loader_seed: int) -> None:
        """A loader of this process starts a pass."""
        self._announced = Pass(loader_seed, self._next_of_loader, self.named is not None)
        self._next_of_loader += 1
        self._write(self._announced)

    def withdraw(self) -> None:
        """The workers have started, and have their copy of the announcement."""
        self._announced = None

    def join(self, loader_seed: int, *, persistent: bool) -> bool:
        """In a worker, take up the pass that its loader announced under this seed."""
        if self._owner == os.getpid():
            return False
        known = self._read() if persistent else [self._announced] if self._announced else []
        for entry in reversed(known):
            if entry.loader_seed == loader_seed:
                self._announced, self._armed = entry, True
                return True
        return False

    def arm(self) -> None:
        """The next iterator of this process is the loader's."""
        self._armed = True

    def take_loader_pass(self) -> Pass | None:
        armed, self._armed = self._armed, False
        return self._announced if armed else None

    def take_worker_epoch(self) -> int:
        """The epoch in a worker that gets no hooks.

        Every pass counts, since after a `break` some workers have finished and some have not.
        """
        names = [entry.epoch for entry in self._read() if entry.loader_seed == _BY_NAME]
        if len(names) > self._names_seen:
            self.named = self.direct = names[-1]
            self._names_seen = len(names)
        self.direct += 1
        return self.direct - 1

    def _write(self, entry: Pass) -> None:
        if self._journal is None or self._owner != os.getpid():
            descriptor, name = tempfile.mkstemp(prefix="shardpipes-epochs-")
            os.close(descriptor)
            self._journal, self._owner, self._names_seen = Path(name), os.getpid(), 0
            weakref.finalize(self, _remove, self._journal, self._owner)
        with self._journal.open("ab") as file:
            file.write(_ENTRY.pack(*entry))

    def _read(self) -> list[Pass]:
        data = self._journal.read_bytes() if self._journal else b""
        whole = data[: len(data) - len(data) % _ENTRY.size]
        return [Pass(*fields) for fields in _ENTRY.iter_unpack(whole)]

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            return self.__dict__
        return self.__dict__ | {"_journal": None, "_announced": None, "_armed": False}


def _remove(journal: Path, owner: int) -> None:
    if os.getpid() == owner:
        journal.unlink(missing_ok=True)
