"""Which promises a pipe keeps, and what costs it the others."""

from shardpipes.plan.plan import Plan
from shardpipes.stages.base import Effect, Source
from shardpipes.stages.batch import Batch
from shardpipes.stages.buckets import Rebucket
from shardpipes.stages.ranks import World
from shardpipes.stages.run import Run
from shardpipes.stages.shard import Shard
from shardpipes.stages.shuffle import Shuffle


def explain(plan: Plan, world: World) -> str:
    run = plan.run(world)
    rank, ranks = plan.options.ranks.resolve(world)
    uncounted = None if plan.counted else plan.why_uncounted()
    promises = {
        "Shuffle comes before shard": None,
        "Exactly once": _repeats_or_drops(plan, world),
        "A fresh order each epoch": None if plan.shuffled else "shuffling is off",
        "No rank waits": _waits(plan, run),
        "Own share only": _reads_others(plan, run),
        "Exact resume": None,
        "Elastic resume": uncounted or _inelastic(plan),
        "Same global batches on any layout": uncounted or _layout_matters(plan, run),
    }
    lines = [
        f"written: {plan.graph.chain()}",
        f"runs as: {plan.root.chain()}",
        f"rank {rank} of {ranks}, distribution {plan.distribution(world)!r}",
    ]
    lines += [
        f"shuffle algorithm: {stage.algorithm(run.by)}"
        for stage in plan.stages
        if isinstance(stage, Shuffle)
    ]
    for number, (promise, cost) in enumerate(promises.items(), 1):
        lines.append(f"{number}. {promise}: {f'no, {cost}' if cost else 'yes'}")
    return "\n".join(lines)


def _repeats_or_drops(plan: Plan, world: World) -> str | None:
    if not plan.graph.sharded and world.size > 1:
        return "without a sharding_filter every rank gets every sample"
    if plan.distribution(world) == "random_seed_offset":
        return "'random_seed_offset' gives every sample to every rank"
    if plan.options.remainder != "keep":
        return f"sharding_filter has remainder={plan.options.remainder!r}"
    if any(isinstance(stage, Batch) and stage.drop_last for stage in plan.stages):
        return "batch has drop_last=True"
    return "the pipe repeats for ever" if plan.root.endless else None


def _waits(plan: Plan, run: Run) -> str | None:
    if plan.root.endless or run.remainder != "keep":
        return None
    if not plan.counted:
        return f"{plan.why_uncounted()}; use sp.fullsync or cycle"
    stage = plan.root
    while stage.effect is Effect.ONE_TO_ONE or isinstance(stage, Rebucket):
        stage = stage.parent
    if not (isinstance(stage, Batch) and stage.sharded and (stage.size > 1 or stage.drop_last)):
        return "the pipe does not end in batches; use .batch(), sp.DataLoader or remainder="
    if plan.steps(run).batches % run.ranks:
        return "there are fewer samples than ranks; use remainder='pad'"
    return None


def _reads_others(plan: Plan, run: Run) -> str | None:
    for stage in plan.stages:
        if isinstance(stage, Shard) and not stage.counted:
            if isinstance(stage.parent, Source) and stage.parent.split_already == "all":
                continue
            cause = next(one for one in stage.walk() if not one.counted)
            if isinstance(cause, Source) and not cause.reads_files:
                return "every consumer runs through the whole stream"
            return f"the shard stays after {stage.parent.name}, so every consumer runs up to there"
    if any(source.sequential for source in plan.root.sources()):
        if run.by == "sample":
            return "by='sample' makes every consumer read every file"
        if any(isinstance(one, Shuffle) and one.algo == "naive" for one in plan.stages):
            return "algo='naive' makes every consumer read every file"
    return None


def _inelastic(plan: Plan) -> str | None:
    if plan.elastic:
        return None
    stage = plan.root
    while stage.effect is Effect.ONE_TO_ONE:
        stage = stage.parent
    return f"{stage.name} works on each rank's own batches"


def _layout_matters(plan: Plan, run: Run) -> str | None:
    if plan.batch is None:
        return _inelastic(plan) or "the pipe does not know the batch size"
    if plan.layout_shapes_order(run):
        return "each consumer has a lane or a local_shuffle of its own; see shuffle(lanes=)"
    return None
