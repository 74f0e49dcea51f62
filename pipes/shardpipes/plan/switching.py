"""Switching a pipe's shuffles, taking its shard out, and copying its streams."""

from collections.abc import Callable
from dataclasses import replace

from shardpipes.core.graph import rewrite
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Effect, Role, SourceTrait
from shardpipes.plan.roles import is_shard, is_source, is_switched
from shardpipes.stages.shard import WORKERS_ONLY, Shard, Unsharded
from shardpipes.stages.shuffle import Shuffle

_PER_CONSUMER = (Effect.ONE_TO_ONE, Effect.FILTER, Effect.EXPAND, Effect.PACK, Effect.GROUP)


def before_tail(graph: Stage, insert: Callable[[Stage], Stage]) -> Stage:
    """Insert a stage where an unsharded pipe is split over workers: as early as is harmless."""

    def inserted(stage: Stage) -> Stage | None:
        in_tail = stage.effect in _PER_CONSUMER or Role.LOCAL_SHUFFLE in stage.upstream
        return None if in_tail else insert(stage)

    return rewrite(graph, stop=inserted)


def with_shuffle(graph: Stage, enabled: bool) -> Stage:
    """Switch every shuffle. Switching on adds one before each shard that has none."""

    def ensured(stage: Stage) -> Stage:
        return stage if Role.SHUFFLE in stage.upstream or not enabled else Shuffle((stage,))

    def switch(stage: Stage) -> Stage:
        if is_switched(stage):
            return replace(stage, enabled=enabled)
        return stage.on(ensured(stage.parent)) if is_shard(stage) else stage

    graph = rewrite(graph, switch)
    return graph if graph.sharded else before_tail(graph, ensured)


def with_seed(graph: Stage, seed: int) -> Stage:
    return rewrite(graph, lambda one: replace(one, seed=seed) if is_switched(one) else one)


def unsharded(graph: Stage) -> Stage:
    return Unsharded((rewrite(graph, lambda stage: stage.parent if is_shard(stage) else stage),))


def split_over_workers(graph: Stage) -> Stage:
    return before_tail(graph, lambda stage: Shard((stage,), WORKERS_ONLY))


def is_meant_whole(graph: Stage) -> bool:
    return Role.WHOLE in graph.upstream and not graph.sharded


def with_own_sources(graph: Stage) -> Stage:
    """A graph that can be read beside this one, in the same process."""
    if SourceTrait.STREAM not in graph.upstream:
        return graph
    return rewrite(graph, lambda one: one.for_one_lane() if is_source(one) else one)
