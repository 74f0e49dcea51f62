"""Running every consumer of a layout, one after the other."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any
from unittest import mock

import numpy as np
from tqdm import tqdm

from shardpipes import checks
from shardpipes.auditing.meters import Label, Trace
from shardpipes.auditing.origins import Memory, Origins
from shardpipes.auditing.report import AuditReport
from shardpipes.core.graph import having, rewrite, walk
from shardpipes.core.ranks import Ranks, World
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect
from shardpipes.order.schedule import Schedule
from shardpipes.pipe import Pipe
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_shard
from shardpipes.plan.switching import with_own_sources
from shardpipes.torch_compat.torch_internals import as_worker

Steps = list[Origins]
# Its rank, where each rank has a whole epoch of its own, and else 0; and its number.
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
    """Run the pipe for each consumer of a layout, in this process, and report what they got.

    The measure is what one consumer alone gets, with no cache or other shortcut.

    Args:
        pipe: It must end. Use `take` on large data.
        world_size: The ranks of the layout.
        num_workers: The workers of each rank.
        epochs: How many to run. It takes two to see whether their orders differ.
        label: A sample's label, for the report's plot.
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
    if not isinstance(pipe, Pipe):
        raise TypeError(f"audit takes a pipe, not a {type(pipe).__name__}")
    ranks, epochs = checks.integer("world_size", ranks), checks.integer("epochs", epochs)
    workers = max(checks.integer("num_workers", workers, 0), 1)
    plan = Plan(rewrite(pipe._graph, _on_any_rank))
    if plan.root.endless:
        raise ValueError("the pipe never ends; audit it before cycle(), or add header(limit)")
    whole = Plan(rewrite(plan.graph, _dropping_nothing))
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
            hosted: dict[tuple[int, int], list[Trace]] = {}
            by_rank = []
            for rank in range(ranks):
                run = plan.run(World(rank, ranks, distribution), 0, workers, epoch=epoch)
                run = plan.in_lanes(run, lanes)
                schedule, mine = Schedule(run.lanes.count, run.consumer.ranks), {}
                hosted |= {(rank, worker): [] for worker in range(workers)}
                for number, worker in schedule.workers_of(run.consumer.rank, workers).items():
                    if (lane := (rank - run.consumer.rank, number)) not in traces:
                        traces[lane] = Trace(plans[lane], label, memories[lane])
                        with _as_consumer(rank, ranks, worker, workers, pipe):
                            traces[lane].record(run.of_lane(number))
                    hosted[rank, worker].append(traces[lane])
                    mine[number] = traces[lane].steps
                by_rank.append(_dealt(schedule, run.consumer.rank, mine))
                bar.update()
            lone = whole.run(World(0, 1, distribution), epoch=epoch).needing(plain=True)
            with _as_consumer(0, 1, 0, 1, pipe):
                (alone := Trace(whole, None, {})).record(replace(lone, lanes=run.lanes))
            bar.update()
            orders.append([[one.identity for one in chain(*steps)] for steps in by_rank])
            results.append(_measure(plan, hosted, by_rank, alone, copies))
    worst = max(results, key=lambda result: (result.lost + result.duplicated, result.would_hang))
    return replace(
        worst,
        lost=max(result.lost for result in results),
        duplicated=max(result.duplicated for result in results),
        steps_per_rank=max(results, key=lambda result: result.would_hang).steps_per_rank,
        epochs_differ=all(one != other for one, other in pairwise(orders)) if epochs > 1 else None,
    )


def _on_any_rank(stage: Stage) -> Stage:
    if is_shard(stage):
        return replace(stage, options=replace(stage.options, ranks=Ranks()))
    return stage


def _dropping_nothing(stage: Any) -> Any:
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


def _dealt(schedule: Schedule, rank: int, lanes: dict[int, Steps]) -> Steps:
    """The steps that a rank gets of its lanes."""
    turns = -(-max(map(len, lanes.values())) * schedule.lanes // schedule.ranks)
    slots = (divmod(schedule.position(rank, turn), schedule.lanes) for turn in range(turns))
    return [lanes[lane][number] for number, lane in slots if number < len(lanes[lane])]


def _measure(
    plan: Plan,
    hosted: dict[tuple[int, int], list[Trace]],
    by_rank: list[Steps],
    alone: Trace,
    copies: int,
) -> AuditReport:
    everything = list(chain(*alone.steps))
    expected = Counter(one.identity for one in everything * copies)
    delivered = Counter(one.identity for steps in by_rank for one in chain(*steps))
    lost = (expected - delivered).total()
    duplicated = sum(max(times - max(expected[one], copies), 0) for one, times in delivered.items())
    if Behaviour.CUTS_SHORT in plan.root.upstream:
        # Which samples come before the end depends on the layout; how many should not.
        lost = min(lost, max(expected.total() - delivered.total(), 0))
        if _cuts_packs_short(plan) and sum(map(len, by_rank)) >= len(alone.steps) * copies:
            lost = 0  # equally many packs hold other numbers of documents
    places = {
        place: rank for rank, place in enumerate(sorted({one.position for one in everything}))
    }
    positions = [
        [list({places.get(one.position, 0): None for one in step}) for step in steps]
        for steps in by_rank
    ]
    usual_reads = alone.read.total() / max(len(everything), 1)
    seconds: Counter[str] = Counter()
    for trace in chain(*hosted.values()):
        seconds.update(trace.seconds)
    # A lane that ranks share is read by each of them, and each delivers only some of it.
    hosts = Counter(chain(*hosted.values()))

    def amplification(traces: list[Trace]) -> float:
        own = sum(sum(map(len, trace.steps)) / hosts[trace] for trace in traces)
        return sum(trace.read.total() for trace in traces) / max(own * usual_reads, 1)

    return AuditReport(
        samples=len(everything),
        lost=lost,
        duplicated=duplicated,
        steps_per_rank=list(map(len, by_rank)),
        epochs_differ=None,
        parts_opened={
            consumer: len({part for trace in traces for part in trace.parts})
            for consumer, traces in hosted.items()
        },
        read_amplification={consumer: amplification(one) for consumer, one in hosted.items()},
        mixing=_mixing(positions, len(places)),
        stage_seconds=dict(sorted(seconds.items(), key=lambda entry: int(entry[0].split(".")[0]))),
        _positions=positions,
        _labels=[[one.label for one in step] for step in by_rank[0]],
    )


def _cuts_packs_short(plan: Plan) -> bool:
    before = (one for stage in having(plan.root, {Behaviour.CUTS_SHORT}) for one in walk(stage))
    return any(one.effect is Effect.PACK for one in before)


def _mixing(positions: list[list[list[int]]], size: int) -> float:
    """The mean jump between a rank's consecutive samples, over that of a uniform shuffle."""
    jumps = np.concatenate([np.abs(np.diff(list(chain(*steps)))) for steps in positions])
    return float(jumps.mean() / ((size + 1) / 3)) if jumps.size else 0.0
