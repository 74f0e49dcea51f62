"""The rules that are checked whenever a stage is chained."""

from collections.abc import Sequence
from dataclasses import replace

from shardpipes.core.graph import all_sources_have, having, rewrite, suggested, walk, written
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, SourceTrait
from shardpipes.errors import PipeOrderError
from shardpipes.plan.counting import how_to_keep_count, why_remainder_fails, why_uncounted
from shardpipes.plan.roles import is_shard, is_shuffle
from shardpipes.plan.subsets import check_pairing
from shardpipes.plan.window_cuts import check_cut
from shardpipes.stages.shard import Shard, Sharding
from shardpipes.stages.shuffle import LocalShuffle, Shuffle


def sharding(graph: Stage) -> Sharding | None:
    """Return the options of the pipe's shards, which are all equal, or None if it has no shard."""
    if not graph.sharded:
        return None
    while not is_shard(graph):
        graph = next(parent for parent in reversed(graph.parents) if parent.sharded)
    return graph.options


def _is_prebuilt(graph: Stage) -> bool:
    return any(is_shard(stage) and stage.prebuilt for stage in walk(graph))


def add_shuffle(shuffle: Shuffle) -> Stage:
    """Return the stage that `.shuffle()` adds, or raise if a shuffle is not allowed here."""
    graph = shuffle.parent
    if not graph.sharded:
        _refuse_after_batch_by(shuffle)
        return shuffle
    if _shuffled_then_expanded(graph):
        if (shuffle.chosen and not shuffle.chosen.buffers) or shuffle.lanes:
            raise ValueError(
                "a .shuffle() after .sharding_filter() can only be a buffer; "
                "give only buffer_size and seed"
            )
        return LocalShuffle((graph,), buffer_size=shuffle.buffer_size, seed=shuffle.seed)
    if _is_prebuilt(graph):
        raise PipeOrderError(
            "a prebuilt data set has its shuffle and its sharding_filter inside, so another "
            ".shuffle() would mix only this rank's shard. Pass shuffle=True to the DataLoader "
            "or to the data set instead."
        )

    def corrected(stage: Stage) -> Stage:
        unshuffled = is_shard(stage) and not is_shuffle(stage.parent)
        return stage.on(shuffle.on(stage.parent)) if unshuffled else stage

    raise PipeOrderError(
        ".shuffle() after .sharding_filter() would mix only this rank's shard, and give each "
        f"rank the same samples in every epoch. Write\n    {suggested(rewrite(graph, corrected))}\n"
        "or use .local_shuffle(buffer_size) if a shuffle inside the shard is what you want."
    )


def _shuffled_then_expanded(graph: Stage) -> bool:
    """Whether every shard has an enabled shuffle before it, and an expanding stage after it."""

    def keeps_items(stage: Stage) -> bool:
        return not (
            stage.effect in (Effect.EXPAND, Effect.PACK) or Behaviour.MAY_EXPAND in stage.traits
        )

    if any(map(is_shard, walk(graph, keeps_items))):
        return False
    return all(
        any(
            Behaviour.VARIES in stage.traits
            for stage in having(shard, {Role.SHUFFLE, Behaviour.RESAMPLES})
        )
        for shard in having(graph, {Role.SHARD})
    )


def add_shard(shard: Shard) -> Stage:
    """Return the stage that `.sharding_filter()` adds, or raise if it is not allowed here."""
    graph = shard.parent
    if graph.sharded:
        holder = "a prebuilt data set" if _is_prebuilt(graph) else written(graph)
        raise PipeOrderError(
            f"{holder} is sharded already, and a second .sharding_filter() would lose samples. "
            "Remove it, and give its options to the first one."
        )
    _refuse_after_batch_by(shard)
    if Role.LOCAL_SHUFFLE in graph.upstream:
        raise PipeOrderError(
            ".local_shuffle() gives each worker its own order, so it belongs after "
            ".sharding_filter(). Use .shuffle() before the shard."
        )
    if shard.options.by == "file" and not all_sources_have(graph, SourceTrait.HAS_PARTS):
        raise ValueError(
            f"by='file' needs files or part_sizes=, and {written(graph)} has neither; omit by="
        )
    return shard


def _refuse_after_batch_by(stage: Stage) -> None:
    if Role.BY_LENGTH in stage.upstream:
        raise PipeOrderError(
            f"batch_by plans each epoch's batches for all ranks, so .{stage.name}() belongs before "
            "it. Write\n    source.shuffle().sharding_filter().map(...).batch_by(...)"
        )


def check_counted_for_batch_by(planned: Stage) -> None:
    """Raise unless the pipe that `.batch_by()` is chained on is counted."""
    if not planned.counted:
        raise PipeOrderError(
            "batch_by plans an epoch's batches beforehand, so it needs a pipe with a len(). This "
            f"one has none, because {why_uncounted(planned)}. To batch items by length as they "
            f"come, write .max_token_bucketize(budget, len_fn).{how_to_keep_count(planned)}"
        )


def check_batches_of_one(graph: Stage) -> None:
    """Raise if a loader with its default `batch_size=1` would get the batches of `batch_by`."""
    stages = walk(graph, lambda stage: stage.effect not in (Effect.EXPAND, Effect.PACK))
    if any(Role.BY_LENGTH in stage.traits for stage in stages):
        raise PipeOrderError(
            "batch_by makes the batches, and the loader's default batch_size=1 would wrap each "
            "of them in another. Give the loader batch_size=None."
        )


def check_join(name: str, inputs: Sequence[Stage]) -> None:
    """Raise unless the inputs of the join `name` are all unsharded, or all sharded alike."""
    options = [sharding(graph) for graph in inputs]
    if None in options and any(options):
        raise PipeOrderError(
            f"{name} joins a sharded pipe with an unsharded one, whose samples every rank would "
            f"repeat. Add .sharding_filter() to {written(inputs[options.index(None)])}, or shard "
            "once after joining."
        )
    if len({own and replace(own, remainder=own.sample_remainder) for own in options}) > 1:
        raise PipeOrderError(
            f"{name} joins pipes whose sharding_filter options differ; give them all the same"
        )


def check_plan(planned: Stage, options: Sharding) -> None:
    """Raise if a stage or an option can't work in the graph as it was rewritten."""
    for stage in walk(planned):
        stage.check()
        check_cut(stage)
        if Behaviour.PAIRS in stage.traits and Behaviour.SELECTS_BY_RECORD in stage.upstream:
            check_pairing(stage)
        if is_shuffle(stage):
            _check_algorithm(stage, options)
    if options.by == "file" and Role.BY_LENGTH in planned.upstream:
        raise ValueError(
            "batch_by draws each batch from all files, which by='file' forbids; omit by="
        )
    if options.sample_remainder != "keep" and (cause := why_remainder_fails(planned)):
        raise ValueError(
            f"remainder={options.remainder!r} can't give the ranks equally many items, because "
            f"{cause}. Leave it out, as sp.DataLoader gives the ranks equally many steps."
        )


def _check_algorithm(shuffle: Shuffle, options: Sharding) -> None:
    algorithm = shuffle.algorithm(options.by)
    if (not shuffle.counted or shuffle.endless) and not algorithm.buffers:
        raise ValueError(
            f"algo={algorithm.name!r} needs indices or files, and {written(shuffle.parent)} is a "
            "stream. Use buffer_size=, or shuffle earlier in the chain."
        )
    if Role.SCHEDULED in shuffle.upstream and not algorithm.buffers:
        raise PipeOrderError(
            "a shuffle after a mix would undo its schedule of weights. Shuffle each of its inputs."
        )
    if not algorithm.in_lanes and options.by == "file":
        raise ValueError(
            f"algo={algorithm.name!r} mixes all files, which by='file' forbids; omit one of them"
        )
