"""Which promises a pipe keeps, and what costs it the others. A "yes" holds for any workers."""

from shardpipes.core.graph import having, sources, stopping, walk, written
from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import READ_IN_BULK, Behaviour, Effect, SourceTrait
from shardpipes.plan import counting
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_batch, is_shard, is_shuffle, is_source
from shardpipes.stages.columns.columnar import flow_to

_POOLS = {Behaviour.PER_CONSUMER, Behaviour.REGROUPS}


def explain(plan: Plan, world: World) -> str:
    run = plan.run(world)
    rank, ranks = plan.options.ranks.resolve(world)
    uncounted = None if plan.counted else counting.why_uncounted(plan.root)
    promises = {
        "Shuffle comes before shard": None,
        "Exactly once": _repeats_or_drops(plan, world),
        "A fresh order each epoch": None if plan.shuffled else "shuffling is off",
        "No rank waits": _waits(plan, run),
        "Own share only": _reads_others(plan, run),
        "Exact resume": None,
        "Elastic resume": _refuses_resize(plan, world),
        "Same global batches on any layout": (
            _needs_lanes(plan, world, uncounted) if uncounted else _layout_matters(plan, world, run)
        ),
    }
    provisos = {"Elastic resume": ", from the states of all ranks" if uncounted else ""}
    lines = [
        f"written: {written(plan.graph)}",
        f"runs as: {written(plan.root)}",
        f"rank {rank} of {ranks}, distribution {plan.distribution(world)!r}",
    ]
    lines += [
        f"shuffle algorithm: {stage.algorithm(run.by).name}"
        for stage in plan.stages
        if is_shuffle(stage)
    ]
    lines += _columns(plan)
    for number, (promise, cost) in enumerate(promises.items(), 1):
        answer = f"no, {cost}" if cost else f"yes{provisos.get(promise, '')}"
        lines.append(f"{number}. {promise}: {answer}")
    return "\n".join(lines)


def _columns(plan: Plan) -> list[str]:
    """Where columns end. Only a source that has some gets this line."""
    if not any(source.column_types() for source in sources(plan.root)):
        return []
    flow = flow_to(plan.root)
    maker = flow.row_maker
    if maker is None:
        ending = "a batch that is given to .columns() or to the default collate"
        return [f"columns: kept to the end, and into {ending}"]
    if Behaviour.TAKES_COLUMNS in maker.traits and flow_to(maker.parent).gathers:
        return [f"columns: kept up to {maker.name}, so no rows are made"]
    return [f"columns: {maker.name} makes rows{flow.cause and ', as '}{flow.cause}"]


def _all_to_every_rank(plan: Plan, world: World) -> str | None:
    if not plan.graph.sharded:
        return "without a sharding_filter every rank gets every sample"
    if plan.distribution(world) == "random_seed_offset":
        return "'random_seed_offset' gives every sample to every rank"
    return None


def _repeats_or_drops(plan: Plan, world: World) -> str | None:
    if (plan.graph.sharded or world.size > 1) and (cause := _all_to_every_rank(plan, world)):
        return cause
    if plan.options.remainder != "keep":
        return f"sharding_filter has remainder={plan.options.remainder!r}"
    if Behaviour.RESAMPLES in plan.root.upstream:
        return "sample draws with replacement; each draw is delivered once"
    if dropping := having(plan.root, {Behaviour.DROPS_LAST}):
        return f"{dropping[0].name} has drop_last=True"
    return "the pipe repeats for ever" if plan.root.endless else None


def _waits(plan: Plan, run: Run) -> str | None:
    if plan.root.endless:
        stages = stopping(plan.root)
        return f"{stages[0].name} may end it on some ranks; use sp.fullsync" if stages else None
    if run.remainder != "keep":
        if (stage := counting.unlevelling(plan.root, run.consumer.ranks)) is None:
            return None
        return f"{stage.name} runs after remainder= has levelled them; use sp.fullsync"
    if not plan.counted:
        return f"{counting.why_uncounted(plan.root)}; use sp.fullsync(loader, share=True) or cycle"
    last = plan.root
    while last.effect is Effect.ONE_TO_ONE or Behaviour.PER_CONSUMER in last.traits:
        last = last.parent
    if not (is_batch(last) and last.sharded and (last.size > 1 or last.drop_last)):
        return "the pipe does not end in batches; use .batch(), sp.DataLoader or remainder="
    if plan.steps(run).batches % run.consumer.ranks:
        return "there are fewer samples than ranks; use remainder='pad'"
    return None


def _reads_others(plan: Plan, run: Run) -> str | None:
    for stage in plan.stages:
        if is_shard(stage) and not stage.counted:
            if is_source(stage.parent) and stage.parent.split_already == "all":
                continue
            if SourceTrait.STREAM in next(one for one in walk(stage) if not one.counted).traits:
                return "every consumer runs through the whole stream"
            return f"the shard stays after {stage.parent.name}, so every consumer runs up to there"
    for stage in plan.stages:
        if stage.counted and stage.effect is not Effect.ONE_TO_ONE:
            pools = (one for one in map(_below_maps, stage.parents) if one.traits >= _POOLS)
            if pool := next(pools, None):
                return f"{stage.name} deals the batches of {pool.name} anew, from others' pools"
    if plan.root.upstream & READ_IN_BULK and run.by == "sample":
        return "by='sample' makes every consumer read every file"
    if SourceTrait.FORWARD_ONLY in plan.root.upstream:
        for shuffle in filter(is_shuffle, plan.stages):
            if not (algorithm := shuffle.algorithm(run.by)).in_lanes:
                return f"algo={algorithm.name!r} makes every consumer read every file"
    return None


def _keeps_layout(plan: Plan, world: World) -> str | None:
    """Why an uncounted pipe's lanes can't be dealt anew."""
    if plan.follows_real_ranks:
        return "the stream may split itself over the ranks"
    return _all_to_every_rank(plan, world) if plan.distribution(world) != "shard" else None


def _needs_lanes(plan: Plan, world: World, uncounted: str) -> str:
    return (
        uncounted
        if _keeps_layout(plan, world)
        else f"{uncounted}; it holds under sp.DataLoader(lanes=)"
    )


def _refuses_resize(plan: Plan, world: World) -> str | None:
    if not plan.counted:
        return _keeps_layout(plan, world)
    return None if plan.resizes_buckets else _inelastic(plan)


def _inelastic(plan: Plan) -> str | None:
    return (
        None if plan.elastic else f"{_below_maps(plan.root).name} works on each rank's own batches"
    )


def _below_maps(stage: Stage) -> Stage:
    while stage.effect is Effect.ONE_TO_ONE:
        stage = stage.parent
    return stage


def _layout_matters(plan: Plan, world: World, run: Run) -> str | None:
    if plan.batch is None:
        return _inelastic(plan) or "the pipe does not know the batch size"
    if plan.order_follows_layout(run):
        return "each consumer has a lane or a local_shuffle of its own; see shuffle(lanes=)"
    return _all_to_every_rank(plan, world)
