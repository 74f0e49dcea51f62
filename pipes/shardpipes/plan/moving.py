"""Moving shuffles and the shard towards the source.

Counted stages need no moving: their views are lazy, so a shuffle or a split above them already
acts on positions. These rules are for what lies between.
"""

from dataclasses import replace

from shardpipes.order.parts import PARTS_ONLY
from shardpipes.stages.base import Effect, Source, Stage
from shardpipes.stages.batch import Batch
from shardpipes.stages.shard import Shard, Unsharded
from shardpipes.stages.shuffle import AnyShuffle, LocalShuffle, Shuffle

_ITEMWISE = (Effect.ONE_TO_ONE, Effect.FILTER)
_RESHAPING = (Effect.EXPAND, Effect.PACK, Effect.MERGE)


def move_work(graph: Stage) -> Stage:
    return graph.rewritten(_move)


def _move(stage: Stage) -> Stage:
    if isinstance(stage, Unsharded) or (isinstance(stage, AnyShuffle) and not stage.enabled):
        return stage.parent
    if isinstance(stage, Shuffle):
        return _sink_shuffle(stage, stage.parent)
    if isinstance(stage, LocalShuffle):
        return _sink_local_shuffle(stage, stage.parent)
    if isinstance(stage, Shard):
        return _sink_shard(stage, stage.parent)
    if isinstance(stage, Batch) and not stage.counted:
        return stage.on(_announce_batch(stage, stage.parent))
    return stage


def _sink_shuffle(shuffle: Shuffle, below: Stage) -> Stage:
    if below.counted:
        return shuffle.on(below)
    if below.effect in _ITEMWISE:
        return below.on(_sink_shuffle(shuffle, below.parent))
    if isinstance(below, Source):
        return below.absorb(shuffle) or shuffle.on(below)
    return shuffle.on(_permute_source(below, shuffle.seed, keep_neighbours=False))


def _permute_source(stage: Stage, seed: int | None, keep_neighbours: bool) -> Stage:
    """A buffer mixes only what is near, so the source under it is permuted too."""
    if any(one.varies for one in stage.walk() if one.effect in (Effect.REORDER, Effect.SOURCE)):
        return stage
    if stage.counted or isinstance(stage, Source):
        by_part = keep_neighbours or any(source.sequential for source in stage.sources())
        if stage.endless or (by_part and not all(one.has_parts for one in stage.sources())):
            return stage
        shuffle = Shuffle((stage,), PARTS_ONLY if by_part else "auto", seed=seed)
        if isinstance(stage, Source) and not stage.counted:
            return stage.absorb(shuffle) or stage
        return shuffle
    if stage.effect not in _ITEMWISE + _RESHAPING:
        return stage
    keep_neighbours = keep_neighbours or stage.effect is Effect.PACK
    return stage.on(*(_permute_source(one, seed, keep_neighbours) for one in stage.parents))


def _sink_local_shuffle(shuffle: LocalShuffle, below: Stage) -> Stage:
    if below.effect is Effect.ONE_TO_ONE and not below.counted:
        return below.on(_sink_local_shuffle(shuffle, below.parent))
    return shuffle.on(below)


def _sink_shard(shard: Shard, below: Stage) -> Stage:
    if below.counted or shard.options.by == "sample":
        return shard.on(below)
    if isinstance(below, Source):
        return below.absorb(shard) or shard.on(below)
    if below.effect is not Effect.ONE_TO_ONE and not _reaches_files(below, shard):
        return shard.on(below)
    parents = tuple(_sink_shard(shard, parent) for parent in below.parents)
    if isinstance(below, Shuffle):
        return LocalShuffle(parents, "buffer", below.buffer_size, below.seed)
    return below.on(*parents)


def _reaches_files(stage: Stage, shard: Shard) -> bool:
    """Whether the shard can go all the way down to files, which is worth uneven ranks."""
    if stage.counted or isinstance(stage, Source):
        return shard.options.by == "file" or all(one.reads_files for one in stage.sources())
    passable = stage.effect in (*_ITEMWISE, *_RESHAPING, Effect.REORDER)
    return passable and all(_reaches_files(parent, shard) for parent in stage.parents)


def _announce_batch(batch: Batch, below: Stage) -> Stage:
    if isinstance(below, Shard):
        return replace(below, batch=batch.size, drop_last=batch.drop_last)
    if below.effect is Effect.ONE_TO_ONE:
        return below.on(_announce_batch(batch, below.parent))
    return below
