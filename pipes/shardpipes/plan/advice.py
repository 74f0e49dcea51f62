"""The errors and warnings about a pass. Each suggests only remedies that would help this pipe."""

from collections.abc import Iterator

from shardpipes.callstack import own_frames
from shardpipes.core.graph import sources
from shardpipes.core.ranks import World, has_process_group
from shardpipes.core.run import Run
from shardpipes.errors import PipeOrderError
from shardpipes.plan import counting
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_shard
from shardpipes.plan.switching import is_meant_whole


def on_ranks(plan: Plan, world: World) -> Iterator[str]:
    """Raise if all ranks would get the same samples, or yield a warning if that was asked for."""
    if is_meant_whole(plan.graph):
        return
    if plan.graph.sharded:
        plan.options.ranks.check_known(world)
    elif any(source.split_already != "all" for source in sources(plan.root)):
        hint = world.unknown_rank_hint
        if world.size > 1 or hint:
            ranks = f"each process ({hint})" if hint else f"each of the {world.size} ranks"
            raise PipeOrderError(
                f"the pipe has no .sharding_filter(), so {ranks} would get all of its samples. "
                "Add one after .shuffle() to split them, or add .unsharded() if every rank is "
                "meant to read all of its pipe."
            )
    shares_all = plan.distribution(world) == "random_seed_offset"
    if shares_all and not plan.shuffled and plan.options.ranks.resolve(world)[1] > 1:
        yield (
            "with distribution 'random_seed_offset' and shuffling off, all ranks get the "
            "same batches. Pass shuffle=True, or use distribution='shard'."
        )


def on_steps(plan: Plan, run: Run) -> Iterator[str]:
    """Yield a warning if torch's loader may give the ranks unequal numbers of training steps.

    That loses and repeats nothing, so it is no error. A pass that is not shuffled is taken for
    evaluation, which needs no equal steps.
    """
    ranks, root = run.consumer.ranks, plan.root
    if ranks == 1 or plan.counted or root.endless or not (plan.shuffled and has_process_group()):
        return
    cuts = run.remainder != "keep" or any(
        is_shard(stage) and stage.drop_last for stage in plan.stages
    )
    if cuts and not (
        counting.why_remainder_fails(root) or counting.stage_undoing_remainder(root, ranks)
    ):
        return
    yield (
        f"the ranks may be uneven under torch's DataLoader, because {counting.why_uncounted(root)}."
        " A collective in each step would then hang. Use sp.DataLoader, which gives all ranks "
        "equally many steps."
    )


def is_under_fullsync() -> bool:
    """Whether `sp.fullsync` is reading the caller's loader, so that it may have uneven ranks."""
    modules = (frame.f_globals.get("__name__") for frame in own_frames())
    return "shardpipes.loader.fullsync" in modules


def on_stages(plan: Plan, run: Run) -> Iterator[str]:
    """Yield the stages' own warnings."""
    for stage in plan.stages:
        yield from stage.advice(run)
