"""Saving and loading a loader's progress, alone or with the other ranks'."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardpipes.core.ranks import World, has_process_group
from shardpipes.core.run import Run
from shardpipes.errors import StateError, warn
from shardpipes.loader.equal_steps import gathered
from shardpipes.loader.ranks.coordinator import has_peers
from shardpipes.loader.ranks.peers import Activity, named
from shardpipes.loader.ranks.shared_pass import SharedPass
from shardpipes.plan.plan import Plan
from shardpipes.state import changes
from shardpipes.state.counted_states import CountedStates
from shardpipes.state.progress import Progress
from shardpipes.state.uncounted_states import Saved, UncountedStates
from shardpipes.state.usage import has_usage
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
        rank, ranks = plan.options.ranks.resolve(world)
        group = plan.options.ranks.group
        if not has_peers(plan, world):
            own = states.save(progress)
            parts = gathered(own, group) if gather and ranks > 1 and has_process_group() else [own]
            return {key: value for part in parts for key, value in part.items()}
        if gather:
            records = gathered((rank, states.record(progress)), group)
            return states.save(progress, {other: own for other, own in records if other != rank})
        if is_as_loaded and self._saved is not None:
            others = states.records_of_others(self._saved)
        else:
            others = _records_of_others(plan, progress, states.record(progress), shared)
        # A folder keeps just one rank's value of each key, so each rank adds a key of its own. That
        # is exact even if the ranks stand at different steps, or some have not begun.
        savers = distributed_checkpoint.saving_ranks()
        if progress.steps and savers < ranks and (missing := set(range(ranks)) - {rank, *others}):
            warn(
                f"this state lacks the position of {named(missing)}. It resumes only with the same "
                "ranks and num_workers, by replaying the epoch there. For a complete one, call "
                "state_dict(gather=True) on all ranks."
            )
        return states.save(progress, others, with_own_key=savers > 0)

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
        if plan.counted and progress.usage:
            progress.usage = progress.usage.kept_by(run.consumer.rank)
        self._saved = reader.saved if isinstance(reader, UncountedStates) else None
        progress.loaded, progress.others_have_begun = True, bool(self._saved and self._saved.begun)
        return progress


def _records_of_others(
    plan: Plan, progress: Progress, own: dict[str, Any], shared: SharedPass | None
) -> dict[int, dict[str, Any]]:
    """The other ranks' records from their latest pass, if this rank's is `own`."""
    if shared is None:
        return {}
    if not progress.steps:
        return _records_at_epoch_start(plan, progress.epoch, own, shared)
    if progress.epoch != shared.epoch or progress.steps > shared.step:
        return {}
    positions = shared.positions_of_others(progress.steps)
    # A position from a later step would make a resume skip samples, so it counts as missing.
    return {rank: known.fields for rank, known in positions.items() if not known.is_too_late}


def _records_at_epoch_start(
    plan: Plan, epoch: int, own: dict[str, Any], shared: SharedPass
) -> dict[int, dict[str, Any]]:
    """The other ranks are at the start of `epoch` too, so only their usage needs a record.

    The exception is a rank that is still in the last epoch, because that ended unevenly.
    """
    has_finished = shared.status.activity is Activity.FINISHED and epoch == shared.epoch + 1
    may_be_ahead = has_finished and shared.ended_unevenly
    if not (may_be_ahead or has_usage(plan)):
        return {}
    is_first_step = (epoch, 0) == (shared.epoch, shared.first_step)
    at_start = {name: value for name, value in own.items() if name != "usage"}
    records = {}
    for rank, position in shared.positions_of_others(0 if is_first_step else shared.step).items():
        if may_be_ahead and not position.has_finished:
            records[rank] = position.fields
        else:
            usage = position.fields.get("usage")
            records[rank] = at_start | ({"usage": usage} if usage else {})
    return records
