"""Inserting `windows` into a pipe, and splitting a pipe that has them.

Windows need consecutive rows in source order, so a shuffle and the shard move to after them. And as
neighbouring windows share rows, a split must keep the runs of `within` whole.
"""

from collections.abc import Sequence
from typing import Any, cast

from shardpipes.core.graph import having, rewrite, suggested, walk, written
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role, SourceTrait
from shardpipes.errors import PipeOrderError
from shardpipes.plan.counting import why_uncounted
from shardpipes.plan.roles import holds_out, is_any_shuffle, is_shard, is_skip, is_windows
from shardpipes.stages.row_values import RowValues
from shardpipes.stages.windows.offsets import checked_offsets
from shardpipes.stages.windows.subsets import SubsetOfRuns, SubsetOfRunsByKey
from shardpipes.stages.windows.windows import RowWindows

# Besides one-to-one stages, those with these traits give consecutive rows of consecutive rows.
_CONSECUTIVE = {Behaviour.KEEPS_POSITIONS, Behaviour.SKIPS, Behaviour.PAIRS, Behaviour.OVERLAPS}
_MOVED = ANY_SHUFFLE | {Role.SHARD}
_ITEMWISE = (Effect.ONE_TO_ONE, Effect.FILTER)


def add_windows(graph: Stage, offsets: Any, within: Any) -> Stage:
    """Return `graph` with windows of its rows, or raise if their neighbours are not known."""
    if not (within is None or isinstance(within, str)):
        raise TypeError(f"within must be the name of a field, or None, not {within!r}")
    offsets, (rows, moved) = checked_offsets(offsets), _without_shuffles_and_shard(graph)

    def windows(parent: Stage) -> Stage:
        values = None if within is None else RowValues("within", within, parent)
        return RowWindows((parent,), offsets, values)

    if source := next((one for one in walk(rows) if not (one.parents or one.counted)), None):
        raise PipeOrderError(
            f"windows reads a row's neighbours by position, which {written(source)} can't do, "
            f"because {why_uncounted(source)}."
        )
    if obstacles := [stage for stage in walk(rows) if not _keeps_neighbours(stage)]:
        obstacle = obstacles[0]
        cause = next((stage for stage in obstacles if not stage.traits & _MOVED), obstacle)
        parents = [_without_shuffles_and_shard(parent) for parent in obstacle.parents]
        earlier = obstacle.on(*(_chained(windows(parent), after) for parent, after in parents))
        corrected = rewrite(rows, stop=lambda stage: earlier if stage is obstacle else None)
        raise PipeOrderError(
            f"windows needs consecutive rows in source order, and after {cause.name} a row has "
            f"other neighbours. {_remedy(_chained(corrected, moved), cause)}"
        )
    return _chained(windows(rows), moved)


def _remedy(corrected: Stage, cause: Stage) -> str:
    """Say what to write. That is `corrected`, unless it holds out windows, which share rows."""
    later = list(walk(corrected, lambda stage: Behaviour.OVERLAPS in stage.upstream))
    windows = cast(RowWindows, having(corrected, {Behaviour.OVERLAPS})[-1])
    call = windows.call()
    if any(map(holds_out, later)):
        return f"Call skip first, then windows, and then {cause.name}."
    is_split = any(stage.stability() and not is_skip(stage) for stage in later)
    if not is_split:
        return f"Write\n    {suggested(corrected)}"
    if windows.within is None:
        return f"To hold out rows, write\n    rows.take(n).{call}\n    rows.skip(n).{call}"
    return f"Write\n    rows.{call}.random_split([0.9, 0.1], seed=0, key='place')"


def _keeps_neighbours(stage: Stage) -> bool:
    is_simple = stage.effect in (Effect.SOURCE, Effect.ONE_TO_ONE)
    return stage.counted and (is_simple or bool(stage.traits & _CONSECUTIVE))


def _without_shuffles_and_shard(graph: Stage) -> tuple[Stage, list[Stage]]:
    """Remove the shuffles and the shard that may as well come later, and return those too."""
    kept: list[Stage] = []
    moved: list[Stage] = []
    while len(graph.parents) == 1:
        if is_shard(graph) or is_any_shuffle(graph):
            # A stage that goes by position would get other rows without the shuffle.
            by_position = any(stage.effect is not Effect.ONE_TO_ONE for stage in kept)
            if by_position and Behaviour.VARIES in graph.traits:
                break
            moved.insert(0, graph)
        elif _keeps_neighbours(graph):
            kept.insert(0, graph)
        else:
            break
        graph = graph.parent
    return _chained(graph, kept), moved


def _chained(graph: Stage, stages: list[Stage]) -> Stage:
    for stage in stages:
        graph = stage if stage.parent is graph else stage.on(graph)
    return graph


def split_windows(
    graph: Stage, weights: Sequence[float], subset: int, seed: int, key: Any
) -> Stage:
    """Return one subset of a `random_split` of `graph`, which has windows."""
    found = cast(list[RowWindows], having(graph, {Behaviour.OVERLAPS}))
    last = found[-1]
    if last.within is None or any(
        not one.within or one.within.field != last.within.field for one in found
    ):
        raise PipeOrderError(
            "neighbouring windows share rows, so after random_split held-out rows would be in "
            "training windows. Give all windows one within=, whose runs then stay whole, or split "
            f"the rows first:\n    rows.take(n).{last.call()}\n    rows.skip(n).{last.call()}"
        )
    if key == "record" or (key is None and SourceTrait.READS_FILES in graph.upstream):
        field = last.within.field
        raise PipeOrderError(
            f"random_split after windows must keep the rows of one {field!r} together, and on "
            "files needs one of these keys:\n"
            f"    key=lambda row: row[{field!r}]  the same after new data; it has no len()\n"
            "    key='place'  by a run's position; it keeps len(), but changes with any new data"
        )
    for stage in walk(graph, lambda stage: not _has_whole_runs(stage)):
        joins = Behaviour.CHAINS in stage.traits and not callable(key)
        joins = joins and all(Behaviour.OVERLAPS in one.upstream for one in stage.parents)
        if not (joins or stage.effect in _ITEMWISE or stage.traits & _MOVED):
            raise PipeOrderError(
                f"random_split must keep the rows of one {last.within.field!r} together, which it "
                f"can't do after {stage.name}. Call random_split before {stage.name}."
            )
    if callable(key):
        return SubsetOfRunsByKey((graph,), weights, subset, seed, key, last.within)

    def split(stage: Stage) -> Stage | None:
        if not _has_whole_runs(stage):
            return None
        return SubsetOfRuns((stage,), weights, subset, seed, by_index=True)

    return rewrite(graph, stop=split)


def _has_whole_runs(stage: Stage) -> bool:
    """Whether `stage` is `windows`, or a subset of its runs."""
    while Behaviour.SELECTS_BY_POSITION in stage.traits:
        stage = stage.parent
    return is_windows(stage)
