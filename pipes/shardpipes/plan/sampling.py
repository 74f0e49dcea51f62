"""Placing `sample` where its input is in source order, and before the work on each draw."""

from collections.abc import Callable

from shardpipes.core.graph import having, rewrite, written
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role
from shardpipes.errors import PipeOrderError
from shardpipes.order.weighted import Weights
from shardpipes.plan.counting import why_uncounted
from shardpipes.plan.roles import is_shard, is_shuffle
from shardpipes.stages.sample import WeightedSample

_DEALING = {Role.SHUFFLE, Role.SHARD}
_CROSSED = _DEALING | {Role.LOCAL_SHUFFLE, Behaviour.DROPS_FAILURES}
_UNSETTLING = {Role.SHARD, Behaviour.VARIES, Behaviour.REPEATS} | ANY_SHUFFLE


def add_sample(graph: Stage, weights: Weights, count: int) -> Stage:
    def sampled(stage: Stage) -> Stage | None:
        if stage.effect is Effect.ONE_TO_ONE or stage.traits & _CROSSED:
            return None
        bare, dealt = _undealt(stage)
        _check_input(bare)
        return dealt(WeightedSample((bare,), weights, count))

    placed = rewrite(graph, stop=sampled)
    if any(is_shard(one) and not one.prebuilt for one in having(graph, {Role.SHARD})):
        raise PipeOrderError(
            ".sample() draws from the whole data set, so it belongs before .sharding_filter(). "
            f"Write\n    {written(placed)}"
        )
    return placed


def _undealt(top: Stage) -> tuple[Stage, Callable[[Stage], Stage]]:
    """A concat without its inputs' shuffles and shards, and how to put one of each after it."""
    removed: list[Stage] = []

    def ends(stage: Stage) -> Stage | None:
        crossed = stage.effect is Effect.ONE_TO_ONE or stage.traits & (
            _DEALING | {Behaviour.CHAINS}
        )
        return None if crossed else stage

    def remove(stage: Stage) -> Stage:
        if not stage.traits & _DEALING:
            return stage
        removed.append(stage)
        return stage.parent

    def dealt(stage: Stage) -> Stage:
        for role in (is_shuffle, is_shard):
            stage = next((one.on(stage) for one in removed if role(one)), stage)
        return stage

    return rewrite(top, remove, ends), dealt


def _check_input(graph: Stage) -> None:
    if unsettling := having(graph, _UNSETTLING):
        stage = graph if unsettling[-1].traits & _CROSSED else unsettling[-1]
        raise PipeOrderError(
            f"sample's weights are in source order, which is lost after {stage.name} in "
            f"{written(graph)}. Call sample before {stage.name}, and only once."
        )
    if not graph.counted:
        raise PipeOrderError(
            f"sample needs a counted pipe, and {written(graph)} is not, because "
            f"{why_uncounted(graph)}. To leave samples out, give them a weight of 0."
        )
