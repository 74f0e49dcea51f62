"""Finding the other ranks of a pass.

The passes of one pipe and epoch are numbered in the store. A rank joins the first that is still
open and has a free place for it, so ranks find each other even if one has made a pass alone. Each
rank then keeps a `Status` there.
"""

import json
import os
import reprlib
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from itertools import count, islice
from typing import Any, NamedTuple, TypeAlias

from shardpipes.loader.ranks.signs_of_life import Sign, report_pass, sign_of
from shardpipes.loader.ranks.store import Store, StoreGone
from shardpipes.torch_compat.torch_internals import collectives_begun

_CLOSED = "closed"
# The keys of this many retired passes stay in the store, as a slower rank may be about to join one.
_PASSES_KEPT = 4
_MOST_ASKED = 8  # Each rank that is asked for a sign costs a request to the store.

# How far a rank has come in the exchange: a step, and a stage within that step.
Mark: TypeAlias = tuple[int, int]

# The places in the user's code at which this process has made loaders.
known_sites: set[str] = set()


class Activity(Enum):
    """What a rank is doing in a pass."""

    LOADING = "loading"  # It is inside the loader's `next()`.
    OUTSIDE = "outside"  # It is in the user's code.
    PAUSED = "paused"  # It has stopped after a peek or an error, and may begin a successor.
    LEFT = "left"  # It has stopped early, as after a `break`.
    FINISHED = "finished"  # It has had all its batches.

    @property
    def has_stopped(self) -> bool:
        return self not in (Activity.LOADING, Activity.OUTSIDE)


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


class Member(NamedTuple):
    """Who this process is among the ranks of a pipe."""

    rank: int
    ranks: int
    global_rank: int  # in the default process group
    # The global rank of each of the pipe's ranks. With `rank=`, several processes may have the same
    # rank, as tensor-parallel peers do. This is then None, and `strides` has their layout.
    global_ranks: Sequence[int] | None
    strides: Sequence[int]  # The distances at which the global ranks of the others may lie.
    site: str  # Where the loader was made.
    timeout: float  # The loader's `timeout=`.
    # Whether its pass follows a load. None fits a pass of either kind.
    is_loaded: bool | None = False

    def label(self) -> list[Any]:
        """What a pass says of the rank that began it."""
        sites = list(known_sites)
        return [self.site, sites, self.rank, self.global_rank, self.strides, self.is_loaded]

    def is_counterpart(self, label: list[Any]) -> bool:
        site, their_sites, rank, global_rank, strides, is_loaded = label
        if {is_loaded, self.is_loaded} == {False, True}:  # One is only looking, before its load.
            return False
        # Two loaders may look alike, as those of a training and a validation stream do. They are
        # not counterparts if either process has made another loader where the other was made.
        if site != self.site and (site in known_sites or self.site in their_sites):
            return False
        distance = global_rank - self.global_rank
        fitting = (
            distance == (rank - self.rank) * stride for stride in {*strides} & {*self.strides}
        )
        return not (strides and self.strides) or any(fitting)


class _Passes:
    """What this process remembers of its passes."""

    def __init__(self) -> None:
        self.first_open: dict[str, int] = {}  # By name, the first pass that may be open.
        self.collectives = 0  # As of its latest pass. The next two are reset when it changes.
        self.turns: Counter[str] = Counter()  # its passes, by name
        self.late: set[str] = set()  # The names of passes that others have finished without it.
        self.retired: deque[Peers] = deque()  # The passes that it no longer needs.


class Peers:
    """This rank's membership in the pass whose keys begin with `prefix`."""

    def __init__(self, store: Store, member: Member, prefix: str) -> None:
        self.store, self.member, self.prefix = store, member, prefix
        self.rank, self.ranks, self.status = member.rank, member.ranks, Status()
        self._status_key = f"{prefix}/status/{member.rank}"
        self._users_key = f"{prefix}/users"  # It counts the ranks that still need this pass.
        # The keys to delete once none does.
        self.garbage = {
            self._status_key,
            self._users_key,
            f"{prefix}/joined",
            f"{prefix}/successor",
        }
        self._global_ranks = dict(enumerate(member.global_ranks or ()))
        # Which of this process's passes of one name this is, counted since its last collective. A
        # rank that is in another turn than the others may be a whole pass behind or ahead of them.
        self._name, self._turn = "", -1
        self.is_out_of_turn = False
        self.is_late = False  # Whether the others have finished such a pass without this rank.

    @classmethod
    def join(cls, store: Store, member: Member, name: str) -> "Peers":
        """Join the first pass of this name that fits, or begin one. This never waits."""
        passes, collectives = store.local(_Passes), sum(collectives_begun().values())
        if collectives != passes.collectives:
            passes.collectives, passes.turns, passes.late = collectives, Counter(), set()
        report_pass(store, member.global_rank, collectives)
        turn = passes.turns[name]
        passes.turns[name] += 1
        for number in count(passes.first_open.setdefault(name, 0)):
            peers = cls(store, member, f"{name}/{number}")
            posted = store.compare_set(peers.prefix, "", json.dumps([turn, member.label()]))
            their_turn, label = json.loads(posted)
            if label == _CLOSED:
                if passes.first_open[name] == number:
                    passes.first_open[name] += 1
                if their_turn == turn and not store.check([peers._status_key]):
                    passes.late.add(name)
            elif member.is_counterpart(label) and peers.take_place():
                break
        peers._name, peers._turn = name, turn
        peers.is_out_of_turn, peers.is_late = their_turn != turn, name in passes.late
        return peers

    def rejoin(self, name: str) -> None:
        """Go on in a place that this rank took while it had stopped. That uses up a turn."""
        self.store.local(_Passes).turns[name] += 1
        self._name, self.status = name, self.status._replace(activity=Activity.LOADING)

    def take_place(self) -> bool:
        """Take this rank's place in the pass, and return False if another process has it."""
        claim = f"{self.status.text()} {os.urandom(8).hex()}"
        if self.store.compare_set(self._status_key, "", claim).decode() != claim:
            return False
        self.store.add(self._users_key, 1)
        entry = f"{self.rank}:{self.member.global_rank} "
        self.store.append(f"{self.prefix}/joined", entry)
        return True

    def update(self, also: Mapping[str, bytes] | None = None, **changes: Any) -> None:
        """Post this rank's status with these `changes`, and `also` some other keys."""
        self.status = self.status._replace(**changes)
        entries = {**(also or {}), self._status_key: self.status.text().encode()}
        try:  # noqa: SIM105 (This runs in every step, and `suppress` is slower.)
            self.store.multi_set(list(entries), list(entries.values()))
        except StoreGone:
            pass

    def reach(self, mark: Mark) -> None:
        """Note how far this rank has come. It is posted with its next update, or when it waits."""
        if mark > self.status.mark:
            self.status = self.status._replace(mark=mark)

    def statuses(self) -> dict[int, Status]:
        """The status of each rank that has joined."""
        joined = (self.store.peek(f"{self.prefix}/joined") or b"").decode().split()
        global_ranks = {
            int(rank): int(number) for rank, number in (entry.split(":") for entry in joined)
        }
        self._global_ranks |= global_ranks
        keys = [f"{self.prefix}/status/{rank}" for rank in global_ranks]
        if not (keys and self.store.check(keys)):  # Some rank has deleted this pass's keys.
            return {self.rank: self.status}
        posted = map(Status.parse, self.store.multi_get(keys))
        return dict(zip(global_ranks, posted, strict=True)) | {self.rank: self.status}

    def global_rank_of(self, rank: int) -> int | None:
        """That rank's number in the default process group, if it is known."""
        return self._global_ranks.get(rank)

    def signs_of(self, ranks: Iterable[int]) -> dict[int, Sign]:
        """What can be told of the first few of these ranks."""
        return {
            rank: sign_of(self.store, self._global_ranks[rank])
            if rank in self._global_ranks
            else Sign.UNKNOWN
            for rank in islice(ranks, _MOST_ASKED)
        }

    def close(self) -> None:
        """Let no more ranks join this pass. A paused one does not use up this rank's turn."""
        turns = self.store.local(_Passes).turns
        if self.status.activity is Activity.PAUSED and self._name:
            turns[self._name], self._turn = max(turns[self._name] - 1, 0), -1
        self.store.set(self.prefix, json.dumps([self._turn, _CLOSED]))

    def retire(self) -> None:
        """Note that this rank no longer needs the pass, and delete earlier ones that none needs."""
        retired = self.store.local(_Passes).retired
        retired.append(self)
        with suppress(StoreGone):
            self.store.add(self._users_key, -1)
            # Two are tried for each one that is added, so that those which had to wait catch up.
            for _ in range(2):
                if len(retired) > _PASSES_KEPT and not (oldest := retired.popleft())._delete():
                    retired.append(oldest)

    def _delete(self) -> bool:
        """Delete this rank's keys of the pass. Returns False if some rank still needs them."""
        if self.store.add(self._users_key, 0) > 0:
            return False
        for key in self.garbage:
            self.store.delete_key(key)
        return True


def named(ranks: Iterable[int]) -> str:
    """The ranks as a message names them, such as "rank 1" or "ranks [1, 2]"."""
    ordered = sorted(ranks)
    return f"rank {ordered[0]}" if len(ordered) == 1 else f"ranks {reprlib.repr(ordered)}"
