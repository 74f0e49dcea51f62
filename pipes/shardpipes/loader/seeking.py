"""Moving through an epoch without delivering: a seek on counted pipes, a replay on others."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from tqdm import tqdm

from shardpipes.core.run import Run
from shardpipes.loader.deliveries import Delivery
from shardpipes.plan.plan import Plan
from shardpipes.state.progress import Progress

Deliver = Callable[[Progress], Iterator[Delivery]]

_QUIET_SECONDS = 1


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
    """`known` are places in one epoch on this layout, of which the first is the current one."""
    now = known[0]
    if _began_here(plan, run, now):
        known = [*known, Progress(now.epoch, lanes=now.lanes, fixed_streams=now.fixed_streams)]
    earlier = [one for one in known if one.steps <= step]
    if not earlier:
        raise IndexError(
            f"step {step} was made on another layout or with another mix; this loader took epoch "
            f"{now.epoch} up at step {min(one.steps for one in known)}. Use the setting that "
            "made it."
        )
    progress = max(earlier, key=lambda one: one.steps).copy()
    if plan.counted:
        progress.steps = step
    with _bar(step - progress.steps) as bar:
        for batch, _ in deliver(progress):
            if progress.steps == step:
                return batch
            progress.steps += 1
            bar.update()
    raise IndexError(f"this rank has no step {step} in epoch {now.epoch}")


def _pass_over(plan: Plan, run: Run, progress: Progress, most: int, deliver: Deliver) -> int:
    before = progress.steps
    if plan.counted:
        end = progress.steps_before + plan.steps(progress.rest_of(run)).count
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
    if not (plan.counted and progress.steps_before):
        return not progress.steps_before
    whole = plan.steps(Progress(progress.epoch, lanes=progress.lanes).rest_of(run))
    began_on = progress.lanes or run.lanes
    alike = (began_on.ranks, began_on.batch) == (run.lanes.ranks, run.lanes.batch)
    return alike and whole.position(progress.steps_before) == progress.start


def _bar(total: int) -> Any:
    return tqdm(total=total, desc="replaying", unit="batch", delay=_QUIET_SECONDS, leave=False)
