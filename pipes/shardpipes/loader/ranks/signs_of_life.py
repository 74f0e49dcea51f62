"""Telling a rank that is merely slow from one that waits for this rank, or was killed."""

import atexit
import json
import os
import threading
import time
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from pathlib import Path

import torch.distributed as dist

from shardpipes.loader.ranks.store import Store, StoreGone
from shardpipes.storage.cache import machine
from shardpipes.torch_compat.torch_internals import collectives_begun

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_BETWEEN_HEARTBEATS = 5.0
_MISSED_HEARTBEATS = 6  # After so many, a rank is silent.


class _Reporter:
    """A thread that posts how many collectives this process has begun, whenever it stands still.

    It also posts every few seconds, since a process can't say that it has destroyed its group.
    """

    def __init__(self) -> None:
        self._store, self._key = Store.current(), _key("report", dist.get_rank())
        self._stop = threading.Event()
        self._post({})
        self._thread = threading.Thread(target=self._run, name="shardpipes", daemon=True)
        self._thread.start()
        atexit.register(self._exit)

    def _run(self) -> None:
        before = None
        posted: dict[str, int] = {}
        while not (self._stop.wait(_SECONDS_BETWEEN_LOOKS) or self._store.is_gone):
            counts = collectives_begun()
            has_news = counts == before and counts != posted
            if has_news or time.monotonic() - self._posted_at > _SECONDS_BETWEEN_HEARTBEATS:
                self._post(posted := counts if has_news else posted)
            before = counts

    def _post(self, counts: dict[str, int] | None) -> None:
        self._posted_at = time.monotonic()
        with suppress(StoreGone):
            self._store.set(self._key, json.dumps([_process_id(), counts, self._posted_at]))

    def _exit(self) -> None:
        self._stop.set()
        self._thread.join(1)  # One that is inside torch when Python ends would abort the process.
        # On one machine the others see that by themselves, and the store may be gone by now.
        if not _is_one_machine():
            self._post(None)


class Sign(Enum):
    """What can be told of another rank."""

    UNKNOWN = auto()  # It has made no loader that reports.
    BUSY = auto()  # It is alive, and may still come.
    BLOCKED = auto()  # It has begun a collective that this rank has not, and so waits for this one.
    SILENT = auto()  # It has stopped reporting, as after it has destroyed its process group.
    ENDED = auto()  # Its process has exited, or was killed.


class _Reports(dict[int, tuple[bytes, float]]):
    """The latest report of each rank that this one has asked about, and when it first read that."""


def start_reporting() -> None:
    """From now on, give other ranks a `sign_of` this one."""
    Store.current().local(_Reporter)


def sign_of(store: Store, global_rank: int) -> Sign:
    if (report := store.peek(_key("report", global_rank))) is None:
        return Sign.UNKNOWN
    process, theirs, _ = json.loads(report)
    if theirs is None or _has_ended(process):
        return Sign.ENDED
    reports, now = store.local(_Reports), time.monotonic()
    if global_rank not in reports or reports[global_rank][0] != report:
        reports[global_rank] = report, now
    if now - reports[global_rank][1] > _MISSED_HEARTBEATS * _SECONDS_BETWEEN_HEARTBEATS:
        return Sign.SILENT
    own = collectives_begun()
    is_ahead = any(count > own.get(group, count) for group, count in theirs.items())
    return Sign.BLOCKED if is_ahead else Sign.BUSY


def report_waiting(store: Store, global_rank: int, is_waiting: bool) -> None:
    """Say whether this rank is waiting, without a limit, for others to come to some loader."""
    with suppress(StoreGone):
        store.set(_key("waiting", global_rank), str(int(is_waiting)))


def is_waiting(store: Store, global_rank: int) -> bool:
    return store.peek(_key("waiting", global_rank)) == b"1"


def report_pass(store: Store, global_rank: int, collectives: int) -> None:
    """Say that this rank begins a pass, after so many collectives."""
    store.set(_key("pass", global_rank), str(collectives))


def report_common_end(store: Store, global_rank: int) -> None:
    """Take back `report_pass`, as all ranks have reached the end of the pass together."""
    with suppress(StoreGone):
        store.set(_key("pass", global_rank), "-1")


def is_in_another_pass(store: Store, global_rank: int) -> bool:
    """Whether that rank has begun a pass since this rank's last collective, or waits in one."""
    begun_after = int(store.peek(_key("pass", global_rank)) or -1)
    return begun_after >= sum(collectives_begun().values()) or is_waiting(store, global_rank)


def _key(name: str, global_rank: int) -> str:
    return f"shardpipes/{restart_count()}/{name}/{global_rank}"


def restart_count() -> str:
    """How often torchrun has restarted the job, whose store may outlive that, if all ranks agree.

    Each machine counts only the restarts that it has caused.
    """
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if _is_one_machine() else ""


def _is_one_machine() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")


@cache
def _pid_namespace() -> str:
    """A text that is the same where process ids mean the same, or "" if that is unknown."""
    try:
        return f"{machine()}-{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return ""


def _process_id() -> str:
    return f"{_pid_namespace()}/{os.getpid()}"


def _has_ended(process: str) -> bool:
    """Whether the process with this `_process_id` is known to have ended.

    Only a rank on the same machine can tell. That is enough, as it then leaves the pass.
    """
    namespace, _, pid = process.partition("/")
    if not namespace or namespace != _pid_namespace():
        return False
    try:
        os.kill(int(pid), 0)
        # A process that its parent has not yet waited for is a zombie.
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError as error:
        return isinstance(error, ProcessLookupError)
