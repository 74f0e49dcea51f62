"""Requesting one rank's batches from its workers, from some position on."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from shardpipes.core.graph import stopping
from shardpipes.core.run import Run
from shardpipes.order.keys import span
from shardpipes.order.step_mixing import StepOrder
from shardpipes.plan.plan import Plan
from shardpipes.plan.step_mixes import was_repeat
from shardpipes.stages.cycle import empty_rank_error
from shardpipes.state import usage
from shardpipes.state.counted_pass import CountedPass
from shardpipes.state.progress import Change, Progress, Repeat
from shardpipes.state.requests import LanePosition, Opening, Request, Serve
from shardpipes.workers.pool import Workers
from shardpipes.workers.stalls import watched

# A batch, and the changes to record in the loader's `Progress` once the batch is delivered.
Delivery: TypeAlias = tuple[Any, Sequence[Change]]

_STEPS_AT_ONCE = 4096


def deliveries(plan: Plan, run: Run, progress: Progress, workers: Workers) -> Iterator[Delivery]:
    """Yield this rank's batches after `progress`. `run` must come from `progress.rest_of`."""
    if not plan.counted:
        return uncounted(plan, run, progress, partial(workers.replies, run))
    progress.counted_pass = counted = CountedPass(plan, run)
    done, steps = progress.steps_since_resume, counted.steps
    changes: Iterator[Sequence[Change]] = usage.by_step(counted, done)
    if steps.repeats_on(run.consumer.rank):
        last = steps.count - 1
        changes = (
            (*own, Repeat()) if step == last else own for step, own in enumerate(changes, done)
        )
    if plan.step_mix:
        changes = _with_repeats(changes, plan.step_mix.step_order(run)[1], run, done)
    return zip(_counted(counted, done, workers), changes, strict=False)


def _with_repeats(
    changes: Iterator[Sequence[Change]], order: StepOrder, run: Run, done: int
) -> Iterator[Sequence[Change]]:
    """Add a `Repeat` to the changes of each step in which a mix repeats a batch for this rank."""
    rank, ranks = run.rank_of_ranks
    width = ranks * _STEPS_AT_ONCE
    for start in range(run.start + done * ranks + rank, order.length, width):
        positions = span(start, min(start + width, order.length), ranks)
        repeats = set(order.repeats(positions).tolist())
        for position, own in zip(positions.tolist(), changes, strict=False):
            yield (*own, Repeat()) if position in repeats else own


def _counted(counted: CountedPass, done: int, workers: Workers) -> Iterator[Any]:
    """The batches after the first `done`. The workers take turns to make them."""
    plan, run, consumer = counted.plan, counted.run, counted.run.consumer
    steps = range(done, counted.steps.of_rank(consumer.rank))
    if workers.is_direct:
        batches = islice(plan.open(workers.seeder()(run), done).items, len(steps))
        return watched(batches, workers.options["timeout"])

    def request(step: int) -> Request:
        number, worker = divmod(step, consumer.workers)
        opening = None
        if step < done + consumer.workers:  # This is the worker's first request.
            worker_run = replace(run, consumer=replace(consumer, worker=worker))
            opening = Opening(worker_run, LanePosition(number, number), isolated=False)
        return Request(worker, worker, number, step, opening)

    return (reply[0] for _, reply in workers.replies(run, map(request, steps)) if reply)


def uncounted(
    plan: Plan, run: Run, progress: Progress, serve: Serve, reserve: int = 0
) -> Generator[Delivery]:
    """The batches of this rank's lanes, after discarding the `progress.replay` first ones."""
    if not run.named_lanes:
        progress.lanes = run.lanes
    progress.by_lane = progress.lane_progress(run)
    batches = progress.by_lane.deliveries(run, serve, reserve)
    for _, changes in islice(batches, progress.replay):
        progress.record(changes)
        progress.replay -= 1
    progress.replay = 0
    yield from _with_dealt_repeats(batches, run.dealt[0]) if run.dealt else batches
    # An endless pipe has ended, so this rank's share is empty. No single worker can tell that.
    if plan.root.endless and not stopping(plan.root) and run.consumer.ranks > 1:
        raise empty_rank_error(run.consumer, plan.root)


def _with_dealt_repeats(batches: Iterator[tuple[Any, Any]], rank: int) -> Iterator[Delivery]:
    """Add a `Repeat` to the changes of each batch that a `Deal` has repeated for this rank."""
    for batch, changes in batches:
        advance = changes[0]
        is_repeat = was_repeat(advance.positions[advance.lane].state, rank)
        yield batch, (*changes, Repeat()) if is_repeat else changes
