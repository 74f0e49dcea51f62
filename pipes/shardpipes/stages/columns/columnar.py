"""How far columns get before some stage needs rows, and reading batches without making any."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from shardpipes.core.block import Columnar
from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import fold, walk
from shardpipes.core.run import Run
from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Role, SourceTrait
from shardpipes.core.view import View
from shardpipes.stages.threads import prefetched

Finish = Callable[[Any], Any]


class Flow(NamedTuple):
    """What reaches a stage's output."""

    types: dict[Any, Any] | None  # the sources' columns, while the items are still their rows
    batches: int = 0  # how many times they were batched
    row_maker: Stage | None = None  # the first stage that needs rows
    cause: str = ""  # unless it plainly does

    @property
    def gathers(self) -> bool:
        return self.row_maker is None and self.batches == 1


def flow_to(root: Stage) -> Flow:
    return fold(root, _through)


def _through(stage: Stage, inputs: list[Flow]) -> Flow:
    if isinstance(stage, Source):
        types = stage.column_types()
        return Flow(types, row_maker=None if types else stage)
    first = next((one for one in inputs if one.row_maker), inputs[0])
    batches = first.batches + (Role.BATCH in stage.traits)
    if Behaviour.PASSES_ON not in stage.traits or batches > 1:
        return Flow(None, batches, first.row_maker or stage, first.cause)
    if cause := next(filter(None, (_difference(inputs[0], one) for one in inputs[1:])), ""):
        return first._replace(types=None) if first.row_maker else Flow(None, batches, stage, cause)
    # A buffer's rows would each keep a block alive, and a batch would touch hundreds.
    takes_references = SourceTrait.HOLDS_ARROW in stage.upstream and not stage.traits & ANY_SHUFFLE
    if not (first.row_maker or stage.counted or takes_references):
        return Flow(first.types, batches, stage, "the pipe is uncounted there")
    return first._replace(batches=batches)


def _difference(one: Flow, other: Flow) -> str:
    if one.types is None or other.types is None or one.batches != other.batches:
        return "its inputs are not alike"
    if list(one.types) != list(other.types):
        return f"its inputs have the columns {list(one.types)} and {list(other.types)}"
    for (name, kind), others in zip(one.types.items(), other.types.values(), strict=True):
        if type(kind) is not type(others) or kind != others:
            return f"{name!r} is {kind} in one input and {others} in another"
    return ""


def joins_nothing(root: Stage) -> bool:
    return Behaviour.REPEATS not in root.upstream and all(
        len(one.parents) < 2 for one in walk(root)
    )


def gathered_view(batches: View, finish: Finish | None) -> View:
    assert batches.shortcuts.gathered is not None
    view = batches.yielding(batches.shortcuts.gathered)
    if finish is not None:
        view = view.transformed(partial(map, finish))
    ahead = batches.shortcuts.ahead
    return view.transformed(partial(prefetched, ahead)) if ahead else view


def referenced_cursor(batches: Stage, run: Run, state: State, finish: Finish) -> Cursor:
    """Uncounted stages move one item at a time, so each row passes as a reference to it."""

    def finished(items: Iterator[Any]) -> Iterator[Any]:
        return map(finish, map(block_of, items))

    return batches.cursor(run.needing(references=True), state).through(finished)


def block_of(references: list[tuple[Columnar, int]]) -> Columnar:
    blocks, rows = zip(*references, strict=True)
    distinct = list(dict.fromkeys(blocks))
    firsts = dict(zip(distinct, accumulate(map(len, distinct), initial=0), strict=False))
    at = np.fromiter(map(firsts.__getitem__, blocks), np.int64, len(rows)) + np.array(rows)
    block: Columnar = distinct[0].joined(distinct).take(at)
    return block
