"""Checking that all ranks split the same order, without ever waiting for another rank.

Each rank posts facts such as its seed and batch size to the process group's store, and now and then
reads the posts of its two neighbours. Of two ranks, the one that starts later sees a difference at
once, and the other sees it some steps later.
"""

import json
import os
from collections import Counter
from typing import Any

import torch.distributed as dist

from shardpipes.callstack import user_location
from shardpipes.core.ranks import World, has_process_group
from shardpipes.core.recipes import commits_of
from shardpipes.core.run import Run
from shardpipes.errors import StateError
from shardpipes.order.keys import derive
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_batch
from shardpipes.state.identity import differences, identity
from shardpipes.torch_compat.torch_internals import collectives_begun, default_store

_REMEMBERED_PASSES = 8
_REMEDY_FOR_TORCH = (
    "Build the same pipe and loader on every rank, and call set_epoch on all of them or none."
)
_REMEDY = (
    f"{_REMEDY_FOR_TORCH} Call load_state_dict and skip on all of them too. If the ranks saved at "
    "different steps, give each the list of all their states."
)
_CONTENT, _COMMITS = "the content", "the commit on the Hub"
_LOADED = " after a load or skip"  # This ends the label of such a pass.
_made_at: Counter[str] = Counter()  # How many checks each line of the user's code has made.


class RankCheck:
    """Compares one loader with its counterparts on other ranks, and raises if they differ."""

    def __init__(self, remedy: str = _REMEDY, site: str | None = None) -> None:
        self._remedy = remedy
        # Loaders are matched across ranks by the line that made them. A plain count would not do,
        # because one rank may make a loader that the others don't.
        self.name = _unique_name(user_location() if site is None else site)
        self._peers: dict[int, str] = {}  # The store's key for each neighbouring rank.
        self._key = ""  # The store's key for this rank.
        self._facts: dict[str, Any] = {}
        self._passes = 0
        self._history: list[tuple[int, str]] = []  # The number and label of recent passes.
        self._unconfirmed: str | None = None  # The label of a pass that is not yet in the history.
        self._has_retried = self._can_load = False
        self._epoch_check = EpochCheck()

    def note_retry(self) -> None:
        """Note a load of the position that this rank was at. One rank may do that alone."""
        self._has_retried = True

    def begin(
        self, plan: Plan, world: World, run: Run, lanes: int | None, start: int, *, loaded: bool
    ) -> None:
        """Begin a pass of `sp.DataLoader`. `start` is the global position at which it resumed.

        `loaded` says whether the pass follows `load_state_dict` or `skip`.
        """
        rank, ranks = run.rank_of_ranks
        if ranks == 1 or not has_process_group():
            return
        self._can_load = True
        facts, varies = _facts(plan, world, run, lanes), plan.varies or start
        label = f"epoch {run.seeds.epoch} from position {start}" if varies else "any epoch"
        if not plan.counted:
            label += _LOADED if loaded else ""
            # Training needs equal steps, and ranks can hand over only batches of one size.
            if plan.shuffled and not plan.root.endless:
                facts["the batch size"] = [stage.size for stage in plan.stages if is_batch(stage)]
        self.open(rank, ranks, plan.options.ranks.group, facts, label)

    def open(self, rank: int, ranks: int, group: Any, facts: dict[str, Any], label: str) -> None:
        """Begin a pass: post `facts` and `label`, and compare them with the neighbours'.

        `facts` must be equal on all ranks. `label` identifies this pass, for example by its epoch.
        """
        if ranks == 1 or not has_process_group():
            return
        name = channel(self.name, group)
        self._key = f"{name}/{rank}"
        self._peers = {peer: f"{name}/{peer}" for peer in {(rank + 1) % ranks, (rank - 1) % ranks}}
        self._facts, self._unconfirmed = facts | {"the number of ranks": ranks}, label
        self._epoch_check.begin(name, label.removesuffix(_LOADED))
        self._exchange(post=True)

    def step(self, delivered: int) -> None:
        """Compare again at steps 2, 4, 8 and so on. A peek at one batch is not a pass."""
        if self._peers and delivered > 1 and delivered & (delivered - 1) == 0:
            self.confirm()

    def confirm(self) -> None:
        """Add the current pass to the history, if it is not there yet, and compare again."""
        if not self._peers:
            return
        label, self._unconfirmed = self._unconfirmed, None
        if label is not None:
            self._passes += 1
            self._history = [*self._history[-_REMEMBERED_PASSES:], (self._passes, label)]
        self._exchange(post=label is not None)
        if (error := self._epoch_check.error()) is not None:
            raise StateError(error)

    def _exchange(self, *, post: bool) -> None:
        store = default_store()
        try:
            if post:
                own = [self._facts, self._history, self._unconfirmed, self._has_retried]
                store.set(self._key, json.dumps(own))
            posts = {
                rank: store.get(key) for rank, key in self._peers.items() if store.check([key])
            }
        except dist.DistError:  # The rank that hosts the store has exited.
            return
        for rank, text in posts.items():
            self._compare(rank, *json.loads(text))

    def _compare(
        self, rank: int, facts: Any, history: Any, unconfirmed: str | None, has_retried: bool
    ) -> None:
        is_same_pass = not (unconfirmed or self._unconfirmed) and history[-1][0] == self._passes
        if self._can_load and self._facts[_COMMITS] != facts[_COMMITS] and not is_same_pass:
            return  # A state brings its own commits, and the other rank may be about to load it.
        must_match = {
            name: value for name, value in self._facts.items() if name != _CONTENT and name in facts
        }
        different = differences(must_match, facts, f"on rank {rank}")
        if not different and self._facts.get(_CONTENT) != facts.get(_CONTENT):
            raise StateError(
                f"the data here and on rank {rank} differ in content or order, so the ranks would "
                "lose and repeat samples. Build it in the same way on every rank, with the same "
                "seed. If each rank has data of its own on purpose, write .unsharded() in place of "
                ".sharding_filter(), or give sp.source the same fingerprint= on all of them."
            )
        ignored = _LOADED if has_retried or self._has_retried else ""
        own_passes, peer_passes = (
            {number: label.removesuffix(ignored) for number, label in passes}
            for passes in (self._history, history)
        )
        unconfirmed = unconfirmed and unconfirmed.removesuffix(ignored)
        if not different and self._unconfirmed is None and self._passes in peer_passes:
            here, there = own_passes[self._passes], peer_passes[self._passes]
            # A rank that once made a pass alone stays one pass ahead, which is not an error.
            if (
                here not in (*peer_passes.values(), unconfirmed)
                and there not in own_passes.values()
            ):
                different = f"this rank is in {here}, but rank {rank} in {there}"
        if different:
            raise StateError(
                f"the ranks disagree, and would lose and repeat samples: {different}. "
                + self._remedy
            )


class EpochCheck:
    """Notices that one rank has made a pass alone before training, and so is an epoch ahead.

    Counting passes can't tell that rank from a fast one. But ranks that train together begin a pass
    after equally many collectives, so passes are matched by that number.
    """

    def __init__(self) -> None:
        self._unchecked: tuple[str, int, str] | None = None  # A pass's name, collectives and label.
        self._checks = 0

    def begin(self, name: str, label: str) -> None:
        """Note a new pass. `name` identifies the loader on all ranks, and `label` the epoch."""
        if self._checks < _REMEMBERED_PASSES:
            self._unchecked = name, sum(collectives_begun().values()), label

    def error(self) -> str | None:
        """Compare the latest pass once a collective has followed it. The later rank gets a text."""
        if self._unchecked is None or self._unchecked[1] == sum(collectives_begun().values()):
            return None
        (name, collectives, here), self._unchecked = self._unchecked, None
        is_first, self._checks = not self._checks, self._checks + 1
        key = _unique_name(f"{name} after {collectives} collectives")
        try:
            posted = default_store().compare_set(key, "", json.dumps([here, is_first]))
        except dist.DistError:  # The rank that hosts the store has exited.
            return None
        there, is_first_there = json.loads(posted)
        # Later passes may differ on purpose, if uneven ranks each repeat their loader.
        if here == there or not (is_first or is_first_there):
            return None
        return (
            f"the ranks disagree, and lose and repeat samples: this rank trains on {here}, but "
            f"another on {there}. Each pass is an epoch, even if one rank makes it alone. Make "
            "that pass on every rank, or call set_epoch(n) on all of them before each epoch."
        )


def _unique_name(site: str) -> str:
    """A name for the store that all ranks give to their n-th check from `site`."""
    _made_at[site] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return f"shardpipes/{derive(attempt, site, _made_at[site]):016x}"


def channel(name: str, group: Any) -> str:
    """The prefix of the store's keys for one loader and one process group."""
    return f"{name}/{'all' if group is None else derive(*dist.get_process_group_ranks(group))}"


def compare_pass(plan: Plan, world: World, run: Run, loader_seed: int) -> None:
    """Compare a pass of torch's `DataLoader` across the ranks.

    All ranks start such a pass together, and with one seed. Of two that differ, the later raises.
    """
    site, ranks = f"torch's loader with {loader_seed}", plan.options.ranks
    if ranks.size not in (None, 1, world.size):
        # Several ranks then have the same `rank=`, and they may well read different pipes.
        site += str(identity(plan, world, batches=True, format=1))
    rank_check = RankCheck(_REMEDY_FOR_TORCH, site)
    if run.rank_of_ranks[1] > 1:
        by_epoch = plan.varies and (plan.seed is not None or run.seeds.loader is None)
        facts = _facts(plan, world, run, None)
        facts["the epoch"] = run.seeds.epoch if by_epoch else "not set"
        rank_check.open(*run.rank_of_ranks, ranks.group, facts, "any epoch")


def _facts(plan: Plan, world: World, run: Run, lanes: int | None) -> dict[str, Any]:
    """What must be equal on all ranks for them to split one order."""
    facts = identity(plan, world, batches=plan.counted and not plan.elastic)
    needs_equal_workers = plan.needs_equal_workers(run)
    if not lanes:
        facts["the number of workers"] = run.consumer.workers if needs_equal_workers else None
    facts |= {
        _COMMITS: " and ".join(commit for _, commit in commits_of(plan.root)),
        "the number of lanes": lanes,
        "data": identity(plan, world, batches=False, format=1)["data"],
        _CONTENT: facts["data"],
        "the remainder": "drop_last" if plan.batch and plan.batch.drop_last else run.remainder,
        "the batch size": plan.batch.size if plan.batch else None,
    }
    if not plan.counted:
        workers = run.lanes.workers if needs_equal_workers else None
        facts[f"the num_workers that epoch {run.seeds.epoch} began with"] = workers
    return facts
