"""Inserting `sample` into a pipe.

Its weights are in the source's order, so it goes before any shuffle. It also goes before the maps,
so that they run anew on each draw.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shardpipes.core.graph import having, rewrite, sources, suggested, walk, written
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role
from shardpipes.errors import PipeOrderError
from shardpipes.order.keys import span
from shardpipes.order.weighted import Weights
from shardpipes.plan.counting import why_uncounted
from shardpipes.plan.roles import is_shard, is_shuffle
from shardpipes.stages.row_values import source_rows
from shardpipes.stages.sample import WeightedSample

_SHUFFLE_OR_SHARD = {Role.SHUFFLE, Role.SHARD}
# `sample` moves back across stages with these traits, and across one-to-one stages.
_CROSSED = _SHUFFLE_OR_SHARD | {Role.LOCAL_SHUFFLE, Behaviour.DROPS_FAILURES}
# After a stage with one of these traits, the samples are not in the source's order.
_REORDERING = {Role.SHARD, Behaviour.VARIES, Behaviour.REPEATS} | ANY_SHUFFLE
_SPLITS = {Behaviour.SELECTS_BY_RECORD, Behaviour.SELECTS_BY_POSITION}


def add_sample(graph: Stage, weights: NDArray[np.float64], count: int) -> Stage:
    """Return `graph` with a `WeightedSample` inserted, or raise if it has no valid position."""

    def sampled(stage: Stage) -> Stage | None:
        if stage.effect is Effect.ONE_TO_ONE or stage.traits & _CROSSED:
            return None
        bare, put_back = _without_shuffles_and_shards(stage)
        _check_input(bare)
        return put_back(WeightedSample((bare,), Weights(_of_subset(bare, weights)), count))

    placed = rewrite(graph, stop=sampled)
    if any(is_shard(stage) and not stage.prebuilt for stage in having(graph, {Role.SHARD})):
        raise PipeOrderError(
            ".sample() draws from the whole data set, so it belongs before .sharding_filter(). "
            f"Write\n    {suggested(placed)}"
        )
    return placed


def _of_subset(graph: Stage, weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the weights of a subset, given those or the weights of its whole source."""
    keeps_rows = all(
        len(stage.parents) == 1 and (stage.effect is Effect.ONE_TO_ONE or stage.traits & _SPLITS)
        for stage in walk(graph)
        if stage.parents
    )
    if not (keeps_rows and graph.upstream & _SPLITS):
        return weights
    subset, whole = graph.view(Run()), sources(graph)[0].view(Run())
    if len(weights) == whole.length:
        weights = weights[source_rows(subset, span(0, subset.length))]
    elif len(weights) != subset.length:
        raise ValueError(
            f"sample has {len(weights)} weights. Give one for each of the {whole.length} samples "
            f"before random_split, or for each of the {subset.length} after it, in source order"
        )
    if not weights.any():
        raise ValueError(f"no sample of {written(graph)} has a weight above 0")
    return weights


def _without_shuffles_and_shards(top: Stage) -> tuple[Stage, Callable[[Stage], Stage]]:
    """Remove the shuffles and shards from the inputs of a concat.

    Also return a function that chains the first shuffle and the first shard on another stage.
    """
    removed: list[Stage] = []

    def ends(stage: Stage) -> Stage | None:
        crossed = stage.effect is Effect.ONE_TO_ONE or stage.traits & (
            _SHUFFLE_OR_SHARD | {Behaviour.CHAINS}
        )
        return None if crossed else stage

    def remove(stage: Stage) -> Stage:
        if not stage.traits & _SHUFFLE_OR_SHARD:
            return stage
        removed.append(stage)
        return stage.parent

    def put_back(stage: Stage) -> Stage:
        for role in (is_shuffle, is_shard):
            stage = next((original.on(stage) for original in removed if role(original)), stage)
        return stage

    return rewrite(top, remove, ends), put_back


def _check_input(graph: Stage) -> None:
    """Raise unless `graph` is counted and in the source's order."""
    if reordering := having(graph, _REORDERING):
        stage = graph if reordering[-1].traits & _CROSSED else reordering[-1]
        raise PipeOrderError(
            f"sample's weights are in source order, which is lost after {stage.name} in "
            f"{written(graph)}. Call sample before {stage.name}, and only once."
        )
    if not graph.counted:
        raise PipeOrderError(
            f"sample needs a counted pipe (one whose length is known), and {written(graph)} is "
            f"not, because {why_uncounted(graph)}. To leave samples out, give them a weight of 0."
        )
