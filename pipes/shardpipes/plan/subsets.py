"""Placing `random_split` where a sample's place is the same in every epoch and on every rank."""

from collections.abc import Sequence

from shardpipes.core.graph import having, rewrite
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role
from shardpipes.errors import PipeOrderError
from shardpipes.stages.random_split import SubsetByPlace

_UNSETTLING = {Role.SHARD, Behaviour.VARIES, Behaviour.REPEATS} | ANY_SHUFFLE
_CROSSED = {Role.SHARD, Behaviour.CHAINS} | ANY_SHUFFLE


def has_settled_places(graph: Stage) -> bool:
    return not graph.upstream & _UNSETTLING


def add_split(graph: Stage, weights: Sequence[float], which: int, seed: int) -> Stage:
    def split(stage: Stage) -> Stage | None:
        if stage.counted and has_settled_places(stage):
            return SubsetByPlace((stage,), weights, which, seed, by_index=True)
        if stage.effect in (Effect.ONE_TO_ONE, Effect.FILTER) or stage.traits & _CROSSED:
            return None
        _refuse_regrouped(stage)
        return SubsetByPlace((stage,), weights, which, seed, by_index=False)

    return rewrite(graph, stop=split)


def _refuse_regrouped(graph: Stage) -> None:
    for stage in having(graph, {Behaviour.REGROUPS}):
        if Behaviour.FOLLOWS_SAMPLES not in stage.traits:
            raise PipeOrderError(
                f"what {stage.name} puts together changes with the epoch and the layout, so the "
                f"subsets would leak into each other. Call random_split before {stage.name}."
            )
