"""Telling whether the process of another rank on this machine has ended.

One rank that notices is enough: it leaves the pass, and so no other rank waits any longer.
"""

import os
from functools import cache
from pathlib import Path


@cache
def _machine() -> str:
    """A text that is the same where process ids mean the same, or "" if that is unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:13]
        return f"{boot}-{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return ""


def own_id() -> str:
    return f"{_machine()}/{os.getpid()}"


def has_ended(process_id: str | None) -> bool:
    """Whether the process with this `own_id` is known to have ended."""
    machine, _, pid = (process_id or "").partition("/")
    if not machine or machine != _machine():
        return False
    try:
        os.kill(int(pid), 0)
        # A process that its parent has not yet waited for is a zombie.
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError as error:
        return isinstance(error, ProcessLookupError)
