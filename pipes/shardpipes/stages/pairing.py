"""Checking that a zip of sharded inputs gives the pairs that it would give in a single process.

A stage after the shard works on one consumer's share. If it moves items to other positions, as
`cycle`, `skip` and `batch` do, the inputs stay aligned only if it moves them alike in all of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardpipes.core.cursor import Cursor
from shardpipes.core.graph import fold, having, rewrite, sources, suggested, walk
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role
from shardpipes.errors import PipeOrderError, warn
from shardpipes.order.keys import span
from shardpipes.order.steps import ENDLESS, Steps
from shardpipes.stages.batch import Batch
from shardpipes.stages.positional import Stride
from shardpipes.stages.shard import Shard


class _Split(NamedTuple):
    """How a shard deals out its items: this many in a row go to one worker of a rank."""

    in_a_row: int = 1


def check_batches(join: Stage, run: Run) -> None:
    """Raise if the inputs of a counted zip put different positions into a rank's batches."""
    if run.lanes.ranks == 1 or not join.sharded:
        return
    first, *others = (_steps_of_batches(parent, run) for parent in join.parents)
    for other in others:
        sizes = [{steps.batch for steps in cuts} for cuts in (first, other)]
        shifted = first != other and _continues_after_short_step(join, run)
        if sizes[0] != sizes[1] or shifted or not all(map(_end_alike, first, other)):
            _refuse(join, run, "are batched differently after their sharding_filter")


def _steps_of_batches(root: Stage, run: Run) -> list[Steps]:
    """How each `batch` between the shard and `root` cuts its input."""
    return [
        batch.steps(run, batch.samples(run).length)
        for batch in having(root, {Role.BATCH})
        if isinstance(batch, Batch) and batch.sharded and batch.size > 1
    ]


def _continues_after_short_step(root: Stage, run: Run) -> bool:
    """Whether batches that end in an incomplete step are cycled, or joined to others."""
    return any(
        steps.total % (steps.ranks * steps.batch) and steps.total < ENDLESS
        for merge in walk(root, lambda stage: Role.BATCH in stage.upstream)
        if merge.effect is Effect.MERGE
        for steps in _steps_of_batches(merge, run)
    )


def _end_alike(one: Steps, other: Steps) -> bool:
    """Whether the last two steps of the shorter input, which may be cut anew, fit the longer's."""
    stop = min(one.batches, other.batches)
    if one.batch != other.batch or one == other:
        return True
    for number in range(max(stop - 2 * one.ranks, 0), stop):
        left, right = (steps.positions(span(number, number + 1))[0] for steps in (one, other))
        if not np.array_equal(left[: right.size], right[: left.size]):
            return False
    return True


def check_streams(join: Stage, run: Run) -> bool:
    """Raise if the inputs of an uncounted zip are split, or moved afterwards, in different ways.

    Returns whether each row must be given to `check_row`. That is so if the inputs are aligned only
    if they are equally long, which shows only as they are read.
    """
    if run.consumer.count == 1 or not join.sharded:
        return False
    splits = {source.split_already for source in sources(join)}
    if len(splits) > 1 and ("all" in splits or run.consumer.workers > 1):
        remedy = "Pair the items inside one stream, and give that to sp.source."
        _refuse(join, run, "differ in presharded=", remedy)
    after_shard = list(walk(join, lambda stage: stage.sharded and not stage.counted))
    merges = any(stage.effect is Effect.MERGE for stage in after_shard)
    # The same samples come in the same places only if nothing before the shard differs either.
    comparable = len({_moves(parent, run, before_shard=True) for parent in join.parents}) == 1
    if len({_moves(parent, run) for parent in join.parents}) > 1 or (merges and not comparable):
        why = "are cycled, joined, skipped or batched differently, after their sharding_filter"
        _refuse(join, run, why)
    pads = run.remainder == "pad" and run.consumer.ranks > 1
    return comparable and (merges or pads) and run.order_format >= 3


def check_row(join: Stage, run: Run, cursors: Sequence[Cursor]) -> None:
    """Raise unless the last items of all inputs came from the same place in their sources."""
    if len({cursor.sample() for cursor in cursors}) > 1:
        why = "differ in length, and are cycled, joined or padded after their sharding_filter"
        _refuse(join, run, why)


def _moves(root: Stage, run: Run, *, before_shard: bool = False) -> Any:
    """Describe how the stages after the shard move items. Equal results mean equal moves."""
    consumer = run.consumer

    def at_split(stage: Stage) -> _Split | None:
        if before_shard:
            return None if stage.parents else _Split()
        if isinstance(stage, Shard):
            return _Split(stage.batch if consumer.workers > 1 else 1)
        return _Split() if stage.counted else None

    def moved(stage: Stage, inputs: list[Any]) -> Any:
        stays = {Behaviour.KEEPS_POSITIONS, Behaviour.PAIRS, Role.SHARD}
        if stage.effect is Effect.ONE_TO_ONE or stage.traits & stays:
            return inputs[0]
        if isinstance(stage, Batch):
            whole = consumer.ranks == 1 and inputs[0] == _Split(stage.size)
            if whole and not before_shard:  # Each worker has the batches of a single process.
                return _Split()
            return inputs[0] if stage.size == 1 else (stage.name, stage.size, *inputs)
        if isinstance(stage, Stride) and stage.step == 1 and not before_shard:
            shift = stage.start % consumer.count
            if inputs[0] == _Split():
                return (stage.name, shift, *inputs) if shift else inputs[0]
        # How often a cycle repeats decides only where it ends.
        return (stage.name if Behaviour.REPEATS in stage.traits else stage.call(), *inputs)

    return fold(root, moved, at_split)


def _refuse(join: Stage, run: Run, why: str, remedy: str = "") -> None:
    """Raise. A run that resumed from an older format must go on as it was, and only warns."""
    first, *others = (
        suggested(
            rewrite(parent, lambda stage: stage.parent if isinstance(stage, Shard) else stage)
        )
        for parent in join.parents
    )
    chain = f"{first}.{join.name}({', '.join(others)}).sharding_filter()"
    cause = f"the inputs of {join.name} {why}"
    remedy = remedy or f"Zip them first, and shard the result:\n    {chain}"
    if run.order_format >= 3:
        raise PipeOrderError(
            f"{cause}, so several ranks or workers would pair items that don't belong together. "
            f"{remedy}"
        )
    warn(
        "this run keeps the pairs of the older state that it resumed from, although they don't "
        f"belong together: {cause}. A new run must change that. {remedy}"
    )
