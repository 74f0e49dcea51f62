"""A rank's batches from some progress on, each with what delivering it changes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from shardpipes.core.graph import stopping
from shardpipes.core.run import Run
from shardpipes.plan.plan import Plan
from shardpipes.stages.cycle import rank_ran_dry
from shardpipes.state import usage
from shardpipes.state.progress import Change, Progress
from shardpipes.state.requests import LanePosition, Opening, Request
from shardpipes.workers.pool import Workers

Delivery: TypeAlias = tuple[Any, Sequence[Change]]


def deliveries(plan: Plan, run: Run, progress: Progress, workers: Workers) -> Iterator[Delivery]:
    """`run` is the rest of `progress`."""
    if plan.counted:
        done = progress.steps_here
        return zip(_counted(plan, run, done, workers), usage.by_step(plan, run, done), strict=False)
    if not run.named_lanes:
        progress.lanes = run.lanes
    progress.by_lane = progress.lanes_on(run)
    return _uncounted(plan, run, progress, workers)


def _counted(plan: Plan, run: Run, done: int, workers: Workers) -> Iterator[Any]:
    me = run.consumer
    steps = range(done, plan.steps(run).of_rank(me.rank))
    if workers.is_direct:
        return islice(plan.open(run, done).items, len(steps))

    def request(step: int) -> Request:
        number, worker = divmod(step, me.workers)
        opening = None
        if step < done + me.workers:
            its_run = replace(run, consumer=replace(me, worker=worker))
            opening = Opening(its_run, LanePosition(number, number), isolated=False)
        return Request(worker, worker, number, step, opening)

    return (reply[0] for _, reply in workers.replies(run, map(request, steps)) if reply)


def _uncounted(plan: Plan, run: Run, progress: Progress, workers: Workers) -> Iterator[Delivery]:
    batches = progress.lanes_on(run).deliveries(run, partial(workers.replies, run))
    for _, changes in islice(batches, progress.replay):
        progress.record(changes)
        progress.replay -= 1
    progress.replay = 0
    yield from batches
    # No worker can tell by itself that the others of its rank have nothing either.
    if plan.root.endless and not stopping(plan.root) and run.consumer.ranks > 1:
        raise rank_ran_dry(run.consumer, plan.root)
