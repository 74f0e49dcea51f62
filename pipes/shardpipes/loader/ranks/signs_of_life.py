"""Telling a rank that is merely slow from one that waits for this rank, or was killed."""

import atexit
import json
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch.distributed as dist

from shardpipes.loader.ranks.store import Store, StoreGone
from shardpipes.torch_compat.torch_internals import collectives_begun

_SECONDS_BETWEEN_LOOKS = 0.1


class _Reporter:
    """A thread that posts how many collectives this process has begun, whenever it stands still."""

    def __init__(self) -> None:
        self._stop = threading.Event()
        arguments = Store.current(), dist.get_rank()
        thread = threading.Thread(target=self._run, args=arguments, name="shardpipes", daemon=True)
        thread.start()
        # A thread that is inside torch when the interpreter ends would abort the process.
        atexit.register(thread.join, 1)
        atexit.register(self._stop.set)

    def _run(self, store: Store, rank: int) -> None:
        before = posted = None
        with suppress(StoreGone):
            while not (self._stop.wait(_SECONDS_BETWEEN_LOOKS) or store.is_gone):
                if (counts := collectives_begun()) == before != posted:
                    store.set(_key("collectives", rank), json.dumps(posted := counts))
                before = counts


def report_collectives() -> None:
    """From now on, let other ranks see whether this one `is_blocked`."""
    Store.current().local(_Reporter)


def is_blocked(store: Store, global_rank: int) -> bool:
    """Whether that rank has begun a collective that this one has not, and so waits for this one."""
    own, theirs = (
        collectives_begun(),
        json.loads(store.peek(_key("collectives", global_rank)) or "{}"),
    )
    return any(count > own.get(group, count) for group, count in theirs.items())


def report_waiting(store: Store, global_rank: int, is_waiting: bool) -> None:
    """Say whether this rank is waiting, without a limit, for others to come to some loader."""
    with suppress(StoreGone):
        store.set(_key("waiting", global_rank), str(int(is_waiting)))


def is_waiting(store: Store, global_rank: int) -> bool:
    return store.peek(_key("waiting", global_rank)) == b"1"


def _key(name: str, global_rank: int) -> str:
    return f"shardpipes/{restart_count()}/{name}/{global_rank}"


def restart_count() -> str:
    """How often torchrun has restarted the job, whose store may outlive that, if all ranks agree.

    Each machine counts only the restarts that it has caused.
    """
    is_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if is_one_machine else ""


@cache
def _machine() -> str:
    """A text that is the same where process ids mean the same, or "" if that is unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:13]
        return f"{boot}-{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return ""


def process_id() -> str:
    return f"{_machine()}/{os.getpid()}"


def has_ended(process: str) -> bool:
    """Whether the process with this `process_id` is known to have ended.

    Only a rank on the same machine can tell. That is enough, as it then leaves the pass.
    """
    machine, _, pid = process.partition("/")
    if not machine or machine != _machine():
        return False
    try:
        os.kill(int(pid), 0)
        # A process that its parent has not yet waited for is a zombie.
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError as error:
        return isinstance(error, ProcessLookupError)
