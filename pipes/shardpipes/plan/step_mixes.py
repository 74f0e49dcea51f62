"""Preparing the inputs of `sp.mix(per="step")`, so that each gives whole steps.

A counted input cuts its last batches for the ranks itself. If any input is uncounted, each gets a
`Deal`, and the pipe then runs as that of a single rank; see `Run.dealt`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardpipes.core.cursor import State
from shardpipes.core.graph import before_maps, rewrite
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role
from shardpipes.errors import PipeOrderError
from shardpipes.order.steps import Remainder
from shardpipes.plan.roles import is_buckets, is_shard, is_step_mix
from shardpipes.plan.switching import before_tail
from shardpipes.stages.batch_by import with_cycled_batches
from shardpipes.stages.mixing.dealing import Deal
from shardpipes.stages.mixing.named_mix import NamedMix
from shardpipes.stages.mixing.step_mix import StepMix


def step_mix(root: Stage) -> StepMix | None:
    """Return the pipe's mix with `per="step"`, or raise if a later stage would undo its steps."""
    if Role.STEP_MIX not in root.upstream:
        return None
    while _is_map(root) or root.traits & {Role.SHARD, Role.SINK}:
        root = root.parent
    is_nested = any(Role.STEP_MIX in parent.upstream for parent in root.parents)
    if is_step_mix(root) and not is_nested:
        return root
    remedy = {
        "batch": "Batch each input of the mix, and give the loader batch_size=None.",
        "cycle": "Give the mix stop='never'.",
    }.get(root.name, "Do that to each input of the mix.")
    raise PipeOrderError(
        f"{root.name} after mix(per='step') would give the ranks of a step different inputs, so "
        f"only stages such as map and collate may follow. {remedy}"
    )


def with_sharded_inputs(graph: Stage) -> Stage:
    """Move a shard that follows the mix into each input, to before its batching."""
    if (mix := step_mix(graph)) is None or mix.sharded:
        return graph
    shard = graph
    while not is_shard(shard):
        shard = shard.parent
    inputs = (
        _below_maps(parent, lambda batches: before_tail(batches, shard.on))
        for parent in mix.parents
    )
    sharded = mix.on(*inputs)
    return rewrite(
        graph,
        lambda stage: stage.parent if is_shard(stage) else stage,
        lambda stage: sharded if stage is mix else None,
    )


def with_whole_steps(root: Stage, remainder: Remainder) -> Stage:
    """Make each input of the mix give a multiple of the ranks in batches, as far as it can."""
    if (mix := step_mix(root)) is None:
        return root
    if Role.SINK in root.traits:  # What is written has no steps, and must have each sample once.
        plain = NamedMix(mix.parents, mix.seed, mix.stop, mix.names, mix.phases, None)
        return rewrite(root, stop=lambda stage: plain if stage is mix else None)
    if mix.counted:
        inputs = [rewrite(parent, stop=_marked) for parent in mix.parents]
    else:
        inputs = [
            _below_maps(parent, lambda batches, name=name: _dealt(batches, name, remainder))  # type: ignore[misc]
            for name, parent in zip(mix.names, mix.parents, strict=True)
        ]
    prepared = replace(mix, parents=tuple(inputs), remainder=remainder)
    return rewrite(root, stop=lambda stage: prepared if stage is mix else None)


def was_repeat(state: State, rank: int) -> bool:
    """Whether `rank` repeated another's batch in the step after which a lane has this `state`."""
    own = state["input"]["sources"][state["account"]["last"]]
    while "dealt" not in own:
        own = own["input"]
    return bool(rank >= own["dealt"])


def _marked(stage: Any) -> Any:
    """Set `is_last` on a batching stage that only maps follow, so that it adapts to a resize."""
    if stage.effect is Effect.ONE_TO_ONE:
        return None
    if stage.endless:
        return with_cycled_batches(stage) if Behaviour.REPEATS in stage.traits else stage
    return replace(stage, is_last=True) if stage.sharded and hasattr(stage, "is_last") else stage


def _dealt(batches: Stage, name: str, remainder: Remainder) -> Deal:
    batch = before_maps(batches.parent) if is_buckets(batches) else batches
    is_group = batches.effect is Effect.GROUP
    if is_group and Behaviour.DROPS_LAST in batch.traits:
        return Deal((batches,), name, "drop", splits=False)
    return Deal((batches,), name, remainder, splits=is_group)


def _is_map(stage: Stage) -> bool:
    return stage.effect is Effect.ONE_TO_ONE and Behaviour.REMEMBERS not in stage.traits


def _below_maps(top: Stage, change: Callable[[Stage], Stage]) -> Stage:
    """Apply `change` to the last stage up to `top` that is neither a map nor a cycle."""

    def changed(stage: Stage) -> Stage | None:
        return None if _is_map(stage) or Behaviour.REPEATS in stage.traits else change(stage)

    return rewrite(top, stop=changed)
