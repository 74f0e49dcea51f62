"""Saving and loading a loader's progress, alone or with the other ranks'."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.errors import StateError, warn
from shardpipes.loader.ranks.shared_pass import SharedPass, has_peers
from shardpipes.plan.plan import Plan
from shardpipes.state import changes
from shardpipes.state.counted_states import CountedStates
from shardpipes.state.progress import Progress
from shardpipes.state.uncounted_states import Saved, UncountedStates
from shardpipes.state.validation import PipeMismatch
from shardpipes.torch_compat import distributed_checkpoint


class Checkpointer:
    """Makes and loads one loader's states."""

    def __init__(self) -> None:
        self._saved: Saved | None = None  # What the last load read of an uncounted pipe's ranks.

    def save(
        self,
        plan: Plan,
        world: World,
        run: Run,
        progress: Progress,
        shared: SharedPass | None,
        *,
        is_as_loaded: bool,
        gather: bool,
    ) -> dict[str, Any]:
        """The state dict for `progress`. `shared` is the loader's latest pass with other ranks."""
        if plan.counted:
            return CountedStates(plan, world, run).save(progress)
        states = UncountedStates(plan, world, run)
        if not has_peers(plan, world):
            return states.save(progress)
        rank = plan.options.ranks.resolve(world)[0]
        if gather:
            group = plan.options.ranks.group
            gathered: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(gathered, (rank, states.record(progress)), group)
            return states.save(progress, {other: own for other, own in gathered if other != rank})
        # A folder keeps one rank's value of each key. There the other ranks add their own records,
        # which are exact even if they stand at other steps than rank 0.
        if rank and distributed_checkpoint.is_saving_on_all_ranks():
            return states.save(progress)
        if is_as_loaded and self._saved is not None:
            return states.save(progress, states.records_of_others(self._saved))
        return states.save(progress, shared.records_of_others(progress) if shared else {})

    def load(
        self,
        plan: Plan,
        world: World,
        run: Run,
        states: Sequence[Mapping[str, Any]],
        *,
        allow_changes: bool,
    ) -> Progress:
        reader = (CountedStates if plan.counted else UncountedStates)(plan, world, run)
        try:
            progress = reader.load(states)
        except PipeMismatch as mismatch:
            if not allow_changes:
                raise StateError(f"{str(mismatch).rstrip('.')}. {changes.HINT}") from None
            reader = (CountedStates if "position" in states[0] else UncountedStates)(
                plan, world, run
            )
            progress, description = reader.load_changed(states)
            warn(
                f"resuming at step {progress.steps} of epoch {progress.epoch}, where {description}"
            )
        self._saved = reader.saved if isinstance(reader, UncountedStates) else None
        progress.loaded = True
        return progress
