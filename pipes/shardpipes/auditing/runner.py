"""`sp.audit`, which runs a pipe for every worker of every rank, one after the other."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, TypeVar
from unittest import mock

import numpy as np
from tqdm import tqdm

from shardpipes import checks
from shardpipes.auditing.levelling import Levelled, as_sent, of_counted, of_step_mix, of_uncounted
from shardpipes.auditing.meters import Label, Trace
from shardpipes.auditing.origins import Memory, Origins
from shardpipes.auditing.report import AuditReport
from shardpipes.core.graph import having, rewrite, walk
from shardpipes.core.ranks import Ranks, World
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect
from shardpipes.loader.ranks.rules import Rules
from shardpipes.order.lanes import Lanes
from shardpipes.order.levelling import WHOLE
from shardpipes.order.resized_batches import Resize
from shardpipes.order.schedule import Schedule
from shardpipes.pipe import Pipe
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_shard
from shardpipes.plan.switching import with_own_sources
from shardpipes.torch_compat.torch_internals import as_worker

T = TypeVar("T")
Steps = list[Origins]  # the origins of each batch
# A lane's key: a rank and the lane's number. The rank is 0 unless each rank reads the whole epoch.
Lane = tuple[int, int]


def audit(
    pipe: Pipe[Any],
    *,
    world_size: int,
    num_workers: int,
    epochs: int = 2,
    label: Label = None,
    lanes: int | None = None,
) -> AuditReport:
    """Run the pipe as each worker of each rank would, in this process, and report what they got.

    Their samples are compared with those of a single process with no cache or other shortcut. The
    steps are those of `sp.DataLoader(pipe, batch_size=None)` under a process group.

    Args:
        pipe: A pipe that ends. Use `take` on large data.
        world_size: The number of ranks.
        num_workers: The number of workers on each rank.
        epochs: The number of epochs to run. It takes two to see whether their orders differ.
        label: A function that gives a sample's label, for the report's plot.
        lanes: As for `sp.DataLoader`.

    Examples:
        >>> pipe = sp.source(range(100)).shuffle().sharding_filter().batch(8)
        >>> report = sp.audit(pipe, world_size=4, num_workers=2)
        >>> report.lost, report.duplicated, report.steps_per_rank
        (0, 0, [4, 4, 4, 4])
    """
    return run_audit(pipe, world_size, num_workers, epochs, label, lanes, progress=False)


def run_audit(
    pipe: Pipe[Any],
    ranks: int,
    workers: int,
    epochs: int,
    label: Label,
    lanes: int | None,
    *,
    progress: bool,
) -> AuditReport:
    """Do the work of `audit`. With `progress`, show a progress bar on a terminal."""
    if not isinstance(pipe, Pipe):
        raise TypeError(f"audit takes a pipe, not a {type(pipe).__name__}")
    ranks, epochs = checks.integer("world_size", ranks), checks.integer("epochs", epochs)
    workers = max(checks.integer("num_workers", workers, 0), 1)
    plan = Plan(rewrite(pipe._graph, _on_any_rank))
    if plan.root.endless:
        raise ValueError("the pipe never ends; audit it before cycle(), or add header(limit)")
    reference_plan = Plan(rewrite(plan.graph, _dropping_nothing))
    distribution = World.current().distribution
    copies = ranks if plan.distribution(World.current()) == "random_seed_offset" else 1
    if (lanes := checks.optional_integer("lanes", lanes)) is not None:
        plan.check_lanes()
    # Each lane has caches of its own, which last from epoch to epoch.
    plans: defaultdict[Lane, Plan] = defaultdict(
        lambda: Plan(
            rewrite(with_own_sources(plan.graph) if lanes else plan.graph, _with_empty_cache)
        )
    )
    memories: defaultdict[Lane, Memory] = defaultdict(dict)
    results, orders = [], []
    with tqdm(
        total=epochs * (ranks + 1), desc="auditing", disable=None if progress else True
    ) as bar:
        for epoch in range(epochs):
            traces: dict[Lane, Trace] = {}
            by_worker: dict[tuple[int, int], list[Trace]] = {}
            by_rank, sizes = [], []
            for rank in range(ranks):
                run = plan.run(World(rank, ranks, distribution), 0, workers, epoch=epoch)
                run = plan.in_lanes(run, lanes).seeded(draws=0)
                # Each worker reads a counted pipe once, whatever lanes its order is cut into.
                readers = Lanes(run.consumer.ranks, workers) if plan.counted else run.lanes
                schedule, by_lane = Schedule(readers.count, run.consumer.ranks), {}
                rules, sizes_by_lane = Rules.of(plan, run, ranks), {}
                by_worker |= {(rank, worker): [] for worker in range(workers)}
                for number, worker in schedule.workers_of(run.consumer.rank, workers).items():
                    if (lane := (rank - run.consumer.rank, number)) not in traces:
                        traces[lane] = Trace(plans[lane], label, memories[lane])
                        consumer = replace(run, lanes=readers).of_lane(number).consumer
                        with _as_consumer(rank, ranks, worker, workers, pipe):
                            traces[lane].record(replace(run, consumer=consumer))
                    by_worker[rank, worker].append(traces[lane])
                    by_lane[number] = steps = traces[lane].steps
                    sizes_by_lane[number] = as_sent(
                        traces[lane].sizes or [WHOLE] * len(steps), rules
                    )
                by_rank.append(_steps_of_rank(schedule, run.consumer.rank, by_lane))
                sizes.append(_steps_of_rank(schedule, run.consumer.rank, sizes_by_lane))
                bar.update()
            if plan.step_mix:
                levelled = of_step_mix(plan, run, by_rank)
            elif plan.counted:
                levelled = of_counted(plan, run, ranks)
            else:
                levelled = of_uncounted(sizes, rules)
            reference_run = reference_plan.run(World(0, 1, distribution), epoch=epoch)
            reference_run = reference_run.needing(plain=True).seeded(draws=0)
            if plan.step_mix and run.lanes.fixed:  # Where it ends depends on the ranks.
                resize = Resize(0, run.consumer.ranks, workers)
                reference_run = replace(reference_run, resizes=(resize,))
            with _as_consumer(0, 1, 0, 1, pipe):
                reference = Trace(reference_plan, None, {})
                reference.record(replace(reference_run, lanes=run.lanes))
            bar.update()
            orders.append([[origin.identity for origin in chain(*steps)] for steps in by_rank])
            results.append(_measure(plan, by_worker, by_rank, levelled, reference, copies))
    worst = max(results, key=lambda result: (result.lost + result.duplicated, result.would_hang))
    least_level = max(results, key=lambda result: result.would_hang)
    return replace(
        worst,
        lost=max(result.lost for result in results),
        duplicated=max(result.duplicated for result in results),
        repeated=max(result.repeated for result in results),
        steps_per_rank=least_level.steps_per_rank,
        own_steps_per_rank=least_level.own_steps_per_rank,
        epochs_differ=all(a != b for a, b in pairwise(orders)) if epochs > 1 else None,
    )


def _on_any_rank(stage: Stage) -> Stage:
    """Clear the `rank=`, `world_size=` and `group=` of a `sharding_filter`."""
    if is_shard(stage):
        return replace(stage, options=replace(stage.options, ranks=Ranks()))
    return stage


def _dropping_nothing(stage: Any) -> Any:
    """Turn off `remainder=` and `drop_last=`, so that their effect shows in the report."""
    if is_shard(stage):
        return replace(stage, options=replace(stage.options, remainder="keep"))
    return replace(stage, drop_last=False) if Behaviour.DROPS_LAST in stage.traits else stage


def _with_empty_cache(stage: Any) -> Any:
    return replace(stage, held={}) if Behaviour.REMEMBERS in stage.traits else stage


@contextmanager
def _as_consumer(rank: int, ranks: int, worker: int, workers: int, pipe: Any) -> Iterator[None]:
    """Let users' code see the rank and the worker that it would see in a real job."""
    environment = mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks))
    with environment, as_worker(worker, workers, pipe):
        yield


def _steps_of_rank(schedule: Schedule, rank: int, lanes: dict[int, list[T]]) -> list[T]:
    """The batches that a rank gets from its lanes, in the order in which it gets them."""
    turns = -(-max(map(len, lanes.values())) * schedule.lanes // schedule.ranks)
    slots = (divmod(schedule.position(rank, turn), schedule.lanes) for turn in range(turns))
    return [lanes[lane][number] for number, lane in slots if number < len(lanes[lane])]


def _measure(
    plan: Plan,
    by_worker: dict[tuple[int, int], list[Trace]],
    by_rank: list[Steps],
    levelled: Levelled,
    reference: Trace,
    copies: int,
) -> AuditReport:
    """Compare one epoch with `reference`, each of whose samples should come `copies` times."""
    everything = list(chain(*reference.steps))
    expected = Counter(origin.identity for origin in everything * copies)
    delivered = Counter(origin.identity for steps in by_rank for origin in chain(*steps))
    delivered -= Counter(
        origin.identity
        for rank, step in chain(levelled.dropped, levelled.copies)
        for origin in by_rank[rank][step]
    )
    lost = (expected - delivered).total()
    duplicated = sum(
        max(times - max(expected[identity], copies), 0) for identity, times in delivered.items()
    )
    if Behaviour.CUTS_SHORT in plan.root.upstream:
        # Which samples come before the end depends on the layout; how many should not.
        lost = min(lost, max(expected.total() - delivered.total(), 0))
        if _cuts_packs_short(plan) and sum(map(len, by_rank)) >= len(reference.steps) * copies:
            lost = 0  # the same number of packed rows may hold another number of documents
    # Number the positions of all sources consecutively.
    ordered = sorted({origin.position for origin in everything})
    index_of = {position: index for index, position in enumerate(ordered)}
    positions = [
        [list({index_of.get(origin.position, 0): None for origin in step}) for step in steps]
        for steps in by_rank
    ]
    reads_per_sample = reference.read.total() / max(len(everything), 1)
    seconds: Counter[str] = Counter()
    for trace in chain(*by_worker.values()):
        seconds.update(trace.seconds)
    # A lane that ranks share is read by each of them, and each delivers only some of it.
    readers = Counter(chain(*by_worker.values()))

    def amplification(traces: list[Trace]) -> float:
        delivered_here = sum(sum(map(len, trace.steps)) / readers[trace] for trace in traces)
        return sum(trace.read.total() for trace in traces) / max(
            delivered_here * reads_per_sample, 1
        )

    return AuditReport(
        samples=len(everything),
        lost=lost,
        duplicated=duplicated,
        steps_per_rank=levelled.steps_per_rank,
        own_steps_per_rank=list(map(len, by_rank)),
        repeated=levelled.repeated,
        epochs_differ=None,
        parts_opened={
            consumer: len({part for trace in traces for part in trace.parts})
            for consumer, traces in by_worker.items()
        },
        read_amplification={
            consumer: amplification(traces) for consumer, traces in by_worker.items()
        },
        mixing=_mixing(positions, len(index_of)),
        stage_seconds=dict(sorted(seconds.items(), key=lambda entry: int(entry[0].split(".")[0]))),
        _positions=positions,
        _labels=[[origin.label for origin in step] for step in by_rank[0]],
    )


def _cuts_packs_short(plan: Plan) -> bool:
    """Whether a stage that may end early, such as `header`, comes after a `pack`."""
    cutters = having(plan.root, {Behaviour.CUTS_SHORT})
    return any(stage.effect is Effect.PACK for cutter in cutters for stage in walk(cutter))


def _mixing(positions: list[list[list[int]]], size: int) -> float:
    """The mean jump between a rank's consecutive samples, divided by that of a uniform shuffle."""
    jumps = np.concatenate([np.abs(np.diff(list(chain(*steps)))) for steps in positions])
    return float(jumps.mean() / ((size + 1) / 3)) if jumps.size else 0.0
