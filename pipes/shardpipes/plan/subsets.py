"""Choosing how `random_split` selects samples, and inserting it where that is stable."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeGuard, cast

from shardpipes.core.graph import (
    counted_expands,
    expands_by_count,
    having,
    rewrite,
    sources,
    splits_itself,
    walk,
)
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role, SourceTrait
from shardpipes.errors import PipeOrderError
from shardpipes.plan.windows import split_windows
from shardpipes.stages.expand import Expand
from shardpipes.stages.random_split import (
    SubsetByKey,
    SubsetByPosition,
    SubsetByRecord,
    SubsetOfRecordsByKey,
)

SplitKey: TypeAlias = Literal["record", "place"] | Callable[[Any], Any] | None

# After a stage with one of these traits, a sample's position depends on the epoch, lap or rank.
_REORDERING = {Role.SHARD, Behaviour.VARIES, Behaviour.REPEATS} | ANY_SHUFFLE
# `random_split` moves back across stages with these traits, and across maps and filters.
_CROSSED = {Role.SHARD, Behaviour.CHAINS} | ANY_SHUFFLE
_ITEMWISE = (Effect.ONE_TO_ONE, Effect.FILTER)


def has_fixed_positions(graph: Stage) -> bool:
    """Whether each sample has one position, which is the same in every epoch and on every rank."""
    return not graph.upstream & _REORDERING


def add_split(
    graph: Stage, weights: Sequence[float], subset: int, seed: int, key: SplitKey
) -> Stage:
    """Return `graph` reduced to subset number `subset` of a `random_split`."""
    if not callable(key) and key not in ("record", "place", None):
        raise ValueError(
            "key must be 'record', 'place', or a function that returns a sample's id, such as "
            f"lambda row: row['id'], not {reprlib.repr(key)}"
        )
    if Behaviour.OVERLAPS in graph.upstream:
        return split_windows(graph, weights, subset, seed, key)
    if callable(key):
        return _split_by_key(graph, weights, subset, seed, key)
    if key == "record":
        return _split_by_record(graph, weights, subset, seed)
    if key is None:
        _refuse_unstable_places(graph)
    return _split_by_place(graph, weights, subset, seed)


def _split_by_key(
    graph: Stage, weights: Sequence[float], subset: int, seed: int, key: Callable[[Any], Any]
) -> Stage:
    if not (expands := counted_expands(graph)):
        return SubsetByKey((graph,), weights, subset, seed, key)
    for stage in walk(graph, counted_expands):
        # A join and a flatmap give their items new identities, which don't show the record.
        if len(stage.parents) > 1 or not _reaches_records(stage):
            raise _divides_records(stage)
    counts = cast(Expand, expands[0]).counts
    return SubsetOfRecordsByKey((graph,), weights, subset, seed, key, counts)


def _refuse_unstable_places(graph: Stage) -> None:
    """Raise if ordinary changes to the data or the loader would move samples between subsets."""
    if splits_itself(graph):
        cause = "this stream gives a sample another position with other ranks or workers"
    elif graph.upstream & {SourceTrait.READS_FILES, SourceTrait.NAMES_FILES}:
        cause = "a sample's position changes with new files, new rows or an index"
    else:
        return
    obstacle = _obstacle_to_records(graph)
    raise ValueError(
        f"random_split needs a key= here, because {cause}, and held-out samples would then be "
        "trained on. Choose one:\n"
        "    key='record'               by file name and record number; it keeps len()"
        f"{f', but {obstacle}' if obstacle else ''}\n"
        "    key=lambda row: row['id']  by an id, however the data is stored; it has no len()\n"
        "    key='place'                by position, as earlier releases did; it keeps the subsets "
        "of a model that is trained already, while the data and the layout stay as they are"
    )


def _is_by_record(stage: Stage) -> TypeGuard[SubsetByRecord]:
    return Behaviour.SELECTS_BY_RECORD in stage.traits


def _reaches_records(stage: Stage) -> bool:
    """Whether a split by record gives the same if it moves to before `stage`."""
    crossed = _CROSSED | {Behaviour.REPEATS}
    return stage.effect in _ITEMWISE or bool(stage.traits & crossed) or expands_by_count(stage)


def _obstacle_to_records(graph: Stage) -> str | None:
    """Return why the pipe can't be split by record, as a clause, or None if it can."""
    for source in sources(graph):
        if SourceTrait.NAMES_FILES in source.traits:
            continue
        if SourceTrait.READS_FILES in source.traits:
            return (
                f"the samples of {source.name} run across files, so a new file moves them; to hold "
                "data out, keep it in files of its own, and read those with a second pipe"
            )
        return f"the samples of {source.name} are not records of files"
    for stage in reversed(list(walk(graph))):
        if stage.parents and not (_reaches_records(stage) or _is_by_record(stage)):
            if Behaviour.PAIRS in stage.traits:
                return f"{stage.name} pairs the records of several files"
            return f"it must come before {stage.name}"
    return None


def _split_by_record(graph: Stage, weights: Sequence[float], subset: int, seed: int) -> Stage:
    if obstacle := _obstacle_to_records(graph):
        raise PipeOrderError(
            f"random_split can't have key='record' here, because {obstacle}. What works here is a "
            "function that returns a sample's id, as in key=lambda row: row['id'], or key='place'."
        )

    def split(stage: Stage) -> Stage | None:
        if stage.parents and not _is_by_record(stage):
            return None
        return SubsetByRecord((stage,), weights, subset, seed)

    return rewrite(graph, stop=split)


def check_pairing(pairing: Stage) -> None:
    """Raise if a stage such as `zip` pairs a subset by record with one that has other members."""
    splits = {Behaviour.SELECTS_BY_RECORD, Behaviour.SELECTS_BY_POSITION}
    names = {
        tuple(tuple(stage.names) for stage in walk(parent) if _is_by_record(stage))
        for parent in pairing.parents
        if parent.upstream & splits
    }
    if len(names) > 1:
        raise PipeOrderError(
            f"the inputs of {pairing.name} are split by the records of different files, or one by "
            "record and one by place, so it would pair items that don't belong together. Call "
            f"random_split after {pairing.name}, with key='place' or a function that returns an id."
        )


def _split_by_place(graph: Stage, weights: Sequence[float], subset: int, seed: int) -> Stage:
    def split(stage: Stage) -> Stage | None:
        if counted_expands(stage):
            _check_reaches_expand(stage)
            return None
        if stage.counted and has_fixed_positions(stage):
            return SubsetByPosition((stage,), weights, subset, seed, by_index=True)
        if stage.effect in _ITEMWISE or stage.traits & _CROSSED:
            return None
        _refuse_regrouped(stage)
        return SubsetByPosition((stage,), weights, subset, seed, by_index=False)

    return rewrite(graph, stop=split)


def _check_reaches_expand(stage: Stage) -> None:
    """Raise unless a split can move back across `stage`, to divide the records before `expand`."""
    expands = stage.effect is Effect.EXPAND and Behaviour.REGROUPS not in stage.traits
    if not (expands or _reaches_records(stage)):
        raise _divides_records(stage)


def _divides_records(stage: Stage) -> PipeOrderError:
    return PipeOrderError(
        "the items that expand makes of one record must stay in one subset, or held-out records "
        f"would be trained on, and random_split can't do that after {stage.name}. Call "
        f"random_split before {stage.name}."
    )


def _refuse_regrouped(graph: Stage) -> None:
    for stage in having(graph, {Behaviour.REGROUPS}):
        if Behaviour.FOLLOWS_SAMPLES not in stage.traits:
            raise PipeOrderError(
                f"what {stage.name} puts together changes with the epoch and the numbers of ranks "
                "and workers, so the subsets would leak into each other. Call random_split before "
                f"{stage.name}."
            )
