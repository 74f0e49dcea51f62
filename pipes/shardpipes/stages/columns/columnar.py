"""Reading batches from a source of columns without making a Python object for each row.

This works if no stage between the source and `collate` or `columns` looks inside the items.
`flow_to` finds the first stage that needs rows. `gathered_view` reads the batches of a counted
pipe, and `referenced_cursor` those of an uncounted one.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np

from shardpipes.core.block import Columnar
from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import fold, walk
from shardpipes.core.run import Run
from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, SourceTrait
from shardpipes.core.view import View
from shardpipes.stages.threads import prefetched

# Converts a batch of columns to the stage's output.
Finish = Callable[[Any], Any]


class ColumnFlow(NamedTuple):
    """Describes whether a stage's output can still be read as columns."""

    types: dict[Any, Any] | None  # the sources' column types, if the items are still their rows
    batches: int = 0  # how many times the items were batched
    row_maker: Stage | None = None  # the first stage that needs rows
    cause: str = ""  # why that stage needs rows, unless it always does

    @property
    def gathers(self) -> bool:
        """Whether the items are batches that can be read without making rows."""
        return self.row_maker is None and self.batches == 1


def flow_to(root: Stage) -> ColumnFlow:
    """Follow the columns from the sources to the output of `root`."""
    return fold(root, _flow_through)


def _flow_through(stage: Stage, inputs: list[ColumnFlow]) -> ColumnFlow:
    """The flow at the output of `stage`, given the flows of its parents."""
    if isinstance(stage, Source):
        types = stage.column_types()
        return ColumnFlow(types, row_maker=None if types else stage)
    first = next((flow for flow in inputs if flow.row_maker), inputs[0])
    batches = first.batches + (stage.effect is Effect.GROUP)
    if Behaviour.OVERLAPS in stage.traits and (types := cast(Source, stage).column_types()):
        return ColumnFlow(types)
    if Behaviour.PASSES_ON not in stage.traits or batches > 1:
        return ColumnFlow(None, batches, first.row_maker or stage, first.cause)
    if cause := next(filter(None, (_difference(inputs[0], flow) for flow in inputs[1:])), ""):
        return (
            first._replace(types=None)
            if first.row_maker
            else ColumnFlow(None, batches, stage, cause)
        )
    # References can't pass a shuffle buffer: each buffered row would keep its block in memory, and
    # one batch would touch hundreds of blocks.
    takes_references = holds_arrow(stage) and not stage.traits & ANY_SHUFFLE
    if not (first.row_maker or stage.counted or takes_references):
        return ColumnFlow(first.types, batches, stage, "the pipe is uncounted there")
    return first._replace(batches=batches)


def _difference(first: ColumnFlow, second: ColumnFlow) -> str:
    """Why the columns of two inputs can't be joined, or "" if they can."""
    if first.types is None or second.types is None or first.batches != second.batches:
        return "its inputs are not alike"
    if list(first.types) != list(second.types):
        return f"its inputs have the columns {list(first.types)} and {list(second.types)}"
    for (name, first_type), second_type in zip(
        first.types.items(), second.types.values(), strict=True
    ):
        if type(first_type) is not type(second_type) or first_type != second_type:
            return f"{name!r} is {first_type} in one input and {second_type} in another"
    return ""


def holds_arrow(root: Stage) -> bool:
    """Whether the batches that are gathered at `root` are Arrow blocks. Windows give `Fields`."""
    return SourceTrait.HOLDS_ARROW in root.upstream and Behaviour.OVERLAPS not in root.upstream


def has_no_joins(root: Stage) -> bool:
    """Whether no stage up to `root` joins several inputs or laps."""
    return Behaviour.REPEATS not in root.upstream and all(
        len(stage.parents) < 2 for stage in walk(root)
    )


def gathered_view(batches: View, finish: Finish | None) -> View:
    """A view that reads each batch as columns, and applies `finish` and any `prefetch`."""
    assert batches.shortcuts.gathered is not None
    view = batches.yielding(batches.shortcuts.gathered)
    if finish is not None:
        view = view.transformed(partial(map, finish))
    ahead = batches.shortcuts.ahead
    return view.transformed(partial(prefetched, ahead)) if ahead else view


def referenced_cursor(batches: Stage, run: Run, state: State, finish: Finish) -> Cursor:
    """A cursor that reads each batch of an uncounted pipe as a block, and applies `finish`.

    Uncounted stages move one item at a time, so each row passes through them as a reference: a pair
    of its block and its index there.
    """

    def finished(items: Iterator[Any]) -> Iterator[Any]:
        return map(finish, map(block_of, items))

    return batches.cursor(run.needing(references=True), state).through(finished)


def block_of(references: list[tuple[Columnar, int]]) -> Columnar:
    """One block of the rows that the `(block, index)` references point to."""
    blocks, rows = zip(*references, strict=True)
    distinct = list(dict.fromkeys(blocks))
    firsts = dict(zip(distinct, accumulate(map(len, distinct), initial=0), strict=False))
    indices = np.fromiter(map(firsts.__getitem__, blocks), np.int64, len(rows)) + np.array(rows)
    block: Columnar = distinct[0].joined(distinct).take(indices)
    return block
