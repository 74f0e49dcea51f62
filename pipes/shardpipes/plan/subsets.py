"""Inserting `random_split` where a sample's position is the same in every epoch and rank."""

from collections.abc import Sequence

from shardpipes.core.graph import having, rewrite
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role
from shardpipes.errors import PipeOrderError
from shardpipes.stages.random_split import SubsetByPosition

# After a stage with one of these traits, a sample's position depends on the epoch, lap or rank.
_REORDERING = {Role.SHARD, Behaviour.VARIES, Behaviour.REPEATS} | ANY_SHUFFLE
# `random_split` moves back across stages with these traits, and across maps and filters.
_CROSSED = {Role.SHARD, Behaviour.CHAINS} | ANY_SHUFFLE


def has_fixed_positions(graph: Stage) -> bool:
    """Whether each sample has one position, which is the same in every epoch and on every rank."""
    return not graph.upstream & _REORDERING


def add_split(graph: Stage, weights: Sequence[float], subset: int, seed: int) -> Stage:
    """Return `graph` reduced to subset number `subset` of a `random_split`."""

    def split(stage: Stage) -> Stage | None:
        if stage.counted and has_fixed_positions(stage):
            return SubsetByPosition((stage,), weights, subset, seed, by_index=True)
        if stage.effect in (Effect.ONE_TO_ONE, Effect.FILTER) or stage.traits & _CROSSED:
            return None
        _refuse_regrouped(stage)
        return SubsetByPosition((stage,), weights, subset, seed, by_index=False)

    return rewrite(graph, stop=split)


def _refuse_regrouped(graph: Stage) -> None:
    for stage in having(graph, {Behaviour.REGROUPS}):
        if Behaviour.FOLLOWS_SAMPLES not in stage.traits:
            raise PipeOrderError(
                f"what {stage.name} puts together changes with the epoch and the numbers of ranks "
                "and workers, so the subsets would leak into each other. Call random_split before "
                f"{stage.name}."
            )
