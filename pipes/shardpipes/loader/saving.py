"""Saving and loading a loader's progress, alone or with the other ranks'."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from shardpipes.core.ranks import World, has_process_group
from shardpipes.core.run import Run
from shardpipes.errors import StateError, warn
from shardpipes.loader.state_exchange import StateExchange
from shardpipes.plan.plan import Plan
from shardpipes.runtime.rank_check import channel
from shardpipes.state import changes
from shardpipes.state.counted_states import CountedStates
from shardpipes.state.progress import Progress
from shardpipes.state.states import Misfit
from shardpipes.state.uncounted_states import UncountedStates
from shardpipes.torch_compat import distributed_checkpoint, hooks


class Saving:
    """`name` is the same for the loaders of all ranks."""

    def __init__(self, name: str) -> None:
        self._name, self._exchange = name, StateExchange()
        self.unused = True  # until the loader has begun a pass, or has been moved
        self.together = False  # whether all ranks always save at once

    def save(
        self, plan: Plan, world: World, run: Run, progress: Progress, *, gather: bool
    ) -> dict[str, Any]:
        if plan.counted:
            return CountedStates(plan, world, run).save(progress)
        unused = not gather and (self.unused or distributed_checkpoint.is_loading())
        state = UncountedStates(plan, world, run).save(progress, unused=unused)
        rank, ranks = plan.options.ranks.resolve(world)
        others: list[Any] = []
        if gather and has_process_group():
            group = plan.options.ranks.group
            others = [None] * dist.get_world_size(group)
            dist.all_gather_object(others, state, group)
        elif progress.steps and _has_peers(plan, world) and hooks.is_saving():
            name = channel(self._name, plan.options.ranks.group)
            self._exchange.post(name, rank, progress, state, asked=True)
            if rank == 0 or os.environ.get("LOCAL_RANK") == "0":  # each node may save for itself
                others = self._exchange.collect(name, list(range(ranks)), progress)
        return {name: value for one in [*others, state] for name, value in one.items()}

    def load(
        self,
        plan: Plan,
        world: World,
        run: Run,
        states: Sequence[Mapping[str, Any]],
        *,
        allow_changes: bool,
    ) -> Progress:
        kind = CountedStates if plan.counted else UncountedStates
        try:
            progress = kind(plan, world, run).load(states)
        except Misfit as misfit:
            if not allow_changes:
                raise StateError(f"{str(misfit).rstrip('.')}. {changes.HINT}") from None
            kind = CountedStates if "position" in states[0] else UncountedStates
            progress, said = kind(plan, world, run).load_changed(states)
            warn(f"going on at step {progress.steps} of epoch {progress.epoch}, where {said}")
        progress.loaded, self.unused = True, False
        return progress

    def offering(self, plan: Plan, world: World, run: Run) -> Callable[[Progress], None] | None:
        """What posts this rank's place, if another may save it without a word to this one."""
        alone = not self.together and hooks.may_save_alone()
        if plan.counted or not (alone and _has_peers(plan, world)):
            return None
        states, name = (
            UncountedStates(plan, world, run),
            channel(self._name, plan.options.ranks.group),
        )
        rank = plan.options.ranks.resolve(world)[0]

        def offer(progress: Progress) -> None:
            with suppress(StateError):  # which is raised if the state is ever asked for
                self._exchange.post(name, rank, progress, states.save(progress), asked=False)

        return offer


def _has_peers(plan: Plan, world: World) -> bool:
    return has_process_group() and 1 < plan.options.ranks.resolve(world)[1] <= world.size
