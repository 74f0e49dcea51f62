"""The warnings about a pass. Each names only remedies that would help this pipe."""

from collections.abc import Iterator

from shardpipes.core.graph import sources
from shardpipes.core.ranks import Ranks, World
from shardpipes.core.run import Run
from shardpipes.plan import counting
from shardpipes.plan.plan import Plan
from shardpipes.plan.switching import is_meant_whole


def on_ranks(plan: Plan, world: World) -> Iterator[str]:
    """About which samples each rank gets."""
    if is_meant_whole(plan.graph):
        return
    yield from (plan.options.ranks if plan.graph.sharded else Ranks()).advice(world)
    if world.size > 1 and not plan.graph.sharded:
        yield (
            f"the pipe has no .sharding_filter(), so each of the {world.size} ranks gets all "
            "of its samples. Add one after .shuffle(), or .unsharded() if that is intended."
        )
    shares_all = plan.distribution(world) == "random_seed_offset"
    if shares_all and not plan.shuffled and plan.options.ranks.resolve(world)[1] > 1:
        yield (
            "with distribution 'random_seed_offset' and shuffling off, all ranks get the "
            "same batches. Pass shuffle=True, or use distribution='shard'."
        )


def on_steps(plan: Plan, run: Run) -> Iterator[str]:
    """About ranks that would wait for each other, which `sp.fullsync` prevents."""
    ranks = run.consumer.ranks
    if ranks == 1 or plan.root.endless:
        return
    if plan.counted:
        if (extra := plan.steps(run).batches % ranks) and plan.shuffled:
            yield (
                f"the ranks are uneven: {extra} of {ranks} get one item more, so a "
                "collective on the last step may hang. Use sp.DataLoader or .batch() with a "
                "batch size above 1, or sharding_filter(remainder='pad') or 'drop'."
            )
    elif any(source.sharded for source in sources(plan.root)):
        counts = counting.counts_would_help(plan.root)
        yield (
            "the files are not counted, so the ranks will get different numbers of samples. "
            + (f"Either {counting.how_to_count(plan.root)}. Or wrap" if counts else "Wrap")
            + " the loader in sp.fullsync(loader, share=True)."
        )
    elif run.remainder != "keep" and run.lanes.ranks % ranks:
        yield (
            f"the ranks may be uneven: remainder={run.remainder!r} levels {run.lanes.ranks} lanes, "
            f"which {ranks} ranks don't divide. Wrap the loader in sp.fullsync."
        )
    elif run.remainder != "keep" and (stage := counting.unlevelling(plan.root, run.lanes.ranks)):
        yield (
            f"the ranks are uneven: remainder={run.remainder!r} levels them, but {stage.call()} "
            "comes after that. Put it before the shard, or wrap the loader in sp.fullsync."
        )


def on_lanes(plan: Plan, run: Run) -> Iterator[str]:
    """About a loader's `lanes=`."""
    if plan.counted and plan.order_follows_layout(run):
        yield (
            "lanes= has no effect on a counted pipe, and this one's order depends on the ranks "
            "and workers. For the same batches on any layout, write .shuffle(lanes=...) in the "
            "pipe, and use no local_shuffle."
        )


def on_stages(plan: Plan, run: Run) -> Iterator[str]:
    for stage in plan.stages:
        yield from stage.advice(run)
