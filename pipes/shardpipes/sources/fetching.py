"""Getting rows from a user's map-style data set, one at a time or a batch at a time."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch.utils.data import StackDataset, Subset

from shardpipes.core.draws import Draws
from shardpipes.core.places import marked
from shardpipes.core.user_code import calls_user_code, reraise_in_stage
from shardpipes.order.keys import Positions
from shardpipes.sources import huggingface

# The rows in one call of `__getitems__`, if the pipe does not know its batch size.
_ROWS_AT_ONCE = 64


@calls_user_code
def rows_by_index(data: Any, indices: Iterable[int]) -> Iterator[Any]:
    def stage() -> str:
        return f"source({type(data).__name__}), at index {index}"

    for index in indices:
        try:
            row = data[index]
        except Exception as error:
            reraise_in_stage(error, stage())
        yield row


def index_in(data: Any, indices: Any, number: int) -> str:
    """Name the row of `data` at `indices[number]`, for a message."""
    return f"index {indices[number]} of source({type(data).__name__})"


def fetches_batches(data: Any) -> bool:
    """Whether `data` has a `__getitems__` that should give the same rows as its `__getitem__`."""
    if huggingface.formats_batches(data):
        return False
    for cls in type(data).__mro__:
        if cls is Subset:
            return fetches_batches(data.dataset)
        if cls is StackDataset:
            parts = data.datasets.values() if isinstance(data.datasets, dict) else data.datasets
            return all(fetches_batches(part) for part in parts if hasattr(part, "__getitems__"))
        # An inherited `__getitems__` would bypass the `__getitem__` of a subclass.
        if "__getitems__" in vars(cls) or "__getitem__" in vars(cls):
            return callable(vars(cls).get("__getitems__"))
    return False


class BatchFetcher:
    """Gets rows through a data set's `__getitems__`.

    Some data sets return a collated batch from it, not a list of rows. Once that is seen, their
    rows are fetched through `__getitem__`.
    """

    def __init__(self, data: Any, batch_size: int, draws: Draws | None) -> None:
        self._draws = draws
        self._data, self._at_once = data, batch_size if batch_size > 1 else _ROWS_AT_ONCE
        self._gives_rows: bool | None = None  # None until a call has shown it

    def take(self, positions: Positions) -> Iterator[Any]:
        indices = positions.tolist()
        for start in range(0, len(indices), self._at_once):
            batch = indices[start : start + self._at_once]
            rows = self._rows(batch)
            place = partial(index_in, self._data, batch)
            yield from (
                rows_by_index(self._data, marked(list(batch), place))
                if rows is None
                else marked(list(rows), place)
            )

    def _rows(self, indices: list[int]) -> list[Any] | None:
        """Return the rows from `__getitems__`, or None if they must be fetched one at a time."""
        if self._gives_rows is False or (self._gives_rows is None and len(indices) == 1):
            return None
        rows = self._fetched(indices)
        if rows is not None and self._gives_rows is None and _may_be_columns(rows):
            test = partial(self._fetched, indices[:1])
            # What this test draws must not shift the draws of later stages.
            rows = (
                self._draws.call(self._draws.seeded(), test) if self._draws else test()
            ) and rows
        self._gives_rows = rows is not None
        return rows

    @calls_user_code
    def _fetched(self, indices: list[int]) -> list[Any] | None:
        """Call `__getitems__`. Return None unless the result is a list with an entry per index."""

        def stage() -> str:
            return f"source({type(self._data).__name__}), at the indices {reprlib.repr(indices)}"

        try:
            rows = self._data.__getitems__(list(indices))
        except Exception as error:
            reraise_in_stage(error, stage())
        return rows if isinstance(rows, list) and len(rows) == len(indices) else None


def _may_be_columns(rows: list[Any]) -> bool:
    """Whether the entries might be columns, as `[inputs, labels]` looks like two rows."""
    return all(isinstance(row, Mapping | list | tuple) or getattr(row, "ndim", 0) for row in rows)
