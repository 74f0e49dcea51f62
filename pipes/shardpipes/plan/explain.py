"""The text of `explain()`: which promises of docs/promises.md a pipe keeps, and if not, why.

A "yes" must be true for any number of workers, and names the loader if it needs one.
"""

from shardpipes.core.graph import before_maps, having, sources, stopping, walk, written
from shardpipes.core.ranks import World
from shardpipes.core.recipes import commits_of
from shardpipes.core.run import Run
from shardpipes.core.traits import READ_IN_BULK, Behaviour, Effect, Role, SourceTrait
from shardpipes.plan import counting
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_batch, is_batch_by, is_buckets, is_shard, is_shuffle, is_source
from shardpipes.stages.columns.columnar import flow_to
from shardpipes.stages.positional import reads_in_one_lane

# A stage with both traits, such as `bucketbatch`, regroups a pool of one worker's samples.
_POOLING_TRAITS = {Behaviour.PER_CONSUMER, Behaviour.REGROUPS}


def explain(plan: Plan, world: World) -> str:
    run = plan.run(world)
    rank, ranks = plan.options.ranks.resolve(world)
    promises = {
        "Shuffle comes before shard": "yes",
        "Exactly once": _exactly_once(plan, world, run),
        "A fresh order each epoch": "yes" if plan.shuffled else "no, shuffling is off",
        "No rank waits": _equal_steps(plan, run),
        "Own share only": f"no, {cause}" if (cause := _reads_others(plan, run)) else "yes",
        "Exact resume": "yes",
        "Elastic resume": _elastic_resume(plan, world),
        "Same global batches on any layout": _same_batches(plan, world, run),
    }
    lines = [
        f"written: {written(plan.graph)}",
        f"runs as: {written(plan.root)}",
        f"rank {rank} of {ranks}, distribution {plan.distribution(world)!r}",
    ]
    lines += [
        f"shuffle algorithm: {stage.running(run).name}"
        for stage in plan.stages
        if is_shuffle(stage)
    ]
    lines += [f"reads hf://{name.repo} at {commit}" for name, commit in commits_of(plan.root)]
    lines += _columns(plan) + _subsets(plan) + _resume_costs(plan)
    for number, (promise, answer) in enumerate(promises.items(), 1):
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


def _subsets(plan: Plan) -> list[str]:
    """Return a line for each kind of subset in the pipe, which says what keeps its members."""
    lines = (text for stage in plan.stages if (text := stage.stability()))
    return [f"subset: {text}" for text in dict.fromkeys(lines)]


def _resume_costs(plan: Plan) -> list[str]:
    """Return a line for each kind of stage for which a resume may read much of the epoch again."""
    lines = (text for stage in plan.stages if (text := stage.resume_cost()))
    return [f"resume: {text}" for text in dict.fromkeys(lines)]


def _all_to_every_rank(plan: Plan, world: World) -> str | None:
    """Return why every rank gets every sample, if it does."""
    if not plan.graph.sharded:
        return "without a sharding_filter every rank gets every sample"
    if plan.distribution(world) == "random_seed_offset":
        return "'random_seed_offset' gives every sample to every rank"
    return None


def _exactly_once(plan: Plan, world: World, run: Run) -> str:
    if (plan.graph.sharded or world.size > 1) and (cause := _all_to_every_rank(plan, world)):
        return f"no, {cause}"
    if plan.options.sample_remainder != "keep":
        return f"no, sharding_filter has remainder={plan.options.remainder!r}"
    if Behaviour.RESAMPLES in plan.root.upstream:
        return "no, sample draws with replacement; each draw is delivered once"
    if dropping := having(plan.root, {Behaviour.DROPS_LAST}):
        return f"no, {dropping[0].name} has drop_last=True"
    if plan.root.endless:
        return "no, the pipe repeats for ever"
    if plan.step_mix:
        repeats = ", except that batches are repeated if an input can't fill its last step"
        return "yes" + repeats * (plan.graph.sharded and plan.may_pad)
    if plan.graph.sharded and plan.may_pad and (condition := _when_a_rank_lacks_a_batch(plan, run)):
        return f"yes, except that {condition}, an item is repeated for each rank with no last batch"
    if plan.counted and plan.may_pad and not (plan.elastic or plan.splits_batches):
        return (
            "yes, except that under lanes=, or after a resume on other ranks, a batch is repeated "
            "for each rank with no last batch"
        )
    return "yes"


def _when_a_rank_lacks_a_batch(plan: Plan, run: Run) -> str | None:
    """Return when the last steps can't be cut to give every rank a batch, if that can happen."""
    last = before_maps(plan.root)
    while is_buckets(last) or (plan.counted and Behaviour.PER_CONSUMER in last.traits):
        last = before_maps(last.parent)
    if is_batch(last):
        is_cut_anew = last.sharded and (last.size > 1 or last.drop_last)
    else:
        is_cut_anew = last.sharded and last.effect is Effect.GROUP
    if not is_cut_anew:
        return "with a batch size of 1 or None"
    if is_batch_by(last):
        is_level = not plan.sized or plan.steps(run).batches % run.consumer.ranks == 0
        return None if is_level else "with too few samples for each rank to have one in each step"
    if not is_batch(last):
        return "with last batches of one item each"
    if plan.counted and plan.steps(run).batches % run.consumer.ranks:
        return "with fewer samples than ranks"
    return None


def _equal_steps(plan: Plan, run: Run) -> str:
    if plan.step_mix or (plan.root.endless and not stopping(plan.root)):
        return "yes"
    is_levelled = run.remainder != "keep" and not plan.root.endless
    if is_levelled and not counting.stage_undoing_remainder(plan.root, run.consumer.ranks):
        return "yes"
    condition = _when_a_rank_lacks_a_batch(plan, run)
    if condition and not plan.may_pad and run.remainder == "keep":
        cause = "sharding_filter has remainder='keep'" if plan.shuffled else "shuffling is off"
        ends = "".join(f"{stage.name} may end it, and " for stage in stopping(plan.root)[:1])
        return f"no, {ends}{condition} the last step may be short, as {cause}"
    if not plan.counted:
        return "yes, with sp.DataLoader under a process group"
    return "yes, with a loader" if condition else "yes"


def _reads_others(plan: Plan, run: Run) -> str | None:
    """Return why "Own share only" does not hold."""
    if plan.deals:
        return (
            f"{counting.why_uncounted(plan.root)}, so with per='step' every rank runs the stages "
            "up to the batching on the samples of all ranks"
        )
    if plan.step_mix and plan.root.upstream & READ_IN_BULK:
        return "with per='step', each worker reads all the parts of its rank"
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
    for stage in filter(reads_in_one_lane, plan.stages):
        if stage.upstream & READ_IN_BULK:
            return (
                f"{stage.name} after {stage.parent.name} of a cycle makes every worker read it all"
            )
    for stage in having(plan.root, {Role.BY_LENGTH}):
        if SourceTrait.FORWARD_ONLY in stage.upstream:
            return "batch_by makes every worker read every file, though it decodes only its share"
    if SourceTrait.FORWARD_ONLY in plan.root.upstream:
        for shuffle in filter(is_shuffle, plan.stages):
            if not (algorithm := shuffle.algorithm(run.by)).in_lanes:
                return f"algo={algorithm.name!r} makes every worker read every file"
    if cause := _why_chunks_are_shared(plan, run):
        return f"{cause}, each worker reads most chunks, though it transforms only its share"
    return None


def _why_chunks_are_shared(plan: Plan, run: Run) -> str | None:
    """Return when the workers don't divide the chunks of an h5py or Zarr array between them."""
    if SourceTrait.CHUNKED not in plan.root.upstream:
        return None
    stages = [stage for stage in plan.stages if SourceTrait.CHUNKED in stage.upstream]
    if Role.BY_LENGTH in plan.root.upstream:
        return "with batch_by"
    if run.by == "sample" or plan.step_mix:
        return "with per='step'" if plan.step_mix else "with by='sample'"
    if any(stage.counted and stage.endless and len(stage.parents) > 1 for stage in stages):
        return "in an endless mix"
    algorithms = [stage.running(run) for stage in stages if is_shuffle(stage)]
    if whole := next((algorithm for algorithm in algorithms if algorithm.whole), None):
        return f"with the shuffle algorithm {whole.name}"
    return None if algorithms else "without a shuffle"


def _why_layout_is_fixed(plan: Plan, world: World) -> str | None:
    """Return why an uncounted pipe's lanes can't be assigned to other ranks and workers."""
    if plan.follows_real_ranks:
        return "the stream may split itself over the ranks"
    return _all_to_every_rank(plan, world) if plan.distribution(world) != "shard" else None


def _elastic_resume(plan: Plan, world: World) -> str:
    if plan.elastic:
        return "yes"
    if plan.counted:
        uncut = "; other ranks then end as with a batch size of None"
        return f"yes, with the same batch sizes{'' if plan.splits_batches else uncut}"
    if cause := _why_layout_is_fixed(plan, world):
        return f"no, {cause}"
    if plan.deals:
        return "yes, with the same batch sizes"
    return "yes, from any one rank's state under a process group, else from the states of all ranks"


def _same_batches(plan: Plan, world: World, run: Run) -> str:
    if plan.step_mix:
        cause, lanes_help = "a step of mix(per='step') takes a batch for each rank", False
    elif not plan.counted:
        cause, lanes_help = counting.why_uncounted(plan.root), not _why_layout_is_fixed(plan, world)
    elif copies := _all_to_every_rank(plan, world):
        cause, lanes_help = copies, False
    elif Role.BY_LENGTH in plan.root.upstream:
        cause, lanes_help = "batch_by makes its steps for the number of ranks", True
    elif not plan.elastic:
        cause, lanes_help = f"{before_maps(plan.root).name} works on each rank's own batches", True
    elif plan.order_follows_layout(run):
        cause, lanes_help = "each worker reads or shuffles its own part of the data", True
    else:
        return "yes" if plan.batch else "yes, with sp.DataLoader"
    return f"no, {cause}; it holds under sp.DataLoader(lanes=)" if lanes_help else f"no, {cause}"
