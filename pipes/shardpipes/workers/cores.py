"""How many cores this rank may use, of those that it shares with the machine's other ranks."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import torch

from shardpipes.core.ranks import World

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Where launchers say how many ranks this machine has. Slurm's value looks like "4(x2),3".
_LOCAL_SIZES = (
    *("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    "SLURM_STEP_TASKS_PER_NODE",
)


def cores_of_rank() -> int:
    """This rank's even share of the cores that its affinity and its cgroup's quota allow."""
    own = shared = set(range(os.cpu_count() or 1))
    if hasattr(os, "sched_getaffinity"):
        own = shared = os.sched_getaffinity(0)
        # A launcher may bind each rank to a part of its own cores, which is then that rank's share.
        with suppress(OSError):
            shared = own | os.sched_getaffinity(os.getppid())
    return max(min(len(own), min([len(shared), *_quotas()]) // _local_ranks()), 1)


def _local_ranks() -> int:
    """The ranks on this machine. If no launcher says, each GPU has one, or else all are here."""
    for name in _LOCAL_SIZES:
        if found := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(found[0])
    ranks = World.current().size
    return 1 if ranks == 1 else min(ranks, torch.cuda.device_count() or ranks)


def _quotas() -> Iterator[int]:
    """The CPU quotas of this process's cgroup and of those above it, in whole cores."""
    lines = []
    with suppress(OSError):
        lines = _OWN_CGROUPS.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:  # This is version 2 of cgroups.
            root, names = _CGROUP_ROOT, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = _CGROUP_ROOT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            # A container may see only its own group, as the root. No quota is "max" or -1.
            with suppress(OSError, ValueError):
                text = " ".join((root / group / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
