"""Waiting for other ranks, without ever hanging a program that would otherwise run.

A rank that is inside the loader will answer in the end, so the others wait for it. One that is in
the user's code, or has not joined, may never come. It gets a grace period, and the others then go
on without it. That period is short if it is blocked in a collective, since it waits for them.
"""

import time
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from shardpipes.errors import warn
from shardpipes.loader.ranks.peers import Activity, Peers, Status, named
from shardpipes.loader.ranks.signs_of_life import Sign, is_waiting, report_waiting
from shardpipes.torch_compat.torch_internals import group_timeout_seconds

# The grace periods, in seconds. The longer is for when the other ranks are likely to be needed.
SHORT_GRACE, LONG_GRACE = 5.0, 30.0
_BLOCKED_GRACE = 0.3
_WARNING_SECONDS = 60.0


class Grace(NamedTuple):
    """The seconds to wait for a rank that is not inside the loader."""

    alone: float  # if no other rank has joined
    together: float  # if all have; if only some have, it is at least `LONG_GRACE`
    # A collective may also run in the background, so ranks that are needed get this even then.
    blocked: float = _BLOCKED_GRACE
    # Whether to give up on a rank that is loading too, after `LONG_GRACE`, and never to raise.
    is_optional: bool = False

    @classmethod
    def short(cls, *, is_optional: bool = False) -> "Grace":
        return cls(SHORT_GRACE, SHORT_GRACE, is_optional=is_optional)

    def seconds(self, joined: int, ranks: int) -> float:
        if joined == ranks:
            return self.together
        return self.alone if joined == 1 else max(self.alone, LONG_GRACE)


def wait(
    peers: Peers,
    is_ready: Callable[[], bool],
    is_behind: Callable[[int, Status], bool],
    grace: Grace,
) -> bool:
    """Wait until `is_ready()`. Returns False if a rank that `is_behind` is not coming.

    It raises at the process group's timeout, or at the loader's if that rank is loading.
    """
    if is_ready():
        return True
    peers.update()
    started, next_review = time.monotonic(), min(0.1, grace.alone)
    has_warned = has_reported = False
    try:
        while not is_ready():
            if (waited := time.monotonic() - started) >= next_review:
                next_review = waited + min(max(waited / 4, peers.ranks / 1000), 1)
                statuses = peers.statuses()
                behind = {
                    rank: statuses[rank].activity if rank in statuses else None
                    for rank in range(peers.ranks)
                    if rank not in statuses or is_behind(rank, statuses[rank])
                }
                seconds = grace.seconds(len(statuses), peers.ranks)
                if _gives_up(peers, behind, waited, grace, seconds):
                    return is_ready()
                if seconds == inf and not has_reported:
                    report_waiting(peers.store, peers.member.global_rank, True)
                    has_reported = True
                if waited >= _WARNING_SECONDS and not has_warned:
                    has_warned = True
                    warn(_message(peers, behind, waited))
            # Together, the ranks must not ask more often than one store can answer.
            time.sleep(min(1e-4 + peers.ranks * 2e-5 + waited / 8, 0.05 + peers.ranks * 1e-4))
    finally:
        if has_reported:
            report_waiting(peers.store, peers.member.global_rank, False)
    return True


def _gives_up(
    peers: Peers, behind: dict[int, Activity | None], waited: float, grace: Grace, seconds: float
) -> bool:
    """Whether to go on without the ranks that are `behind`. Raises if that is impossible."""
    if {Activity.LEFT, Activity.FINISHED} & set(behind.values()):
        return True
    outside = [rank for rank, activity in behind.items() if activity is not Activity.LOADING]
    signs = peers.signs_of(behind)
    if ended := [rank for rank, sign in signs.items() if sign is Sign.ENDED]:
        # A rank that has not joined may have exited because it has no part in this pass.
        if grace.is_optional or (outside and seconds < inf) or behind[ended[0]] is None:
            return True
        raise RuntimeError(
            f"rank {peers.rank} can't go on, because the process of {named(ended)} has ended in "
            "the middle of this pass. It may have been killed for lack of memory."
        )
    if any(sign is Sign.SILENT and behind[rank] is None for rank, sign in signs.items()):
        return True
    if outside and waited >= seconds:
        return True
    if outside and waited >= grace.blocked:
        is_blocked = any(signs.get(rank) is Sign.BLOCKED for rank in outside)
        if is_blocked or all(_waits_elsewhere(peers, rank) for rank in outside):
            return True
    if grace.is_optional:
        return waited >= LONG_GRACE
    limit = group_timeout_seconds()
    if peers.member.timeout and not outside:
        limit = min(limit, peers.member.timeout + SHORT_GRACE)
    if waited >= limit:
        raise TimeoutError(_message(peers, behind, waited))
    return False


def _waits_elsewhere(peers: Peers, rank: int) -> bool:
    """Whether `rank` is waiting in another loader, where it may be waiting for this rank."""
    global_rank = peers.global_rank_of(rank)
    return global_rank is not None and is_waiting(peers.store, global_rank)


def _message(peers: Peers, behind: dict[int, Activity | None], waited: float) -> str:
    cause = (
        "It is still loading a batch, or was killed."
        if set(behind.values()) <= {Activity.LOADING}
        else "It has not asked for its next batch: it is busy, was killed, or has stopped "
        "iterating but still holds its iterator."
    )
    return (
        f"rank {peers.rank} has waited {waited:.0f} seconds for {named(behind)}, after "
        f"{max(peers.status.delivered, 0)} steps of this pass. {cause}"
    )
