"""Functions that work on some columns of an item, and functions on whole batches of rows."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from shardpipes import checks


def reading(fn: Callable[..., Any], input_col: Any) -> Callable[[Any], Any]:
    """`fn`, given the item's `input_col` (one, or a list of them) instead of the item."""
    checks.function("fn", fn)
    return fn if input_col is None else _Reading(fn, _listed(input_col))


def updating(fn: Callable[..., Any], input_col: Any, output_col: Any) -> Callable[[Any], Any]:
    """As `reading`, with the result put into a copy of the item."""
    if isinstance(output_col, list | tuple):
        if len(output_col) != 1:
            raise ValueError(f"output_col must be one column, not {output_col!r}")
        [output_col] = output_col
    if input_col is None and output_col is not None:
        raise ValueError(f"output_col={output_col!r} needs an input_col")
    checks.function("fn", fn)
    return fn if input_col is None else _Updating(fn, _listed(input_col), output_col)


def _listed(columns: Any) -> tuple[Any, ...]:
    if isinstance(columns, list | tuple) and not columns:
        raise ValueError("input_col is empty; pass None to give the function the whole item")
    return tuple(columns) if isinstance(columns, list | tuple) else (columns,)


@dataclass(frozen=True)
class _Reading:
    __wrapped__: Callable[..., Any]
    inputs: tuple[Any, ...]

    def __call__(self, item: Any) -> Any:
        return self.__wrapped__(*(item[column] for column in self.inputs))


@dataclass(frozen=True)
class _Updating(_Reading):
    output: Any

    def __call__(self, item: Any) -> Any:
        result = super().__call__(item)
        row = list(item) if isinstance(item, tuple) else copy.copy(item)
        if self.output is None:
            row[self.inputs[0]] = result
            size = len(row) if isinstance(row, list) else 0
            merged = [column % size if size else column for column in self.inputs[1:]]
            for column in sorted(merged, reverse=True):
                del row[column]
        elif self.output == -1 and isinstance(row, list):
            row.append(result)
        else:
            row[self.output] = result
        return tuple(row) if isinstance(item, tuple) else row


def rows_to_columns(names: Sequence[str] | None, rows: Sequence[Any]) -> dict[Any, list[Any]]:
    if rows and isinstance(rows[0], Mapping):
        return {name: [row[name] for row in rows] for name in names or rows[0]}
    if names is None:
        raise ValueError("rows2columnar needs column_names for rows that are not dicts")
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def pad_collate(batch: Sequence[Any], padding_value: float = 0) -> Any:
    """As `default_collate`, but sequences of numbers are padded at the end to the longest.

    Tuples and dicts are records, whose fields are collated one by one. Lists of str stay lists.

    >>> sp.pad_collate([([1, 2, 3], 0), ([4], 1)])
    [tensor([[1, 2, 3],
            [4, 0, 0]]), tensor([0, 1])]
    """
    first = batch[0]
    if isinstance(first, Mapping):
        return {key: pad_collate([row[key] for row in batch], padding_value) for key in first}
    if isinstance(first, tuple):
        return [pad_collate(column, padding_value) for column in zip(*batch, strict=True)]
    if not isinstance(first, list) and not getattr(first, "ndim", 0):
        return default_collate(list(batch))
    element = next((row[0] for row in batch if len(row)), 0)
    while isinstance(element, list) and element:
        element = element[0]
    if not isinstance(element, Number | np.generic | np.ndarray | torch.Tensor):
        return list(batch)
    rows = [torch.as_tensor(row) for row in batch]
    # An empty list comes out as floats, so it has no say in the type.
    kinds = {row.dtype for row in rows if len(row)} or {torch.int64}
    kind = reduce(torch.promote_types, kinds)
    return pad_sequence([row.to(kind) for row in rows], True, padding_value)
