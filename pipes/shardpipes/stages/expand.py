"""The stages that make several items of one.

`FlatMap` learns how many by making them. `Expand` is told beforehand, and so stays counted.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shardpipes.core.cursor import Cursor, State, chunks
from shardpipes.core.draws import Draws
from shardpipes.core.graph import having, written
from shardpipes.core.reading import MOST_LOOKAHEAD
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, Traits
from shardpipes.core.user_code import calls_user_code, label, reraise_in_stage
from shardpipes.core.view import DEFAULT_BLOCK_SIZE, Samples, View
from shardpipes.errors import PipeOrderError
from shardpipes.order.keys import Positions, span
from shardpipes.order.routing import edges_of, segment_of
from shardpipes.stages.replay import Replay, SeekingReplay
from shardpipes.stages.row_values import RowValues, source_rows

# Libraries whose tables give columns, not rows, when they are iterated.
_TABLES = ("pandas", "polars", "pyarrow")
_ROWS_AT_ONCE = 1 << 18
# `Expand` identifies item k of a source's row as `row * ITEMS_PER_ROW + k`.
ITEMS_PER_ROW = 1 << 32


@dataclass(frozen=True, eq=False)
class FlatMap(Stage):
    """Implements `.flatmap()`, `.map_batches()` and `.unbatch()`: yields all of `fn(item)`.

    A resume calls `fn` again on the current item, and skips the outputs that were delivered.
    """

    fn: Callable[..., Iterable[Any]]
    method: str = "flatmap"  # the chain method, which is also the name of the stage
    # If set, `fn` takes lists of this many items.
    batch_size: int | None = None
    # Whether the items are batches, and `fn` gives their members.
    ungroups: bool = False
    # The method's arguments that decide which items `fn` gives. A saved state must match them.
    options: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    # If set, `fn` also takes a `SeekingReplay`, and a resume need not make the skipped outputs.
    seeks: bool = field(default=False, kw_only=True)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.method

    @property
    def effect(self) -> Effect:
        return Effect.EXPAND

    def own_traits(self) -> Traits:
        if self.batch_size is not None:
            return {Behaviour.REGROUPS, Behaviour.COMBINES}
        return {Behaviour.UNGROUPS} if self.ungroups else set()

    def arguments(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, **self.options}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        draws = Draws.of(self, run)
        kind = SeekingReplay if self.seeks else Replay
        replay = kind(self.parent.cursor, draws.input_run if draws else run, state)
        parent, expanded = replay.parent, partial(self._expanded, replay)
        items = parent.items if self.batch_size is None else chunks(parent.items, self.batch_size)
        return replay.cursor(
            draws.each_input(expanded, items, parent.sample) if draws else expanded(items)
        )

    @calls_user_code
    def _expanded(self, replay: Replay, items: Iterator[Any]) -> Iterator[Any]:
        size = self.batch_size
        for item in items:
            try:
                outputs = self.fn(item, replay) if self.seeks else self.fn(item)
                yield from (
                    outputs if type(outputs) is list else checked_outputs(outputs, self.name, size)
                )
            except Exception as error:
                reraise_in_stage(error, label(self.name, self.fn))
            replay.mark()


@dataclass(frozen=True, eq=False)
class Expand(Stage):
    """Implements `.expand()`: yields `fn(item, k)` for each k below the count of the item's row.

    Each output requests its input anew, so it does not depend on which others its worker makes.
    Sources that read in bulk keep a record once, however many requests wait for it.
    """

    counts: RowValues
    fn: Callable[[Any, int], Any]

    name = "expand"

    @property
    def effect(self) -> Effect:
        return Effect.EXPAND

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Behaviour.PLANS_FROM_VALUES}

    def arguments(self) -> dict[str, Any]:
        return {"counts": self.counts.field}

    def check(self) -> None:
        """Raise unless the input is the same rows in every epoch, in an order that ranks share."""
        refused = having(self, {Behaviour.REPEATS, Behaviour.RESAMPLES, Behaviour.PER_CONSUMER})
        for cut in having(self, {Behaviour.CUTS_SHORT}):
            refused += [cut] * bool(having(cut, {Role.SHUFFLE}))
        if refused or not self.parent.counted:
            name = (refused or [self.parent])[0].name
            raise PipeOrderError(
                f"expand can't count its items after {name} in {written(self.parent)}. "
                f"Call expand before {name}."
            )

    def values_fingerprint(self) -> str:
        return self.counts.fingerprint(self._whole_counts())

    def _whole_counts(self) -> NDArray[Any]:
        if (counts := self.counts.numbers).dtype.kind == "f":
            self.counts.refuse(counts != np.floor(counts), "is not a whole number")
        if counts.dtype.itemsize > 4:
            self.counts.refuse(counts >= ITEMS_PER_ROW, "is too large")
        return counts

    def _edges(self, source: View, run: Run) -> Positions:
        """Return where the outputs of each input start, and their total. The last is cached."""
        is_shuffled = Role.SHUFFLE in self.upstream
        order = (run.seeds, run.lanes, run.by, run.order_format) if is_shuffled else ()
        if (kept := vars(self).get("_kept_edges")) is None or kept[0] != order:
            counts, edges = self._whole_counts(), np.zeros(source.length + 1, np.int64)
            for start in range(0, source.length, _ROWS_AT_ONCE):
                inputs = span(start, min(start + _ROWS_AT_ONCE, source.length))
                edges[inputs + 1] = counts[source_rows(source, inputs)]
            kept = vars(self)["_kept_edges"] = order, np.cumsum(edges, out=edges)
        return cast(Positions, kept[1])

    def open_view(self, run: Run) -> View:
        source = self.parent.view(run)
        edges, before = self._edges(source, run), source.arrangement

        def located(positions: Positions) -> tuple[Positions, Positions]:
            inputs = segment_of(edges, positions)
            return inputs, positions - edges[inputs]

        def take(positions: Positions) -> Iterator[Any]:
            inputs, numbers = located(positions)
            return self._outputs(source.take(inputs), numbers.tolist())

        def identify(positions: Positions) -> Samples:
            inputs, numbers = located(positions)
            samples = source.identify(inputs)
            samples[:, 0] = samples[:, 0] * np.uint64(ITEMS_PER_ROW) + numbers.astype(np.uint64)
            return samples

        # A block's size is limited by the bytes of its records, and each serves this many outputs.
        length = int(edges[-1])
        block_size = min(before.block_size * length // max(source.length, 1), DEFAULT_BLOCK_SIZE)
        block_size = max(block_size, before.block_size)
        parts = None if before.parts is None else np.diff(edges[edges_of(before.parts)])
        view = source.yielding(take, length=length, identify=identify)
        lookahead = min(source.pacing.lookahead * block_size // before.block_size, MOST_LOOKAHEAD)
        return view.arranged(parts=parts, block_size=block_size).paced(lookahead=lookahead)

    @calls_user_code
    def _outputs(self, items: Iterator[Any], numbers: list[int]) -> Iterator[Any]:
        fn = self.fn
        for item, k in zip(items, numbers, strict=True):
            try:
                # A list gives the same dict for each k, and `fn` may set fields in it.
                result = fn(item.copy() if type(item) is dict else item, k)
            except Exception as error:
                reraise_in_stage(error, f"{label(self.name, fn)} with k={k}")
            yield result


def checked_outputs(result: Any, stage: str, batch_size: int | None = None) -> Any:
    """Check that iterating a user function's `result` gives items, and return `result`.

    A dict or a table would give only its keys. With `batch_size`, a string is refused too.
    """
    type_name = type(result).__name__
    is_table = hasattr(result, "columns") and type(result).__module__.startswith(_TABLES)
    if is_table or (isinstance(result, Mapping) and not isinstance(result, Counter)):
        if batch_size is None:
            remedy = "Return a list or yield the items; for one output for each item, use .map(fn)."
        else:
            remedy = (
                f"For whole batches, write .batch({batch_size}).map(fn). For rows, return "
                "[dict(zip(result, row)) for row in zip(*result.values())]."
            )
        raise TypeError(f"{stage} would yield only the keys of this {type_name}. {remedy}")
    if batch_size is not None and isinstance(result, str | bytes):
        raise TypeError(
            f"{stage} would yield the characters of this {type_name} one by one. "
            f"Return a list, or write .batch({batch_size}).map(fn)."
        )
    return result


def itself(*columns: Any) -> Any:
    """The identity function. Several arguments come back as a tuple."""
    return columns[0] if len(columns) == 1 else columns


def unbatched(levels: int, batch: Any) -> Iterator[Any]:
    """Flatten `levels` levels of nested lists, or every level if `levels` is -1."""
    if levels and isinstance(batch, list):
        for item in batch:
            yield from unbatched(levels - 1, item)
    elif levels > 0:
        raise TypeError(f"unbatch expected a list, not a {type(batch).__name__}")
    else:
        yield batch
