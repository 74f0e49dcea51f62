"""Values that one rank makes for the whole job, such as the commit of a data set on the Hub.

The first rank that wants a value claims it in a key-value store. The others wait only while that
rank shows signs of life, so a rank may also ask alone. The store is torchrun's, which exists before
the process group does, or else the process group's.
"""

import os
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from shardpipes.core.ranks import has_process_group
from shardpipes.storage.hub import records
from shardpipes.torch_compat.torch_internals import default_store

_HEARTBEAT_SECONDS = 1
_SILENT_SECONDS = 15  # After this, another rank takes a claim over.
_PIECE_BYTES = 4 << 20  # torch's TCPStore refuses a value of over 8 MiB.
_FAILED = b"failed"


class RanksJob(records.Job):
    """The ranks that this process can reach."""

    def __init__(self) -> None:
        self._inherited_group: Any = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._note_fork)

    def is_shared(self) -> bool:
        return self._store() is not None

    def once(self, key: str, make: Callable[[], bytes]) -> bytes:
        if (store := self._store()) is None:
            return make()
        shared, value = _SharedValue(store, f"shardpipes/{key}"), None
        with suppress(dist.DistError):  # The rank that hosts the store has exited.
            if not shared.wait():
                with shared.making():
                    shared.offer(value := make())
            return shared.get()
        return make() if value is None else value

    def _note_fork(self) -> None:
        # A child must not use its parent's connection to the store.
        self._inherited_group = dist.group.WORLD if has_process_group() else None

    def _store(self) -> Any:
        if dist.is_available() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "WORLD_SIZE")
            host, port, run, size = (os.environ.get(name, "1") for name in names)
            if size != "1" and (store := _torchrun_store(host, port, run, os.getpid())):
                return store
        is_own = has_process_group() and dist.group.WORLD is not self._inherited_group
        return default_store() if is_own and dist.get_world_size() > 1 else None


job = records.job = RanksJob()


@cache
def _torchrun_store(host: str, port: str, run: str, pid: int) -> Any:
    """Connect this process to the store that torchrun hosts, or return None if it has gone."""
    with suppress(dist.DistError):
        stores: Any = dist  # Its types don't name them.
        timeout = timedelta(seconds=_SILENT_SECONDS)
        return stores.PrefixStore(run, stores.TCPStore(host, int(port), timeout=timeout))
    return None


class _SharedValue:
    """One value in the store, with the claim of the rank that is making it."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key, self._claim = store, key, f"{key}/claim"
        self._own = uuid.uuid4().hex

    def wait(self) -> bool:
        """Return True once the value is there, or False if this rank has to make it."""
        expected, seen, since, pause = b"", b"", 0.0, 0.002
        while not self._store.check([self._key]):
            claim = self._store.compare_set(self._claim, expected, self._own)
            # After one rank's failure all try at once, so that each soon has its own error.
            if claim in (self._own.encode(), _FAILED):
                return False
            if claim != seen:
                seen, since = claim, time.monotonic()
            expected = claim if time.monotonic() - since > _SILENT_SECONDS else b""
            time.sleep(pause := min(pause * 1.5, 0.25))
        return True

    @contextmanager
    def making(self) -> Iterator[None]:
        """Keep changing the claim, which tells the other ranks to go on waiting."""
        has_ended = threading.Event()

        def beat() -> None:
            with suppress(dist.DistError):
                claim = self._own
                while not has_ended.wait(_HEARTBEAT_SECONDS):
                    self._store.compare_set(self._claim, claim, claim := uuid.uuid4().hex)

        threading.Thread(target=beat, name="shardpipes", daemon=True).start()
        try:
            yield
        except BaseException:
            with suppress(dist.DistError):
                self._store.set(self._claim, _FAILED)
            raise
        finally:
            has_ended.set()

    def offer(self, value: bytes) -> None:
        """Make `value` the job's, unless another rank has been quicker."""
        packed = zlib.compress(value)
        starts = range(0, len(packed), _PIECE_BYTES)
        for piece, start in enumerate(starts):
            self._store.set(f"{self._own}/{piece}", packed[start : start + _PIECE_BYTES])
        self._store.compare_set(self._key, "", f"{self._own} {len(starts)}")

    def get(self) -> bytes:
        maker, pieces = self._store.get(self._key).decode().split()
        keys = (f"{maker}/{piece}" for piece in range(int(pieces)))
        return zlib.decompress(b"".join(map(self._store.get, keys)))
