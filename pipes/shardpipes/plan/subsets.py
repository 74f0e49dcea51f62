"""Placing `random_split` where a sample's place is the same in every epoch and on every rank."""

from collections.abc import Sequence

from shardpipes.errors import PipeOrderError
from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.joins import Concat
from shardpipes.stages.keyed import Split
from shardpipes.stages.shard import Shard
from shardpipes.stages.shuffle import AnyShuffle


def add_split(graph: Stage, weights: Sequence[float], which: int, seed: int) -> Stage:
    settled = not any(isinstance(one, AnyShuffle | Shard) or one.varies for one in graph.walk())
    by_index = settled and graph.counted and not any(one.name == "cycle" for one in graph.walk())
    itemwise = graph.effect in (Effect.ONE_TO_ONE, Effect.FILTER)
    if not by_index and (itemwise or isinstance(graph, AnyShuffle | Shard | Concat)):
        return graph.on(*(add_split(parent, weights, which, seed) for parent in graph.parents))
    return (
        Split((graph,), weights, which, seed, True)
        if by_index
        else _by_hash(graph, weights, which, seed)
    )


def _by_hash(graph: Stage, weights: Sequence[float], which: int, seed: int) -> Stage:
    for stage in graph.walk():
        # Users' own stages and numbered items are split by the sample that they come from.
        if stage.regroups and stage.name not in ("apply", "enumerate"):
            raise PipeOrderError(
                f"what {stage.name} puts together changes with the epoch and the layout, so the "
                f"subsets would leak into each other. Call random_split before {stage.name}."
            )
    return Split((graph,), weights, which, seed, False)
