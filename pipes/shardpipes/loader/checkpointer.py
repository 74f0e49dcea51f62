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
from shardpipes.state.uncounted_states import UncountedStates
from shardpipes.state.validation import PipeMismatch
from shardpipes.torch_compat import distributed_checkpoint, hooks


class Checkpointer:
    """Makes and loads one loader's states. `name` identifies that loader on all ranks."""

    def __init__(self, name: str) -> None:
        self._name, self._exchange = name, StateExchange()
        self.unused = True  # True until the loader begins a pass, loads a state or skips.
        self.saves_together = False  # Whether all ranks always save at the same time.

    def save(
        self, plan: Plan, world: World, run: Run, progress: Progress, *, gather: bool
    ) -> dict[str, Any]:
        """The state dict for `progress`.

        An uncounted pipe's state includes the other ranks' records with `gather`, or if a trainer
        is about to save only this rank's state.
        """
        if plan.counted:
            return CountedStates(plan, world, run).save(progress)
        # The state of an unused loader may be meant as a template to load into.
        unused = not gather and (
            distributed_checkpoint.is_loading()
            or (self.unused and not distributed_checkpoint.is_saving())
        )
        state = UncountedStates(plan, world, run).save(progress, unused=unused)
        rank, ranks = plan.options.ranks.resolve(world)
        others: list[Any] = []
        if gather and has_process_group():
            group = plan.options.ranks.group
            others = [None] * dist.get_world_size(group)
            dist.all_gather_object(others, state, group)
        elif progress.steps and _has_peers(plan, world) and hooks.is_saving():
            name = channel(self._name, plan.options.ranks.group)
            self._exchange.post(name, rank, progress, state, for_checkpoint=True)
            if rank == 0 or os.environ.get("LOCAL_RANK") == "0":  # Each node may save its own copy.
                others = self._exchange.collect(name, list(range(ranks)), progress)
        return {
            name: value for rank_state in [*others, state] for name, value in rank_state.items()
        }

    def load(
        self,
        plan: Plan,
        world: World,
        run: Run,
        states: Sequence[Mapping[str, Any]],
        *,
        allow_changes: bool,
    ) -> Progress:
        states_class = CountedStates if plan.counted else UncountedStates
        try:
            progress = states_class(plan, world, run).load(states)
        except PipeMismatch as mismatch:
            if not allow_changes:
                raise StateError(f"{str(mismatch).rstrip('.')}. {changes.HINT}") from None
            states_class = CountedStates if "position" in states[0] else UncountedStates
            progress, description = states_class(plan, world, run).load_changed(states)
            warn(
                f"resuming at step {progress.steps} of epoch {progress.epoch}, where {description}"
            )
        progress.loaded, self.unused = True, False
        return progress

    def state_poster(self, plan: Plan, world: World, run: Run) -> Callable[[Progress], None] | None:
        """A function that posts this rank's state to the store, or None if there is no need.

        It is needed after every step if a trainer lets another rank save without telling this one.
        """
        alone = not self.saves_together and hooks.may_save_alone()
        if plan.counted or not (alone and _has_peers(plan, world)):
            return None
        states, name = (
            UncountedStates(plan, world, run),
            channel(self._name, plan.options.ranks.group),
        )
        rank = plan.options.ranks.resolve(world)[0]

        def post(progress: Progress) -> None:
            with suppress(StateError):  # `state_dict()` raises it, if that is ever called.
                self._exchange.post(
                    name, rank, progress, states.save(progress), for_checkpoint=False
                )

        return post


def _has_peers(plan: Plan, world: World) -> bool:
    """Whether the pipe is split over other ranks that the process group can reach."""
    return has_process_group() and 1 < plan.options.ranks.resolve(world)[1] <= world.size
