"""Noticing ranks that would split different orders, without ever waiting for one.

Each rank posts its facts to the process group's store, and looks at its two neighbours' posts
now and then. The later of two ranks sees the earlier at once; the earlier sees it at a later step.
"""

import json
import os
from collections import Counter
from typing import Any

import torch.distributed as dist

from shardpipes.callstack import user_location
from shardpipes.core.ranks import World, has_process_group
from shardpipes.core.run import Run
from shardpipes.errors import StateError, warn
from shardpipes.order.keys import derive
from shardpipes.plan.plan import Plan
from shardpipes.state.identity import differences, identity
from shardpipes.torch_compat.torch_internals import default_store

_REMEMBERED_PASSES = 8
_REMEDY = (
    "Build the same pipe and loader on every rank, and call set_epoch on all of them or none. If "
    "the ranks saved at different steps, give each the list of all their states."
)
_CONTENT = "the content"
_made_at: Counter[str] = Counter()


class RankCheck:
    def __init__(self, remedy: str = _REMEDY, site: str | None = None) -> None:
        self._remedy = remedy
        # Loaders are matched by where they were made, as one rank may make a loader of its own.
        site = user_location() if site is None else site
        _made_at[site] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.name = f"shardpipes/{derive(attempt, site, _made_at[site]):016x}"
        self._peers: dict[int, str] = {}
        self._key = ""
        self._facts: dict[str, Any] = {}
        self._passes = 0
        self._history: list[tuple[int, str]] = []
        self._unposted: str | None = None
        self._warned = False

    def begin(self, plan: Plan, world: World, run: Run, lanes: int | None, start: int) -> None:
        """`start` is where in the epoch's order this layout took it up."""
        me = run.consumer
        if me.ranks == 1 or not has_process_group():
            return
        facts = identity(plan, world, batches=plan.counted and not plan.elastic)
        facts |= ({} if lanes else _workers(plan, run)) | {
            "the number of lanes": lanes,
            "data": identity(plan, world, batches=False, format=1)["data"],
            _CONTENT: facts["data"],
            "the remainder": "drop_last" if plan.batch and plan.batch.drop_last else run.remainder,
            "the batch size": plan.batch.size if plan.batch else None,
        }
        if not plan.counted:
            workers = run.lanes.workers if plan.needs_equal_workers(run) else None
            facts[f"the num_workers that epoch {run.seeds.epoch} began with"] = workers
        varies = plan.varies or start
        place = f"epoch {run.seeds.epoch} from position {start}" if varies else "any epoch"
        self.open(me.rank, me.ranks, plan.options.ranks.group, facts, place)

    def open(self, rank: int, ranks: int, group: Any, facts: dict[str, Any], place: str) -> None:
        """Begin a pass. `facts` hold for all passes, and `place` tells this one from others."""
        if ranks == 1 or not has_process_group():
            return
        name = channel(self.name, group)
        self._key = f"{name}/{rank}"
        self._peers = {peer: f"{name}/{peer}" for peer in {(rank + 1) % ranks, (rank - 1) % ranks}}
        self._facts, self._unposted = facts | {"the number of ranks": ranks}, place
        self._exchange(post=True)

    def step(self, delivered: int) -> None:
        """Look again at steps 2, 4, 8 and so on. A peek at one batch is not a pass."""
        if self._peers and delivered > 1 and delivered & (delivered - 1) == 0:
            self.confirm()

    def confirm(self) -> None:
        if not self._peers:
            return
        place, self._unposted = self._unposted, None
        if place is not None:
            self._passes += 1
            self._history = [*self._history[-_REMEMBERED_PASSES:], (self._passes, place)]
        self._exchange(post=place is not None)

    def _exchange(self, *, post: bool) -> None:
        store = default_store()
        try:
            if post:
                store.set(self._key, json.dumps([self._facts, self._history, self._unposted]))
            posts = {
                rank: store.get(key) for rank, key in self._peers.items() if store.check([key])
            }
        except dist.DistError:  # the rank that holds the store has finished and left
            return
        for rank, text in posts.items():
            self._compare(rank, *json.loads(text))

    def _compare(self, rank: int, facts: Any, history: Any, unposted: str | None) -> None:
        binding = {
            name: value for name, value in self._facts.items() if name != _CONTENT and name in facts
        }
        different = differences(binding, facts, f"on rank {rank}")
        # Only a warning, as each rank may have drawn random data of its own on purpose.
        if not (different or self._warned) and self._facts.get(_CONTENT) != facts.get(_CONTENT):
            self._warned = True
            warn(
                f"the data here and on rank {rank} differ in content or order. If they are meant "
                "to be one data set, samples are lost and repeated: build it alike on every rank."
            )
        mine, theirs = dict(self._history), dict(history)
        if not different and self._unposted is None and self._passes in theirs:
            here, there = mine[self._passes], theirs[self._passes]
            # A rank that once made a pass alone is one ahead for good, and that is no fault.
            if here not in (*theirs.values(), unposted) and there not in mine.values():
                different = f"this rank is in {here}, but rank {rank} in {there}"
        if different:
            raise StateError(
                f"the ranks disagree, and would lose and repeat samples: {different}. "
                + self._remedy
            )


def channel(name: str, group: Any) -> str:
    """Where in the store the ranks of one group post about a loader."""
    return f"{name}/{'all' if group is None else derive(*dist.get_process_group_ranks(group))}"


def compare_workers(plan: Plan, world: World, run: Run) -> None:
    """For one pass of a stock loader, which all ranks start together. The later one raises."""
    if (me := run.consumer).ranks > 1 and has_process_group():
        rank_check = RankCheck(site=str(identity(plan, world, batches=True, format=1)))
        rank_check.open(
            me.rank, me.ranks, plan.options.ranks.group, _workers(plan, run), "any epoch"
        )


def _workers(plan: Plan, run: Run) -> dict[str, Any]:
    return {
        "the number of workers": run.consumer.workers if plan.needs_equal_workers(run) else None
    }
