"""Taking the values of a field for windows, and `Fields`, a batch of them."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from shardpipes.order.keys import Positions
from shardpipes.stages.columns.values import (
    NUMBERS,
    all_of,
    array_of_numbers,
    flattened,
    in_native_order,
    tensors_of,
)

_PLAIN = frozenset(map(np.dtype, "?bBhHiIlLefd"))
_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def is_numeric(column: Any) -> bool:
    """Whether `column` is a plain array or tensor of numbers, dates or durations."""
    if isinstance(column, torch.Tensor):
        return column.layout is torch.strided
    return type(column) in (np.ndarray, np.memmap) and column.dtype.kind in "biufcmM"


def stacked(values: list[Any]) -> Any:
    """Return one array of numbers, lists or arrays that have one shape, and else a list.

    Tensors give a tensor. The result shares nothing with `values`.
    """
    if all(map(is_numeric, values)):
        if len({tuple(value.shape) for value in values}) > 1:
            return _unshared(values)
        if any(isinstance(value, torch.Tensor) for value in values):
            return torch.stack(list(tensors_of(values)))
        return np.stack(values)
    numbers, types, lengths = flattened(values)
    if not all_of(types, NUMBERS) or any(sizes.min() != sizes.max() for sizes in lengths):
        return _unshared(values)
    try:
        return array_of_numbers(numbers, types).reshape(len(values), *(one[0] for one in lengths))
    except ValueError:  # No dtype holds them exactly.
        return _unshared(values)


def taken(column: Any, rows: Positions) -> Any:
    """Return a copy of the values at `rows`, which has a row or a window of rows for each item."""
    # `take` is faster than indexing, but it first copies a whole array that is not contiguous.
    if type(column) is np.ndarray and column.flags.c_contiguous and column.dtype in _PLAIN:
        return column.take(rows, 0)
    if isinstance(column, np.ndarray) and column.dtype.kind in "SUT":
        return column[rows].tolist()  # The default collate keeps only Python's strings together.
    if not is_numeric(column):
        if rows.ndim == 1:
            return _unshared([column[row] for row in rows.tolist()])
        return [stacked([column[row] for row in window]) for window in rows.tolist()]
    if isinstance(column, torch.Tensor):
        indices = torch.from_numpy(rows.ravel()).to(column.device)
        return column.index_select(0, indices).view(*rows.shape, *column.shape[1:])
    return in_native_order(np.asarray(column)[rows])


def _unshared(values: list[Any]) -> list[Any]:
    """Copy each value apart, as other windows have it too, and so may other steps of this one."""
    return [value if type(value) in _IMMUTABLE else _copied(value) for value in values]


def _copied(value: Any) -> Any:
    """Return a deep copy. The usual types take a faster way than `deepcopy`."""
    if type(value) is list:
        return _unshared(value)
    if type(value) is dict:
        return dict(zip(value, _unshared(list(value.values())), strict=True))
    if is_numeric(value):
        return value.clone() if isinstance(value, torch.Tensor) else np.array(value)
    try:
        return deepcopy(value)
    except TypeError:  # It holds a handle, such as an open file, which can only be shared.
        return value


@dataclass(frozen=True)
class Fields:
    """A batch of windows by field. Each is an array or a tensor, or else a list of values."""

    values: dict[str, Any]

    def rows(self) -> Iterator[dict[str, Any]]:
        rows = zip(*self.values.values(), strict=True)
        return (dict(zip(self.values, row, strict=True)) for row in rows)

    def columns(self) -> dict[str, Any]:
        """Return each field as a tensor, or as a list if torch has no type for it."""
        return {name: _tensor_or_list(values) for name, values in self.values.items()}

    def take(self, positions: Positions) -> "Fields":
        return Fields({name: taken(values, positions) for name, values in self.values.items()})

    @classmethod
    def joined(cls, batches: Sequence["Fields"]) -> "Fields":
        return cls(
            {name: joined([batch.values[name] for batch in batches]) for name in batches[0].values}
        )


def joined(columns: Sequence[Any]) -> Any:
    """Return these columns end to end: as one array or tensor if they are alike, else as a list."""
    if not all(map(is_numeric, columns)) or len({(c.dtype, c.shape[1:]) for c in columns}) > 1:
        return list(chain(*columns))
    return torch.cat(list(columns)) if torch.is_tensor(columns[0]) else np.concatenate(columns)


def _tensor_or_list(values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return values
    return list(values) if values.dtype.kind in "mM" else torch.from_numpy(values)
