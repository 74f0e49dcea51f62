"""Wrappers that apply a function to some fields of an item, for `input_col` and `output_col`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardpipes import checks


def field_reader(fn: Callable[..., Any], input_col: Any) -> Callable[[Any], Any]:
    """Wrap `fn` so that it takes an item, and is called with the item's `input_col` fields."""
    checks.function("fn", fn)
    return fn if input_col is None else _FieldReader(fn, _listed(input_col))


def field_updater(fn: Callable[..., Any], input_col: Any, output_col: Any) -> Callable[[Any], Any]:
    """Wrap `fn` as `field_reader` does, but return a copy of the item that holds the result."""
    if isinstance(output_col, list | tuple):
        if len(output_col) != 1:
            raise ValueError(f"output_col must be one column, not {output_col!r}")
        [output_col] = output_col
    if input_col is None and output_col is not None:
        raise ValueError(f"output_col={output_col!r} needs an input_col")
    checks.function("fn", fn)
    return fn if input_col is None else _FieldUpdater(fn, _listed(input_col), output_col)


def result_storer(input_col: Any, output_col: Any) -> Callable[[Any, Any], Any]:
    """A function of an item and a result, which stores the result as `field_updater` does."""
    update = field_updater(lambda item: item, input_col, output_col)
    return update.with_result if isinstance(update, _FieldUpdater) else lambda item, result: result


def _listed(columns: Any) -> tuple[Any, ...]:
    if isinstance(columns, list | tuple) and not columns:
        raise ValueError("input_col is empty; pass None to give the function the whole item")
    return tuple(columns) if isinstance(columns, list | tuple) else (columns,)


@dataclass(frozen=True)
class _FieldReader:
    """Calls a function with some fields of an item.

    The function is stored as `__wrapped__`, so that messages and reprs show its name.
    """

    __wrapped__: Callable[..., Any]
    inputs: tuple[Any, ...]  # keys or indices

    def __call__(self, item: Any) -> Any:
        return self.__wrapped__(*(item[column] for column in self.inputs))


@dataclass(frozen=True)
class _FieldUpdater(_FieldReader):
    """Calls a function with some fields of an item, and stores the result in a copy of the item."""

    output: Any  # None replaces the first input field and removes the others; -1 appends to a list

    def __call__(self, item: Any) -> Any:
        return self.with_result(item, super().__call__(item))

    def with_result(self, item: Any, result: Any) -> Any:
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
