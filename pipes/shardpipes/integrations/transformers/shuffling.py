"""Shuffling a training pipe as the Trainer's arguments ask."""

from dataclasses import replace
from typing import Any

from shardpipes.core.graph import rewrite, walk
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect
from shardpipes.errors import warn
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_any_shuffle, is_shard, is_shuffle
from shardpipes.plan.switching import with_seed
from shardpipes.stages.shuffle import LocalShuffle, Shuffle

_ANY_ORDER = (Effect.ONE_TO_ONE, Effect.FILTER, Effect.EXPAND, Effect.PACK, Effect.REORDER)


def as_asked(graph: Stage, args: Any) -> Stage:
    """The sharded `graph`, with `train_sampling_strategy` and the seeds of `args` applied."""
    if (strategy := args.train_sampling_strategy) not in ("random", "sequential"):
        warn(
            f"train_sampling_strategy={strategy!r} does not apply to a pipe, so batches may hold "
            "more padding. Pack the pipe, or give the Trainer an sp.DataLoader over its "
            ".bucketbatch()."
        )
    seed = args.data_seed
    if strategy != "sequential" and not Plan(graph).shuffled:
        graph = rewrite(graph, _switched_on, stop=_with_shuffle)
        seed = Plan(graph).seed if seed is None else seed
        seed = args.seed if seed is None else seed
    return graph if seed is None else with_seed(graph, seed)


def _switched_on(stage: Stage) -> Stage:
    return replace(stage, enabled=True) if is_any_shuffle(stage) else stage


def _with_shuffle(stage: Stage) -> Stage | None:
    """`stage` with a shuffle after it, or None if its inputs are the better place for one.

    A shuffle belongs before the shard, a cycle and a mix. But before a stage such as `header` or
    `skip` it would change which rows are trained on.
    """
    if is_shuffle(stage):
        return _switched_on(stage)
    too_late = stage.sharded or any(map(_cycles_or_mixes, walk(stage)))
    if too_late and _takes_any_order(stage):
        return None
    return LocalShuffle((stage,)) if stage.sharded else Shuffle((stage,))


def _cycles_or_mixes(stage: Stage) -> bool:
    kinds = {Behaviour.REPEATS, Behaviour.VARIES}
    return stage.effect is Effect.MERGE and bool(stage.traits & kinds)


def _takes_any_order(stage: Stage) -> bool:
    if Behaviour.SELECTS_BY_POSITION in stage.traits:
        return False
    return stage.effect in _ANY_ORDER or is_shard(stage) or _cycles_or_mixes(stage)
