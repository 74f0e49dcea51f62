"""Items that hold many samples: Arrow batches, and the dicts that `.columns()` makes."""

import reprlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from shardpipes.core.arrow import values_of
from shardpipes.core.graph import fold
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect
from shardpipes.writing.values import UnwritableSample, fields_of

_ROWS_AT_ONCE = 1024
_ITEM_KEEPING_EFFECTS = (Effect.ONE_TO_ONE, Effect.FILTER, Effect.REORDER)


class Batch(NamedTuple):
    """A batch of `size` samples, stored by column.

    A column is an Arrow or NumPy array, a tensor, a list, or a dict of columns.
    """

    columns: Mapping[str, Any]
    size: int
    schema: Any = None  # set if the batch came from Arrow

    @classmethod
    def of(cls, item: Any) -> "Batch":
        if isinstance(item, Mapping):
            return cls(item, _length("", fields_of(item)))
        names = item.column_names
        if len(set(names)) < max(len(names), 1):
            raise UnwritableSample(f"a batch needs columns with distinct names, not {names}")
        return cls(dict(zip(names, item.columns, strict=True)), len(item), item.schema)

    def after(self, rows: int) -> "Batch":
        """Return the batch without its first `rows` rows."""
        return Batch(_cut(self.columns, slice(rows, None)), self.size - rows, self.schema)

    def rows(self, most: int = sys.maxsize) -> Iterator[dict[str, Any]]:
        """Yield the first `most` samples, as dicts."""
        stop = min(most, self.size)
        for start in range(0, stop, _ROWS_AT_ONCE):
            rows = slice(start, min(start + _ROWS_AT_ONCE, stop))
            yield from _values("", _cut(self.columns, rows))


def is_batch(item_type: type, after_columns: bool) -> bool:
    """Whether items of this type are batches. A dict is one only if it comes from `.columns()`."""
    return is_arrow(item_type, "RecordBatch", "Table") or (
        after_columns and issubclass(item_type, Mapping)
    )


def check_not_collated(item: Any) -> None:
    """Raise if an item from `.collate()` is still a batch, and not a summary such as a loss."""
    if isinstance(item, Mapping):
        for value in item.values():
            check_not_collated(value)
    elif isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0:
        raise UnwritableSample(
            "a batch from .collate() would be stored as one sample. To write its rows, use "
            ".columns() in place of .collate(), or leave out both that and .batch(). To store "
            "each batch as one sample, use .map(collate_fn) in place of .collate()"
        )


def is_arrow(item_type: type, *classes: str) -> bool:
    """Whether the type is one of the named pyarrow classes. This does not import pyarrow."""
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and any(
        issubclass(item_type, getattr(arrow, name)) for name in classes
    )


def comes_from(last: Stage, stage_type: type[Stage]) -> bool:
    """Whether each item of `last` comes from one item of a stage of `stage_type`.

    Stages in between may map, filter or reorder the items.
    """

    def settled(stage: Stage) -> bool | None:
        if isinstance(stage, stage_type):
            return True
        passes = Behaviour.PASSES_ON in stage.traits and stage.effect is not Effect.GROUP
        return None if passes or stage.effect in _ITEM_KEEPING_EFFECTS else False

    return fold(last, lambda stage, parents: all(parents), settled)


def _length(name: str, column: Any) -> int:
    if isinstance(column, Mapping):
        lengths = {key: _length(key, child) for key, child in column.items()}
        if len(distinct := set(lengths.values())) != 1:
            raise UnwritableSample(f"a batch needs columns of one length, and these have {lengths}")
        return distinct.pop()
    is_array = isinstance(column, np.ndarray | torch.Tensor) and column.ndim > 0
    if is_array or isinstance(column, list | tuple) or is_arrow_column(column):
        return len(column)
    raise UnwritableSample(
        f"after .columns() a dict is a batch, so {name!r} must be a list or an array with a value "
        f"for each sample, not {reprlib.repr(column)}"
    )


def is_arrow_column(column: Any) -> bool:
    return is_arrow(type(column), "Array", "ChunkedArray")


def _cut(column: Any, rows: slice) -> Any:
    if isinstance(column, Mapping):
        return {name: _cut(child, rows) for name, child in column.items()}
    return column[rows]


def _values(name: str, column: Any) -> Any:
    """Return a column's value for each row."""
    if isinstance(column, Mapping):
        rows = zip(*map(_values, column, column.values()), strict=True)
        return [dict(zip(column, row, strict=True)) for row in rows]
    return values_of(name, column) if is_arrow_column(column) else column
