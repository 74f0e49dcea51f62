"""Switching and seeding a pipe's shuffles, adding or removing its shard, and copying streams."""

from collections.abc import Callable
from dataclasses import replace

from shardpipes.core.graph import expands_by_count, rewrite
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, SourceTrait
from shardpipes.plan.roles import is_shard, is_source, is_switched
from shardpipes.stages.shard import WORKERS_ONLY, Shard, Unsharded
from shardpipes.stages.shuffle import Shuffle

# Each worker can run stages with these effects on its own share.
_PER_CONSUMER = (Effect.ONE_TO_ONE, Effect.FILTER, Effect.EXPAND, Effect.PACK, Effect.GROUP)


def before_tail(graph: Stage, insert: Callable[[Stage], Stage]) -> Stage:
    """Apply `insert` where an unsharded pipe is split over workers.

    That is before the pipe's tail: the last stages, which each worker can run on its own share.
    """

    def inserted(stage: Stage) -> Stage | None:
        per_consumer = stage.effect in _PER_CONSUMER and not expands_by_count(stage)
        in_tail = per_consumer or Role.LOCAL_SHUFFLE in stage.upstream
        return None if in_tail else insert(stage)

    return rewrite(graph, stop=inserted)


def with_shuffle(graph: Stage, enabled: bool) -> Stage:
    """Switch every shuffle on or off. Switching on adds a shuffle before each shard without one."""

    def ensured(stage: Stage) -> Stage:
        return stage if Role.SHUFFLE in stage.upstream or not enabled else _shuffled(stage)

    def switch(stage: Stage) -> Stage:
        if is_switched(stage):
            return replace(stage, enabled=enabled)
        return stage.on(ensured(stage.parent)) if is_shard(stage) else stage

    graph = rewrite(graph, switch)
    return graph if graph.sharded else before_tail(graph, ensured)


def _shuffled(stage: Stage) -> Stage:
    """Add a shuffle after `stage`, or, for a mix with `per="step"`, to its inputs' samples."""
    if Role.STEP_MIX not in stage.upstream:
        return Shuffle((stage,))

    def at_input(below: Stage) -> Stage | None:
        if Role.STEP_MIX in below.upstream or Behaviour.REPEATS in below.traits:
            return None
        return before_tail(below, _shuffled)

    return rewrite(stage, stop=at_input)


def with_seed(graph: Stage, seed: int) -> Stage:
    """Set the seed of every shuffle, and of the stages that are switched with them."""
    return rewrite(graph, lambda stage: replace(stage, seed=seed) if is_switched(stage) else stage)


def unsharded(graph: Stage) -> Stage:
    """Remove every shard, and mark that each rank is meant to get all the data."""
    return Unsharded((rewrite(graph, lambda stage: stage.parent if is_shard(stage) else stage),))


def split_over_workers(graph: Stage) -> Stage:
    """Add a shard that splits an unsharded pipe over workers, but not over ranks."""
    return before_tail(graph, lambda stage: Shard((stage,), WORKERS_ONLY))


def is_meant_whole(graph: Stage) -> bool:
    """Whether the user called `.unsharded()`, and added no shard after it."""
    return Role.WHOLE in graph.upstream and not graph.sharded


def with_own_sources(graph: Stage) -> Stage:
    """Return a graph with copies of the streams, so that one process can read both graphs."""
    if SourceTrait.STREAM not in graph.upstream:
        return graph
    return rewrite(graph, lambda stage: stage.for_one_lane() if is_source(stage) else stage)
