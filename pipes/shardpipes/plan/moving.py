"""Moving shuffles and the shard towards the source.

Counted stages need no moving: their views are lazy, so a shuffle or a split above them already
acts on positions. These rules are for what lies between.
"""

from dataclasses import replace

from shardpipes.core.graph import all_sources_have, fold, rewrite
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role, SourceTrait
from shardpipes.order.algorithms import PARTS_ONLY
from shardpipes.plan.roles import is_any_shuffle, is_batch, is_shard, is_shuffle, is_source
from shardpipes.stages.batch import Batch
from shardpipes.stages.shard import Shard
from shardpipes.stages.shuffle import LocalShuffle, Shuffle

_ITEMWISE = (Effect.ONE_TO_ONE, Effect.FILTER)
_RESHAPING = (Effect.EXPAND, Effect.PACK, Effect.MERGE)


def move_work(graph: Stage) -> Stage:
    return rewrite(graph, _move)


def _move(stage: Stage) -> Stage:
    if Role.WHOLE in stage.traits or (is_any_shuffle(stage) and not stage.enabled):
        return stage.parent
    if Behaviour.RESAMPLES in stage.traits:
        return Shuffle((stage,))
    if is_shuffle(stage) and Behaviour.RESAMPLES in stage.upstream:
        stage = _taking_over_draws(stage)
    if stage.counted:
        return stage
    if is_shuffle(stage):
        return _sink_shuffle(stage)
    if Role.LOCAL_SHUFFLE in stage.traits:
        return _sink_local_shuffle(stage)
    if is_shard(stage):
        return _sink_shard(stage)
    if is_batch(stage):
        return stage.on(_announce_batch(stage))
    return stage


def _taking_over_draws(shuffle: Shuffle) -> Shuffle:
    """Replace the shuffle that `sample` was given. A buffer alone would leave the draws sorted."""

    def bare(below: Stage) -> Stage | None:
        if is_shuffle(below) and Behaviour.RESAMPLES in below.parent.traits:
            return below.parent
        return None if below.effect in _ITEMWISE else below

    if shuffle.chosen and shuffle.chosen.buffers:
        return shuffle
    return shuffle.on(rewrite(shuffle.parent, stop=bare))


def _sink_shuffle(shuffle: Shuffle) -> Stage:
    def landed(below: Stage) -> Stage | None:
        if below.counted:
            return shuffle.on(below)
        if below.effect in _ITEMWISE:
            return None
        if is_source(below):
            return below.absorb(shuffle) or shuffle.on(below)
        return shuffle.on(_permute_sources(below, shuffle.seed, keep_neighbours=False))

    return rewrite(shuffle.parent, stop=landed)


def _permute_sources(top: Stage, seed: int | None, keep_neighbours: bool) -> Stage:
    """A buffer mixes only what is near, so the sources under it are permuted too."""

    def permuted(stage: Stage) -> Stage | None:
        if stage.upstream & ({SourceTrait.SHUFFLES_ITSELF} | ANY_SHUFFLE):
            return stage
        if stage.counted or is_source(stage):
            by_part = keep_neighbours or SourceTrait.FORWARD_ONLY in stage.upstream
            if stage.endless or (by_part and not all_sources_have(stage, SourceTrait.HAS_PARTS)):
                return stage
            shuffle = Shuffle((stage,), algo=PARTS_ONLY.name if by_part else None, seed=seed)
            if is_source(stage) and not stage.counted:
                return stage.absorb(shuffle) or stage
            return shuffle
        if stage.effect is Effect.PACK:
            return stage.on(_permute_sources(stage.parent, seed, keep_neighbours=True))
        return None if stage.effect in _ITEMWISE + _RESHAPING else stage

    return rewrite(top, stop=permuted)


def _sink_local_shuffle(shuffle: Stage) -> Stage:
    def landed(below: Stage) -> Stage | None:
        crosses = below.effect is Effect.ONE_TO_ONE and not below.counted
        return None if crosses else shuffle.on(below)

    return rewrite(shuffle.parent, stop=landed)


def _sink_shard(shard: Shard) -> Stage:
    above_files = _above_files(shard)

    def landed(below: Stage) -> Stage | None:
        if below.counted or shard.options.by == "sample":
            return shard.on(below)
        if is_source(below):
            return below.absorb(shard) or shard.on(below)
        # Only then do the weights of a mix hold in each consumer's share.
        named = Role.NAMED_MIX in below.traits and shard.options.remainder == "keep"
        crosses = below.effect is Effect.ONE_TO_ONE or below in above_files or named
        return None if crosses else shard.on(below)

    def crossed(stage: Stage) -> Stage:
        if is_shuffle(stage):
            return LocalShuffle(stage.parents, buffer_size=stage.buffer_size, seed=stage.seed)
        return stage

    return rewrite(shard.parent, crossed, landed)


def _above_files(shard: Shard) -> set[Stage]:
    """The stages from which the shard can go all the way to files, which is worth uneven ranks."""
    found = set()

    def at_bottom(stage: Stage) -> bool | None:
        if stage.counted or is_source(stage):
            return shard.options.by == "file" or all_sources_have(stage, SourceTrait.READS_FILES)
        return None

    def reaches(stage: Stage, parents: list[bool]) -> bool:
        if stage.effect in (*_ITEMWISE, *_RESHAPING, Effect.REORDER) and all(parents):
            found.add(stage)
        return stage in found

    fold(shard.parent, reaches, at_bottom)
    return found


def _announce_batch(batch: Batch) -> Stage:
    def told(below: Stage) -> Stage | None:
        if is_shard(below):
            return replace(below, batch=batch.size, drop_last=batch.drop_last)
        return None if below.effect is Effect.ONE_TO_ONE else below

    return rewrite(batch.parent, stop=told)
