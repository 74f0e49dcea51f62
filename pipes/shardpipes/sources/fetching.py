"""Asking a user's map-style data set for rows: one by one, or a batch at a time."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import StackDataset, Subset

from shardpipes.core.user_code import blame, calls_user_code
from shardpipes.order.keys import Positions
from shardpipes.sources import huggingface

# Where the pipe does not know its batch size.
_ROWS_AT_ONCE = 64


@calls_user_code
def looked_up(data: Any, indices: list[int]) -> Iterator[Any]:
    for index in indices:
        try:
            row = data[index]
        except Exception as error:
            blame(error, f"source({type(data).__name__}), at index {index}")
        yield row


def fetches_batches(data: Any) -> bool:
    """Whether `__getitems__` can be expected to give what `__getitem__` gives."""
    if huggingface.formats_batches(data):
        return False
    for kind in type(data).__mro__:
        if kind is Subset:
            return fetches_batches(data.dataset)
        if kind is StackDataset:
            parts = data.datasets.values() if isinstance(data.datasets, dict) else data.datasets
            return all(fetches_batches(one) for one in parts if hasattr(one, "__getitems__"))
        # An inherited one would bypass the `__getitem__` of a subclass.
        if "__getitems__" in vars(kind) or "__getitem__" in vars(kind):
            return callable(vars(kind).get("__getitems__"))
    return False


class BatchFetcher:
    """Some data sets return a collated batch, not rows. Those are asked one by one after all."""

    def __init__(self, data: Any, batch_size: int) -> None:
        self._data, self._at_once = data, batch_size if batch_size > 1 else _ROWS_AT_ONCE
        self._gives_rows: bool | None = None

    def take(self, positions: Positions) -> Iterator[Any]:
        indices = positions.tolist()
        for start in range(0, len(indices), self._at_once):
            some = indices[start : start + self._at_once]
            rows = self._rows(some)
            yield from looked_up(self._data, some) if rows is None else rows

    def _rows(self, indices: list[int]) -> list[Any] | None:
        if self._gives_rows is False or (self._gives_rows is None and len(indices) == 1):
            return None
        rows = self._fetched(indices)
        if rows is not None and self._gives_rows is None and _may_be_columns(rows):
            rows = self._fetched(indices[:1]) and rows
        self._gives_rows = rows is not None
        return rows

    @calls_user_code
    def _fetched(self, indices: list[int]) -> list[Any] | None:
        try:
            rows = self._data.__getitems__(list(indices))
        except Exception as error:
            name = type(self._data).__name__
            blame(error, f"source({name}), at the indices {reprlib.repr(indices)}")
        return rows if isinstance(rows, list) and len(rows) == len(indices) else None


def _may_be_columns(rows: list[Any]) -> bool:
    """As [inputs, labels] would pass for two rows."""
    return all(isinstance(one, Mapping | list | tuple) or getattr(one, "ndim", 0) for one in rows)
