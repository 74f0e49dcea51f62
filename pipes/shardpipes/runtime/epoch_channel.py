"""How the workers of torch's `DataLoader` learn which epoch a pass is.

The main process counts the epochs, but all that torch sends to its workers for a pass is a seed. So
the main process publishes the seed with its epoch, and each worker looks its seed up. A new worker
has the message in its copy of the pipe. A persistent worker reads it from a small temporary file.
In the same file, a worker tells the main process the epoch of a state that only workers load,
and tells later workers its commits on the Hub.
"""

import json
import os
import tempfile
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NamedTuple

from shardpipes.core.run import Run

_SET_EPOCH = -1  # Marks a `set_epoch` call, in place of a loader's seed, which is never negative.
_LOADED = -2  # Marks the epoch of a state that a worker has loaded.


class EpochMessage(NamedTuple):
    """Says which epoch the pass is that torch's loader began with `loader_seed`."""

    loader_seed: int
    epoch: int
    # Whether `loader_seed` decides the order of a pipe that has no seed of its own.
    seeds_order: bool
    commits: Any = ()  # Those of a loaded state.

    def applied_to(self, run: Run) -> Run:
        if self.seeds_order:
            return run.seeded(epoch=self.epoch, loader=self.loader_seed)
        # The seed still varies the draws of users' code, where they can't change the order.
        return run.seeded(epoch=self.epoch, loader=None, draws=0, torch=self.loader_seed)


class EpochChannel:
    """Carries epoch numbers from a pipe in the main process to its copies in the workers."""

    def __init__(self) -> None:
        self._latest: EpochMessage | None = None
        # Whether `_latest` is meant for the next iterator that this process makes.
        self._due = False
        self._file: Path | None = None
        self._owner_pid = os.getpid()
        self._sets_seen = 0  # How many of the file's `set_epoch` entries this copy has applied.
        self._loads_seen = 0  # The same for the loaded states.

    def set_epoch(self, epoch: int) -> None:
        """Tell the running workers of a `set_epoch` call."""
        self._write(EpochMessage(_SET_EPOCH, epoch, False))
        self._sets_seen += 1

    def newly_set_epoch(self) -> int | None:
        """In a worker, the latest epoch that the main process has set since the last call."""
        epochs = [entry.epoch for entry in self._read() if entry.loader_seed == _SET_EPOCH]
        unseen, self._sets_seen = epochs[self._sets_seen :], max(len(epochs), self._sets_seen)
        return unseen[-1] if unseen else None

    def report_load(self, epoch: int, commits: Any) -> None:
        """In a worker, tell the main process that this pass continues a state of `epoch`."""
        if self._file is not None:
            _append(self._file, EpochMessage(_LOADED, epoch, False, commits))

    def loaded_commits(self) -> Any:
        """In a worker, the commits of the state that an earlier worker has loaded last."""
        loads = [entry for entry in self._read() if entry.loader_seed == _LOADED]
        return loads[-1].commits if loads else ()

    def newly_loaded_epoch(self) -> int | None:
        """In the main process, the latest epoch that a worker has reported since the last call."""
        epochs = [entry.epoch for entry in self._read() if entry.loader_seed == _LOADED]
        unseen, self._loads_seen = epochs[self._loads_seen :], len(epochs)
        return unseen[-1] if unseen else None

    def publish(self, message: EpochMessage, *, to_workers: bool) -> None:
        """Publish a pass that a loader is starting, for its workers or else for this process."""
        self._latest, self._due = message, not to_workers
        self._write(message)

    def forget_latest(self) -> None:
        """Forget the message once the workers have their copy, so that later ones don't get it."""
        self._latest = None

    def join(self, loader_seed: int, *, persistent: bool) -> bool:
        """In a worker, select the message with this seed for `take`. Returns whether one exists."""
        if self._owner_pid == os.getpid():
            return False
        messages = self._read() if persistent else [self._latest] if self._latest else []
        for entry in reversed(messages):
            if entry.loader_seed == loader_seed:
                self._latest, self._due = entry, True
                return True
        return False

    def take(self) -> EpochMessage | None:
        """The message for the iterator that is being made, if any. Each is returned only once."""
        due, self._due = self._due, False
        return self._latest if due else None

    def for_copy(self) -> "EpochChannel":
        """A channel for a copy that a data set makes of its pipe. It takes the due message."""
        channel = EpochChannel()
        channel._latest = self.take()
        channel._due = channel._latest is not None
        return channel

    def connect(self) -> Path:
        """Make the file, if there is none. The workers that use it must start after that."""
        if self._file is None or self._owner_pid != os.getpid():
            descriptor, name = tempfile.mkstemp(prefix="shardpipes-epochs-")
            os.close(descriptor)
            self._file, self._owner_pid = Path(name), os.getpid()
            self._sets_seen = self._loads_seen = 0
            weakref.finalize(self, _remove, self._file, self._owner_pid)
        return self._file

    def _write(self, entry: EpochMessage) -> None:
        _append(self.connect(), entry)

    def _read(self) -> list[EpochMessage]:
        data = self._file.read_bytes() if self._file else b""
        return [EpochMessage(*json.loads(line)) for line in data.split(b"\n")[:-1]]

    def __getstate__(self) -> dict[str, Any]:
        """Only a copy for a spawned worker stays connected to this channel."""
        if get_spawning_popen() is not None:
            return self.__dict__
        return self.__dict__ | {"_file": None, "_latest": None, "_due": False}


def _append(path: Path, entry: EpochMessage) -> None:
    with path.open("ab") as file:
        file.write(json.dumps(entry, default=int).encode() + b"\n")


def _remove(file: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        file.unlink(missing_ok=True)
