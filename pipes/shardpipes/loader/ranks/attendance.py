"""What ranks need to know of each other's passes, for counted pipes too, at no cost per step."""

import os
import time
from collections import Counter
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from shardpipes.core.ranks import has_process_group
from shardpipes.errors import PipeOrderError, warn
from shardpipes.loader.ranks import peers
from shardpipes.state.progress import Progress
from shardpipes.torch_compat.torch_internals import default_store

_ALONE = (
    "sp.DataLoader splits a data set over all ranks, but only rank {} iterates this one, so it "
    "gets just a part of the samples. Iterate it on every rank, or give one rank all of it with "
    "sp.DataLoader(sp.source(dataset).unsharded(), ...)."
)

# For each process group, how many passes this process has begun and ended, by data set.
_own_passes: "WeakKeyDictionary[Any, Counter[tuple[str, str]]]" = WeakKeyDictionary()


class LoneRankCheck:
    """Notices that one rank alone iterates a data set which the loader has split unasked."""

    def __init__(self, channel: str) -> None:
        self._key = f"{channel}/passes"
        self._own = _own_passes.setdefault(dist.group.WORLD, Counter())

    def begin(self) -> None:
        """Count a pass, and raise if this rank has made a whole earlier one alone."""
        with suppress(dist.DistError):
            default_store().add(self._key, 1)
            self._own[self._key, "begun"] += 1
        if self._own[self._key, "ended"] and self._is_alone(peers.LONG_GRACE):
            raise PipeOrderError(_ALONE.format(dist.get_rank()))

    def end(self) -> None:
        """Warn if no other rank has begun, as this may be the last pass."""
        self._own[self._key, "ended"] += 1
        if self._is_alone(peers.SHORT_GRACE):
            warn(_ALONE.format(dist.get_rank()))

    def _is_alone(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        with suppress(dist.DistError):
            while default_store().add(self._key, 0) == self._own[self._key, "begun"]:
                if time.monotonic() > deadline:
                    return True
                time.sleep(0.02)
        return False


class FirstPass:
    """The first pass of a loader, or after a load. It does not count if it is only a peek.

    `key` identifies the pass on all ranks, or is None if there are no others.
    """

    def __init__(self, start: Progress, key: str | None) -> None:
        self.start, self._key, self._pid = start, key, os.getpid()

    def is_peek(self, progress: Progress) -> bool:
        """Whether this rank took at most one batch, and did not just `break` before the others."""
        if progress.steps > self.start.steps + 1:
            return False
        with suppress(dist.DistError):
            return not (self._key and has_process_group() and default_store().check([self._key]))
        return True

    def note_break(self, progress: Progress) -> None:
        """Tell the other ranks if this one has stopped early, but after more than a peek."""
        is_reachable = os.getpid() == self._pid and has_process_group()
        if self._key and is_reachable and progress.steps > self.start.steps + 1:
            with suppress(dist.DistError):
                default_store().set(self._key, "1")
