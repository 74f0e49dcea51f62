"""Switching a pipe's shuffles, and taking its shard out."""

from collections.abc import Callable
from dataclasses import replace

from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.shard import WORKERS_ONLY, Shard, Unsharded
from shardpipes.stages.shuffle import AnyShuffle, LocalShuffle, Shuffle

_PER_CONSUMER = (Effect.ONE_TO_ONE, Effect.FILTER, Effect.EXPAND, Effect.PACK, Effect.GROUP)


def before_tail(graph: Stage, insert: Callable[[Stage], Stage]) -> Stage:
    """Insert a stage where an unsharded pipe is split over workers: as early as is harmless."""
    if graph.effect in _PER_CONSUMER or isinstance(graph, LocalShuffle):
        return graph.on(before_tail(graph.parent, insert))
    if any(isinstance(stage, LocalShuffle) for stage in graph.walk()):
        return graph.on(*(before_tail(parent, insert) for parent in graph.parents))
    return insert(graph)


def with_shuffle(graph: Stage, enabled: bool) -> Stage:
    """Switch every shuffle. Switching on adds one before each shard that has none."""

    def ensured(stage: Stage) -> Stage:
        shuffled = any(isinstance(one, Shuffle) for one in stage.walk())
        return stage if shuffled or not enabled else Shuffle((stage,))

    def switch(stage: Stage) -> Stage:
        if isinstance(stage, AnyShuffle):
            return replace(stage, enabled=enabled)
        return stage.on(ensured(stage.parent)) if isinstance(stage, Shard) else stage

    graph = graph.rewritten(switch)
    return graph if graph.sharded else before_tail(graph, ensured)


def unsharded(graph: Stage) -> Stage:
    bare = graph.rewritten(lambda stage: stage.parent if isinstance(stage, Shard) else stage)
    return Unsharded((bare,))


def split_over_workers(graph: Stage) -> Stage:
    return before_tail(graph, lambda stage: Shard((stage,), WORKERS_ONLY))


def is_meant_whole(graph: Stage) -> bool:
    return any(isinstance(stage, Unsharded) for stage in graph.walk())
