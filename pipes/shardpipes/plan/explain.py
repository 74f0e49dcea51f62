"""The text of `explain()`: which promises of docs/promises.md a pipe keeps, and if not, why.

The function for each promise returns the reason why it is broken, or None if it holds. A "yes" must
be true for any number of workers.
"""

from shardpipes.core.graph import before_maps, having, sources, stopping, walk, written
from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.core.traits import READ_IN_BULK, Behaviour, Effect, SourceTrait
from shardpipes.plan import counting
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_batch, is_shard, is_shuffle, is_source
from shardpipes.stages.columns.columnar import flow_to

# A stage with both traits, such as `bucketbatch`, regroups a pool of one worker's samples.
_POOLING_TRAITS = {Behaviour.PER_CONSUMER, Behaviour.REGROUPS}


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
    for number, (promise, reason) in enumerate(promises.items(), 1):
        answer = f"no, {reason}" if reason else f"yes{provisos.get(promise, '')}"
        lines.append(f"{number}. {promise}: {answer}")
    return "\n".join(lines)


def _columns(plan: Plan) -> list[str]:
    """Return the line that says which stage turns columns into rows, if a source has columns."""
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
    """Return why every rank gets every sample, if it does."""
    if not plan.graph.sharded:
        return "without a sharding_filter every rank gets every sample"
    if plan.distribution(world) == "random_seed_offset":
        return "'random_seed_offset' gives every sample to every rank"
    return None


def _repeats_or_drops(plan: Plan, world: World) -> str | None:
    """Return why "Exactly once" does not hold."""
    if (plan.graph.sharded or world.size > 1) and (cause := _all_to_every_rank(plan, world)):
        return cause
    if plan.options.sample_remainder != "keep":
        return f"sharding_filter has remainder={plan.options.remainder!r}"
    if Behaviour.RESAMPLES in plan.root.upstream:
        return "sample draws with replacement; each draw is delivered once"
    if dropping := having(plan.root, {Behaviour.DROPS_LAST}):
        return f"{dropping[0].name} has drop_last=True"
    return "the pipe repeats for ever" if plan.root.endless else None


def _waits(plan: Plan, run: Run) -> str | None:
    """Return why "No rank waits" does not hold."""
    if plan.root.endless:
        stages = stopping(plan.root)
        return f"{stages[0].name} may end it on some ranks; use sp.fullsync" if stages else None
    if run.remainder != "keep":
        if (stage := counting.stage_undoing_remainder(plan.root, run.consumer.ranks)) is None:
            return None
        return f"{stage.name} may make the ranks uneven again after remainder=; use sp.fullsync"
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
    """Return why "Own share only" does not hold."""
    for stage in plan.stages:
        if is_shard(stage) and not stage.counted:
            if is_source(stage.parent) and stage.parent.split_already == "all":
                continue
            first_uncounted = next(earlier for earlier in walk(stage) if not earlier.counted)
            if SourceTrait.STREAM in first_uncounted.traits:
                return "every worker runs through the whole stream"
            name = stage.parent.name
            return f"the shard stays after {name}, so every worker runs {name} on all the data"
    for stage in plan.stages:
        if stage.counted and stage.effect is not Effect.ONE_TO_ONE:
            parents = map(before_maps, stage.parents)
            pools = (parent for parent in parents if parent.traits >= _POOLING_TRAITS)
            if pool := next(pools, None):
                return f"{stage.name} after {pool.name} makes each worker read other workers' pools"
    if plan.root.upstream & READ_IN_BULK and run.by == "sample":
        return "by='sample' makes every worker read every file"
    if SourceTrait.FORWARD_ONLY in plan.root.upstream:
        for shuffle in filter(is_shuffle, plan.stages):
            if not (algorithm := shuffle.algorithm(run.by)).in_lanes:
                return f"algo={algorithm.name!r} makes every worker read every file"
    return None


def _why_layout_is_fixed(plan: Plan, world: World) -> str | None:
    """Return why an uncounted pipe's lanes can't be assigned to other ranks and workers."""
    if plan.follows_real_ranks:
        return "the stream may split itself over the ranks"
    return _all_to_every_rank(plan, world) if plan.distribution(world) != "shard" else None


def _needs_lanes(plan: Plan, world: World, uncounted: str) -> str:
    """Return why an uncounted pipe's global batches depend on the layout, and any remedy."""
    return (
        uncounted
        if _why_layout_is_fixed(plan, world)
        else f"{uncounted}; it holds under sp.DataLoader(lanes=)"
    )


def _refuses_resize(plan: Plan, world: World) -> str | None:
    """Return why "Elastic resume" does not hold."""
    if not plan.counted:
        return _why_layout_is_fixed(plan, world)
    return None if plan.resizes_buckets else _why_inelastic(plan)


def _why_inelastic(plan: Plan) -> str | None:
    return (
        None if plan.elastic else f"{before_maps(plan.root).name} works on each rank's own batches"
    )


def _layout_matters(plan: Plan, world: World, run: Run) -> str | None:
    """Return why a counted pipe's global batches depend on the layout."""
    if plan.batch is None:
        return _why_inelastic(plan) or "the pipe does not know the batch size"
    if plan.order_follows_layout(run):
        return "each worker reads or shuffles its own part of the data; see shuffle(lanes=)"
    return _all_to_every_rank(plan, world)
