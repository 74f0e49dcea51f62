"""Recognising the stages that the planner moves, inserts and switches, by their roles.

A stage in a role must have the members below. Each function narrows the type to the class that
defines them, and subclassing that class is the easy way to get them. The planner sets the fields
marked * with `dataclasses.replace`.

    Role            Class          Members
    SHARD           Shard          options, prebuilt, batch*, drop_last*
    SHUFFLE         Shuffle        enabled*, seed*, buffer_size, lanes, chosen, algorithm()
    LOCAL_SHUFFLE   LocalShuffle   enabled*, seed*
    SWITCHED        any            enabled*, seed*
    TAKE            Header         limit
    BATCH           Batch          size, drop_last, resumes*, is_last*, steps(), samples()
    BUCKETS         Rebucket       is_last*
    BY_LENGTH       BatchBy        is_last*, is_cycled*, with_own_shuffle()
    NAMED_MIX       NamedMix       names, phases, per_consumer*
    STEP_MIX        StepMix        names, phases, remainder*

The other roles require no members. A stage whose effect is `SOURCE` must be a `Source`, one with
`Behaviour.SKIPS` a `Stride`, and one with `Behaviour.OVERLAPS` a `RowWindows`.
"""

from typing import TypeGuard

from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role
from shardpipes.stages.batch import Batch
from shardpipes.stages.batch_by import BatchBy
from shardpipes.stages.buckets import Rebucket
from shardpipes.stages.mixing.named_mix import NamedMix
from shardpipes.stages.mixing.step_mix import StepMix
from shardpipes.stages.positional import Header, Stride
from shardpipes.stages.shard import Shard
from shardpipes.stages.shuffle import AnyShuffle, Shuffle
from shardpipes.stages.windows.windows import RowWindows


def is_source(stage: Stage) -> TypeGuard[Source]:
    return stage.effect is Effect.SOURCE


def is_shard(stage: Stage) -> TypeGuard[Shard]:
    return Role.SHARD in stage.traits


def is_shuffle(stage: Stage) -> TypeGuard[Shuffle]:
    return Role.SHUFFLE in stage.traits


def is_any_shuffle(stage: Stage) -> TypeGuard[AnyShuffle]:
    return bool(stage.traits & ANY_SHUFFLE)


def is_switched(stage: Stage) -> TypeGuard[AnyShuffle]:
    """Whether the stage has `enabled` and `seed`. It need not really be an `AnyShuffle`."""
    return bool(stage.traits & ({Role.SWITCHED} | ANY_SHUFFLE))


def is_take(stage: Stage) -> TypeGuard[Header]:
    return Role.TAKE in stage.traits


def is_skip(stage: Stage) -> TypeGuard[Stride]:
    return Behaviour.SKIPS in stage.traits


def holds_out(stage: Stage) -> bool:
    """Whether the stage is a `skip` that leaves out some items, and the same in every pass."""
    return is_skip(stage) and stage.holds_out and stage.start > 0


def is_windows(stage: Stage) -> TypeGuard[RowWindows]:
    return Behaviour.OVERLAPS in stage.traits


def is_batch(stage: Stage) -> TypeGuard[Batch]:
    return Role.BATCH in stage.traits


def is_buckets(stage: Stage) -> TypeGuard[Rebucket]:
    return Role.BUCKETS in stage.traits


def is_batch_by(stage: Stage) -> TypeGuard[BatchBy]:
    return Role.BY_LENGTH in stage.traits


def is_named_mix(stage: Stage) -> TypeGuard[NamedMix]:
    return Role.NAMED_MIX in stage.traits


def is_step_mix(stage: Stage) -> TypeGuard[StepMix]:
    return Role.STEP_MIX in stage.traits
