"""Choosing the number of workers for `num_workers="auto"`."""

from typing import Any

from shardpipes import checks
from shardpipes.loader.epoch_loop import EpochLoop
from shardpipes.runtime.job import job
from shardpipes.workers.cores import cores_of_rank

_MOST_WORKERS = 16  # Each worker has its own buffers, and more rarely help one rank.
_WORKERS_WITHOUT_AGREEMENT = 4


def checked(num_workers: Any) -> int:
    """Validate `num_workers`. For "auto", return the number that suits this rank alone."""
    if not isinstance(num_workers, str):
        return checks.integer("num_workers", num_workers, 0)
    if num_workers != "auto":
        raise TypeError(f'num_workers must be an integer or "auto", not {num_workers!r}')
    return own_count()


def own_count() -> int:
    """A worker for each of this rank's cores, except one that is left to the training loop."""
    return min(max(cores_of_rank() - 1, 1), _MOST_WORKERS)


def job_count(epoch_loop: EpochLoop) -> int:
    """The number for a loader. It is the same on all ranks if it may affect their batches."""
    plan, world, own = epoch_loop.plan, epoch_loop.runtime.world(), own_count()
    if epoch_loop.lanes is not None:
        return own if plan.counted else min(own, epoch_loop.lanes)
    ranks = max(plan.options.ranks.resolve(world)[1], world.size)
    if ranks == 1:
        return own
    if plan.counted:
        run = plan.run(world, 0, _WORKERS_WITHOUT_AGREEMENT)
        if not (plan.needs_equal_workers(run) or plan.order_follows_layout(run)):
            return own
    if ranks > world.size or not job.is_shared():
        return _WORKERS_WITHOUT_AGREEMENT
    return int(job.once("num_workers", lambda: b"%d" % own))
