"""`skip` and `batch_at`, which seek on counted pipes and replay the batches on others."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from tqdm import tqdm

from shardpipes.core.run import Run
from shardpipes.loader.deliveries import Delivery
from shardpipes.plan.plan import Plan
from shardpipes.state.progress import Progress

Deliver = Callable[[Progress], Iterator[Delivery]]

_QUIET_SECONDS = 1  # A shorter replay shows no progress bar.


def skipped(plan: Plan, run: Run, progress: Progress, count: int, deliver: Deliver) -> Progress:
    """The progress `count` batches later, which may be in a later epoch."""
    progress = progress.copy()
    while count := count - _pass_over(plan, run, progress, count, deliver):
        if not progress.steps:
            raise ValueError(f"can't skip {count} more batches, as epoch {progress.epoch} has none")
        progress = Progress(progress.epoch + 1)
    progress.loaded = True
    return progress


def batch_at(plan: Plan, run: Run, known: list[Progress], step: int, deliver: Deliver) -> Any:
    """The batch at `step`, reached from the nearest of the `known` positions before it.

    Those positions are all in one epoch on this layout, and the first is the current one.
    """
    current = known[0]
    if _began_here(plan, run, current):
        known = [
            *known,
            Progress(current.epoch, lanes=current.lanes, fixed_streams=current.fixed_streams),
        ]
    earlier = [position for position in known if position.steps <= step]
    if not earlier:
        resumed_at = min(position.steps for position in known)
        raise IndexError(
            f"step {step} was made with other ranks, another batch size or another mix; this "
            f"loader resumed epoch {current.epoch} at step {resumed_at}. To get that batch, use a "
            "loader with the settings that made it."
        )
    progress = max(earlier, key=lambda position: position.steps).copy()
    if plan.counted:
        progress.steps = step
    with _bar(step - progress.steps) as bar:
        for batch, _ in deliver(progress):
            if progress.steps == step:
                return batch
            progress.steps += 1
            bar.update()
    raise IndexError(f"this rank has no step {step} in epoch {current.epoch}")


def _pass_over(plan: Plan, run: Run, progress: Progress, most: int, deliver: Deliver) -> int:
    """Advance `progress` by up to `most` steps within its epoch, and return how many it made."""
    before = progress.steps
    if plan.counted:
        end = progress.steps_before_resume + plan.steps(progress.rest_of(run)).count
        progress.steps = min(before + most, end)
    elif most:
        with _bar(most) as bar:
            for _, changes in islice(deliver(progress), most):
                progress.record(changes)
                progress.steps += 1
                bar.update()
    return progress.steps - before


def _began_here(plan: Plan, run: Run, progress: Progress) -> bool:
    """Whether the steps before a resume were those that this layout would have made."""
    if progress.changed or progress.resizes:
        return False
    if not (plan.counted and progress.steps_before_resume):
        return not progress.steps_before_resume
    from_start = plan.steps(Progress(progress.epoch, lanes=progress.lanes).rest_of(run))
    began_on = progress.lanes or run.lanes
    same_layout = (began_on.ranks, began_on.batch) == (run.lanes.ranks, run.lanes.batch)
    return same_layout and from_start.position(progress.steps_before_resume) == progress.start


def _bar(total: int) -> Any:
    return tqdm(total=total, desc="replaying", unit="batch", delay=_QUIET_SECONDS, leave=False)
