"""Moving shuffles and the shard towards the source, so that they act on indices or files.

Nothing has to move across counted stages: their views are lazy, so a later shuffle or split already
acts on positions. These rules are for uncounted stages. To "sink" a stage is to move it towards the
source, and `below` is a stage on the way there.
"""

from dataclasses import replace

from shardpipes.core.graph import all_sources_have, fold, having, rewrite, walk
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role, SourceTrait
from shardpipes.order.algorithms import PARTS_ONLY
from shardpipes.plan.roles import (
    is_any_shuffle,
    is_batch,
    is_batch_by,
    is_shard,
    is_shuffle,
    is_source,
)
from shardpipes.stages.batch import Batch
from shardpipes.stages.shard import Shard
from shardpipes.stages.shuffle import LocalShuffle, Shuffle

_ITEMWISE = (Effect.ONE_TO_ONE, Effect.FILTER)
_RESHAPING = (Effect.EXPAND, Effect.PACK, Effect.MERGE)


def move_work(graph: Stage) -> Stage:
    """Return the graph as it runs: without disabled shuffles, and with work moved to the source."""
    return _with_equal_shares(rewrite(rewrite(graph, _move), _with_like_shuffles))


def _with_like_shuffles(stage: Stage) -> Stage:
    """Keep the shuffles before a `zip` from following chunks or a mix, as its inputs differ."""
    followed = {SourceTrait.CHUNKED, Role.NAMED_MIX}
    if not (Behaviour.PAIRS in stage.traits and stage.upstream & followed):
        return stage
    return rewrite(stage, lambda one: replace(one, follows_input=False) if is_shuffle(one) else one)


def _with_equal_shares(root: Stage) -> Stage:
    """Ask the sources that are cycled for ever to give all workers equally much.

    Each worker repeats its own share, so a small share would be seen more often than a large one.
    """
    if root.counted or SourceTrait.FORWARD_ONLY not in root.upstream:
        return root

    def keeps_neighbours(stage: Stage) -> bool:  # A mix does not.
        return not (stage.effect is Effect.MERGE and Behaviour.VARIES in stage.traits)

    # The stages whose neighbouring items a later `apply`, `groupby` or the like may put together.
    grouped = {
        earlier
        for stage in having(root, {Behaviour.REGROUPS})
        if stage.effect is Effect.BARRIER and Behaviour.KEEPS_COUNT not in stage.traits
        for earlier in walk(stage, keeps_neighbours)
    }

    def equal(below: Stage) -> Stage | None:
        return below.in_equal_shares(keep_neighbours=below in grouped) if is_source(below) else None

    def at_cycle(stage: Stage) -> Stage | None:
        for_ever = Behaviour.REPEATS in stage.traits and stage.endless and not stage.parent.endless
        return rewrite(stage, stop=equal) if for_ever else None

    return rewrite(root, stop=at_cycle)


def _move(stage: Stage) -> Stage:
    if Role.WHOLE in stage.traits or (is_any_shuffle(stage) and not stage.enabled):
        return stage.parent
    if Behaviour.RESAMPLES in stage.traits:
        return Shuffle((stage,))
    if is_shuffle(stage) and Behaviour.RESAMPLES in stage.upstream:
        stage = _replacing_sample_shuffle(stage)
    if is_batch_by(stage):
        return stage.with_own_shuffle()
    if stage.counted:
        return stage
    if is_shuffle(stage):
        return _sink_shuffle(stage)
    if Role.LOCAL_SHUFFLE in stage.traits:
        return _sink_local_shuffle(stage)
    if is_shard(stage):
        return _sink_shard(stage)
    if is_batch(stage):
        return stage.on(_tell_shard_batch_size(stage))
    return stage


def _replacing_sample_shuffle(shuffle: Shuffle) -> Shuffle:
    """Remove the shuffle that the planner added after `sample`, as the user's `shuffle` follows.

    It stays if the user's shuffle is a buffer, which alone would leave the draws nearly sorted.
    """

    def without_shuffle(below: Stage) -> Stage | None:
        if is_shuffle(below) and Behaviour.RESAMPLES in below.parent.traits:
            return below.parent
        return None if below.effect in _ITEMWISE else below

    if shuffle.chosen and shuffle.chosen.buffers:
        return shuffle
    return shuffle.on(rewrite(shuffle.parent, stop=without_shuffle))


def _sink_shuffle(shuffle: Shuffle) -> Stage:
    """Move a shuffle back across one-to-one stages and filters."""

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
    """Shuffle the sources before `top` too, as the buffer after it mixes only nearby items.

    With `keep_neighbours`, only whole parts are permuted, and each keeps its order.
    """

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
    """Move a local shuffle back across uncounted one-to-one stages."""

    def landed(below: Stage) -> Stage | None:
        crosses = below.effect is Effect.ONE_TO_ONE and not below.counted
        return None if crosses else shuffle.on(below)

    return rewrite(shuffle.parent, stop=landed)


def _sink_shard(shard: Shard) -> Stage:
    """Move the shard as near to the sources as it may go. A shuffle that it crosses turns local."""
    on_way_to_files = _stages_on_way_to_files(shard)

    def landed(below: Stage) -> Stage | None:
        if below.counted or shard.options.by == "sample":
            return shard.on(below)
        if is_source(below):
            return below.absorb(shard) or shard.on(below)
        # A named mix's weights hold in each consumer's share only if the shard precedes the mix.
        named_mix = Role.NAMED_MIX in below.traits and shard.options.sample_remainder == "keep"
        crosses = below.effect is Effect.ONE_TO_ONE or below in on_way_to_files or named_mix
        return None if crosses else shard.on(below)

    def crossed(stage: Stage) -> Stage:
        if is_shuffle(stage):
            return LocalShuffle(stage.parents, buffer_size=stage.buffer_size, seed=stage.seed)
        return stage

    return rewrite(shard.parent, crossed, landed)


def _stages_on_way_to_files(shard: Shard) -> set[Stage]:
    """Return the stages across which the shard can move all the way to file sources.

    Crossing them may leave the ranks uneven, but saves each worker from reading all the files.
    """
    crossable = set()

    def at_bottom(stage: Stage) -> bool | None:
        if stage.counted or is_source(stage):
            return shard.options.by == "file" or all_sources_have(stage, SourceTrait.READS_FILES)
        return None

    def reaches(stage: Stage, parents: list[bool]) -> bool:
        if stage.effect in (*_ITEMWISE, *_RESHAPING, Effect.REORDER) and all(parents):
            crossable.add(stage)
        return stage in crossable

    fold(shard.parent, reaches, at_bottom)
    return crossable


def _tell_shard_batch_size(batch: Batch) -> Stage:
    """Return the batch's parent, with the batch size set on a shard that only maps follow."""

    def updated(below: Stage) -> Stage | None:
        if is_shard(below):
            return replace(below, batch=batch.size, drop_last=batch.drop_last)
        return None if below.effect is Effect.ONE_TO_ONE else below

    return rewrite(batch.parent, stop=updated)
