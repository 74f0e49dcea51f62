"""The rules that are checked whenever a stage is chained."""

from collections.abc import Sequence

from shardpipes.errors import PipeOrderError
from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.shard import Shard, Sharding
from shardpipes.stages.shuffle import LocalShuffle, Shuffle


def shards(graph: Stage) -> list[Shard]:
    return [stage for stage in graph.walk() if isinstance(stage, Shard)]


def sharding(graph: Stage) -> Sharding | None:
    return next((shard.options for shard in shards(graph)), None)


def add_shuffle(shuffle: Shuffle) -> Stage:
    """The stage that `.shuffle()` adds, if it may stand here."""
    graph = shuffle.parent
    if not graph.sharded:
        return shuffle
    if _shuffled_then_expanded(graph):
        if shuffle.algo not in ("auto", "buffer") or shuffle.lanes:
            raise ValueError(
                "a shuffle after the shard is a buffer; give only buffer_size and seed"
            )
        return LocalShuffle((graph,), "buffer", shuffle.buffer_size, shuffle.seed)
    if any(shard.prebuilt for shard in shards(graph)):
        raise PipeOrderError(
            "a prebuilt data set has its shuffle and its sharding_filter inside, so another "
            ".shuffle() would mix only this rank's shard. Pass shuffle=True to the DataLoader "
            "or to the data set instead."
        )

    def mend(stage: Stage) -> Stage:
        unshuffled = isinstance(stage, Shard) and not isinstance(stage.parent, Shuffle)
        return stage.on(shuffle.on(stage.parent)) if unshuffled else stage

    raise PipeOrderError(
        ".shuffle() after .sharding_filter() would mix only this rank's shard, and give each "
        f"rank the same samples in every epoch. Write\n    {graph.rewritten(mend).chain()}\n"
        "or use .local_shuffle(buffer_size) if a shuffle inside the shard is what you want."
    )


def _shuffled_then_expanded(stage: Stage, expanded: bool = False) -> bool:
    if isinstance(stage, Shard):
        return expanded and any(isinstance(one, Shuffle) and one.enabled for one in stage.walk())
    expanded = expanded or stage.effect in (Effect.EXPAND, Effect.PACK)
    return all(_shuffled_then_expanded(parent, expanded) for parent in stage.parents)


def add_shard(shard: Shard) -> Stage:
    graph = shard.parent
    if graph.sharded:
        holder = "a prebuilt data set" if shards(graph)[0].prebuilt else graph.chain()
        raise PipeOrderError(
            f"{holder} is sharded already, and a second .sharding_filter() would lose samples. "
            "Remove it, and give its options to the first one."
        )
    if any(isinstance(stage, LocalShuffle) for stage in graph.walk()):
        raise PipeOrderError(
            ".local_shuffle() gives each consumer its own order, so it belongs after "
            ".sharding_filter(). Use .shuffle() before the shard."
        )
    if shard.options.by == "file" and not all(source.has_parts for source in graph.sources()):
        raise ValueError(
            f"by='file' needs files or part_sizes=, and {graph.chain()} has neither; omit by="
        )
    return shard


def check_join(name: str, inputs: Sequence[Stage]) -> None:
    options = [sharding(graph) for graph in inputs]
    if None in options and any(options):
        raise PipeOrderError(
            f"{name} joins a sharded pipe with an unsharded one, whose samples every rank would "
            f"repeat. Add .sharding_filter() to {inputs[options.index(None)].chain()}, or shard "
            "once after joining."
        )
    if len(set(options)) > 1:
        raise PipeOrderError(
            f"{name} joins pipes whose sharding_filter options differ; give them all the same"
        )


def check_plan(planned: Stage, options: Sharding) -> None:
    """Refuse what the stages, once moved, can't honour."""
    for stage in planned.walk():
        stage.check()
        if isinstance(stage, Shuffle):
            _check_algorithm(stage, options)
    if options.remainder != "keep" and (cause := _unlevels(planned)):
        raise ValueError(
            f"remainder={options.remainder!r} can't level the ranks, because {cause}. "
            "Leave it out and wrap the loader in sp.fullsync, or cycle the pipe."
        )


def _check_algorithm(shuffle: Shuffle, options: Sharding) -> None:
    algo = shuffle.algorithm(options.by)
    if (not shuffle.counted or shuffle.endless) and algo != "buffer":
        raise ValueError(
            f"algo={algo!r} needs indices or files, and {shuffle.parent.chain()} is a stream. "
            "Use buffer_size=, or shuffle earlier in the chain."
        )
    if algo == "naive" and options.by == "file":
        raise ValueError("algo='naive' mixes all files, so by='file' can't hold; omit one of them")


def _unlevels(stage: Stage) -> str | None:
    """Why the ranks may end up with different numbers of items."""
    if stage.counted:
        return None
    if isinstance(stage, Shard):
        splits = any(source.split_already == "all" for source in stage.sources())
        return "the stream splits itself" if splits else None
    if not stage.parents:
        return "the files are not counted (`shardpipes count` makes a file for counts=)"
    if not stage.keeps_count:
        return f"{stage.name} runs after the split and changes the count"
    return next(filter(None, map(_unlevels, stage.parents)), None)
