"""The warnings about a pass. Each suggests only remedies that would help this pipe."""

from collections.abc import Iterator

from shardpipes.core.graph import sources
from shardpipes.core.ranks import Ranks, World
from shardpipes.core.run import Run
from shardpipes.plan import counting
from shardpipes.plan.plan import Plan
from shardpipes.plan.switching import is_meant_whole


def on_ranks(plan: Plan, world: World) -> Iterator[str]:
    """Yield warnings about ranks that would all get the same samples."""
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
    """Yield warnings about ranks with unequal numbers of steps, which `sp.fullsync` would fix."""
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
            f"the ranks may be uneven: remainder={run.remainder!r} makes {run.lanes.ranks} equal "
            f"shares of this epoch, which can't be divided evenly among {ranks} ranks. Wrap the "
            "loader in sp.fullsync."
        )
    elif run.remainder != "keep" and (
        stage := counting.stage_undoing_remainder(plan.root, run.lanes.ranks)
    ):
        yield (
            f"the ranks are uneven: remainder={run.remainder!r} gives them equally many samples, "
            f"but {stage.call()} comes after that. Put it before .sharding_filter(), or wrap the "
            "loader in sp.fullsync."
        )


def on_lanes(plan: Plan, run: Run) -> Iterator[str]:
    """Yield a warning if the loader's `lanes=` can't make the order independent of the layout."""
    if plan.counted and plan.order_follows_layout(run):
        yield (
            "lanes= has no effect on a counted pipe (one whose length is known), and this pipe's "
            "order depends on the numbers of ranks and workers. For the same batches with any "
            "numbers, write .shuffle(lanes=...) in the pipe, and use no local_shuffle."
        )


def on_stages(plan: Plan, run: Run) -> Iterator[str]:
    """Yield the stages' own warnings."""
    for stage in plan.stages:
        yield from stage.advice(run)
