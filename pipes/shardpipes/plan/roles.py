"""The stages that the planner moves, inserts and switches, known by their traits."""

from typing import TypeGuard

from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import Effect, Trait
from shardpipes.stages.batch import Batch
from shardpipes.stages.mixing.named_mix import NamedMix
from shardpipes.stages.shard import Shard
from shardpipes.stages.shuffle import AnyShuffle, Shuffle


def is_source(stage: Stage) -> TypeGuard[Source]:
    return stage.effect is Effect.SOURCE


def is_shard(stage: Stage) -> TypeGuard[Shard]:
    return Trait.SHARD in stage.traits


def is_shuffle(stage: Stage) -> TypeGuard[Shuffle]:
    return Trait.SHUFFLE in stage.traits


def is_any_shuffle(stage: Stage) -> TypeGuard[AnyShuffle]:
    return bool(stage.traits & Trait.ANY_SHUFFLE)


def is_switched(stage: Stage) -> TypeGuard[AnyShuffle]:
    return bool(stage.traits & (Trait.ANY_SHUFFLE | Trait.SWITCHED))


def is_batch(stage: Stage) -> TypeGuard[Batch]:
    return Trait.BATCH in stage.traits


def is_named_mix(stage: Stage) -> TypeGuard[NamedMix]:
    return Trait.NAMES in stage.traits
