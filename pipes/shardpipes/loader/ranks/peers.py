"""Finding the other ranks of a pass, and waiting for them.

The passes of one pipe and epoch are numbered in the store. A rank joins the first that is still
open and has a free place for it, so ranks find each other even if one has made a pass alone.

Each rank keeps a `Status` in the store. A rank that is inside the loader will answer in the end, so
the others wait for it. One that is in the user's code, or has not joined, may never come. It gets
a grace period, and the others then go on without it.
"""

import os
import reprlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from itertools import count
from math import inf
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch.distributed as dist

from shardpipes.errors import warn
from shardpipes.loader.ranks import processes

# The grace periods, in seconds. The longer is for when the other ranks are likely to be needed.
SHORT_GRACE, LONG_GRACE = 5.0, 30.0
_WARNING_SECONDS = 60.0
_CLOSED = "closed"
# The keys of this many finished passes stay in the store, as slower ranks may still read them.
_PASSES_KEPT = 4

# How far a rank has come in the exchange: a step, and a stage within that step.
Mark: TypeAlias = tuple[int, int]

# The places in the user's code at which this process has made loaders.
known_sites: set[str] = set()
# For each process group and pipe, the number of the first pass that may be open.
_first_open: "WeakKeyDictionary[Any, dict[str, int]]" = WeakKeyDictionary()
_retired: deque["Peers"] = deque()


class Activity(Enum):
    """What a rank is doing in a pass."""

    LOADING = "loading"  # It is inside the loader's `next()`.
    OUTSIDE = "outside"  # It is in the user's code.
    PAUSED = "paused"  # It has stopped after a peek or an error, and may come back.
    LEFT = "left"  # It has stopped early, as after a `break`.
    FINISHED = "finished"  # It has had all its batches.

    @property
    def is_over(self) -> bool:
        return self in (Activity.LEFT, Activity.FINISHED)


class Status(NamedTuple):
    """What the other ranks know about a rank."""

    activity: Activity = Activity.LOADING
    mark: Mark = (-1, 0)
    delivered: int = -1  # The batches that it has delivered in this pass, or -1 before it begins.

    def text(self) -> str:
        return f"{self.activity.value} {self.mark[0]} {self.mark[1]} {self.delivered}"

    @classmethod
    def parse(cls, text: bytes) -> "Status":
        activity, step, stage, delivered, *_ = text.decode().split()
        return cls(Activity(activity), (int(step), int(stage)), int(delivered))


class Grace(NamedTuple):
    """The seconds to wait for a rank that is not inside the loader."""

    alone: float  # if no other rank has joined
    together: float  # if all have


class Peers:
    """This rank's membership in one pass. Making it joins the pass, and never waits.

    `name` is the same on all ranks, and `site` is where this rank's loader was made.
    """

    def __init__(
        self, store: Any, name: str, site: str, rank: int, ranks: int, timeout: float = 0
    ) -> None:
        self.store, self.rank, self.ranks = store, rank, ranks
        self.status = Status()
        self.is_reachable = True  # False once the process that holds the store has exited.
        self.garbage: set[str] = set()  # The keys to delete once no rank needs this pass.
        self._timeout, self._pid = timeout, os.getpid()
        self._processes: dict[int, str] = {}  # of the ranks that have joined
        self.prefix = self._joined(name, site)
        self._status_key = f"{self.prefix}/status/{rank}"
        store.append(f"{self.prefix}/joined", f"{rank}:{processes.own_id()} ")
        self.garbage.update((self._status_key, f"{self.prefix}/joined"))

    def _joined(self, name: str, site: str) -> str:
        """Take this rank's place in the first pass that fits, and return the prefix of its keys."""
        first_open = _first_open.setdefault(dist.group.WORLD or self.store, {})
        # Several processes have the same rank if they are tensor-parallel peers.
        claim = f"{self.status.text()} {os.urandom(8).hex()}"
        own_sites = " ".join([site, *known_sites])
        for number in count(first_open.get(name, 0)):
            prefix = f"{name}/{number}"
            sites = self.store.compare_set(prefix, "", own_sites).decode().split()
            if sites == [_CLOSED]:
                first_open[name] = first_open.get(name, 0) + (first_open.get(name, 0) == number)
            # Two loaders may look alike, as those of a training and a validation stream do. They
            # are not counterparts if either process has made another loader where the other was.
            elif sites[0] == site or not (sites[0] in known_sites or site in sites):
                key = f"{prefix}/status/{self.rank}"
                if self.store.compare_set(key, "", claim).decode() == claim:
                    break
        return prefix

    @property
    def can_post(self) -> bool:
        """Whether the store may be used. A forked worker must leave its parent's alone."""
        return self.is_reachable and os.getpid() == self._pid

    def update(self, also: Mapping[str, bytes] | None = None, **changes: Any) -> None:
        """Post this rank's status with these `changes`, and `also` some other keys."""
        self.status = self.status._replace(**changes)
        if self.can_post:
            entries = {**(also or {}), self._status_key: self.status.text().encode()}
            try:
                self.store.multi_set(list(entries), list(entries.values()))
            except dist.DistError:
                self.is_reachable = False

    def reach(self, mark: Mark) -> None:
        """Note how far this rank has come. It is posted with its next update, or when it waits."""
        if mark > self.status.mark:
            self.status = self.status._replace(mark=mark)

    def peek(self, key: str) -> bytes | None:
        """The value of `key`, or None if it is not set. Unlike `get`, this does not wait."""
        value: bytes = self.store.compare_set(key, "?", "?")
        return None if value == b"?" else value

    def statuses(self) -> dict[int, Status]:
        """The status of each rank that has joined."""
        entries = (self.peek(f"{self.prefix}/joined") or b"").decode().split()
        self._processes = {
            int(rank): process for rank, _, process in (entry.partition(":") for entry in entries)
        }
        ranks = list(self._processes)
        keys = [f"{self.prefix}/status/{rank}" for rank in ranks]
        if not (keys and self.store.check(keys)):  # Some rank has deleted this pass's keys.
            return {self.rank: self.status}
        posted = dict(zip(ranks, map(Status.parse, self.store.multi_get(keys)), strict=True))
        return posted | {self.rank: self.status}

    def wait(
        self,
        is_ready: Callable[[], bool],
        is_behind: Callable[[int, Status], bool],
        grace: Grace,
    ) -> bool:
        """Wait until `is_ready()`. Returns False if a rank that `is_behind` is not coming.

        It raises at the process group's timeout, or at the loader's if that rank is loading.
        """
        if is_ready():
            return True
        self.update()
        started, next_review, has_warned = time.monotonic(), min(0.2, *grace), False
        while not is_ready():
            if (waited := time.monotonic() - started) >= next_review:
                next_review = waited + min(max(waited / 4, self.ranks / 1000), 1)
                statuses = self.statuses()
                behind = {
                    rank: statuses[rank].activity if rank in statuses else None
                    for rank in range(self.ranks)
                    if rank not in statuses or is_behind(rank, statuses[rank])
                }
                seconds = {1: grace.alone, self.ranks: grace.together}.get(
                    len(statuses), LONG_GRACE
                )
                if self._gives_up(behind, waited, seconds):
                    return is_ready()
                if waited >= _WARNING_SECONDS and not has_warned:
                    has_warned = True
                    warn(self._waiting_message(behind, waited))
            # Together, the ranks must not ask more often than one store can answer.
            time.sleep(min(1e-4 + self.ranks * 2e-5 + waited / 8, 0.05 + self.ranks * 1e-4))
        return True

    def _gives_up(self, behind: dict[int, Activity | None], waited: float, grace: float) -> bool:
        """Whether to go on without the ranks that are `behind`. Raises if that is impossible."""
        activities = set(behind.values())
        if any(activity and activity.is_over for activity in activities):
            return True
        is_loading = activities <= {Activity.LOADING}
        if ended := [rank for rank in behind if processes.has_ended(self._processes.get(rank))]:
            if not (is_loading or grace == inf):
                return True
            raise RuntimeError(
                f"rank {self.rank} can't go on, because the process of {named(ended)} has ended in "
                "the middle of this pass. It may have been killed for lack of memory."
            )
        if not is_loading and waited >= (
            min(grace, LONG_GRACE) if Activity.PAUSED in activities else grace
        ):
            return True
        limit = self.store.timeout.total_seconds()
        if waited >= (
            min(limit, self._timeout + SHORT_GRACE) if is_loading and self._timeout else limit
        ):
            raise TimeoutError(self._waiting_message(behind, waited))
        return False

    def _waiting_message(self, behind: dict[int, Activity | None], waited: float) -> str:
        cause = (
            "It is still loading a batch, or was killed."
            if set(behind.values()) <= {Activity.LOADING}
            else "It has not asked for its next batch: it is busy, was killed, or has stopped "
            "iterating but still holds its iterator."
        )
        return (
            f"rank {self.rank} has waited {waited:.0f} seconds for {named(behind)}, after "
            f"{max(self.status.delivered, 0)} steps of this pass. {cause}"
        )

    def close(self) -> None:
        """Let no more ranks join this pass."""
        self.store.set(self.prefix, _CLOSED)

    def retire(self) -> None:
        """Note that this rank no longer needs the pass, and delete the keys of an earlier one."""
        _retired.append(self)
        while len(_retired) > _PASSES_KEPT:
            if (old := _retired.popleft()).can_post:
                with suppress(dist.DistError):
                    for key in old.garbage:
                        old.store.delete_key(key)


def named(ranks: Iterable[int]) -> str:
    """The ranks as a message names them, such as "rank 1" or "ranks [1, 2]"."""
    ordered = sorted(ranks)
    return f"rank {ordered[0]}" if len(ordered) == 1 else f"ranks {reprlib.repr(ordered)}"
