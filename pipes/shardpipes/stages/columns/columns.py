"""The stage behind `.columns()`."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import torch

from shardpipes import checks
from shardpipes.core.arrow import arrow_module
from shardpipes.core.block import Columnar
from shardpipes.core.cursor import Cursor, State
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Role, Traits
from shardpipes.core.view import View
from shardpipes.errors import DataError
from shardpipes.stages.columns.column_arrays import ColumnConverter, zero_copy_array
from shardpipes.stages.columns.columnar import (
    ColumnFlow,
    flow_to,
    gathered_view,
    holds_arrow,
    referenced_cursor,
)
from shardpipes.stages.columns.records import rows_to_columns
from shardpipes.stages.elementwise import OneToOne
from shardpipes.stages.padding import Padded, Padding, PaddingError, with_lengths

ColumnFormat: TypeAlias = Literal["torch", "numpy", "arrow"]


@dataclass(frozen=True, eq=False)
class Columns(OneToOne):
    """Implements `.columns()`: turns each batch into columns that keep their dtypes."""

    format: ColumnFormat
    fill_null: Any
    pad: Any
    lengths: bool

    name = "columns"

    @classmethod
    def checked(
        cls, parent: Stage, format: Any, fill_null: Any, pad: Any, lengths: bool
    ) -> "Columns":
        """Validate the arguments of `.columns()`, and return the stage."""
        if checks.choice("format", format, get_args(ColumnFormat)) == "arrow":
            arrow_module()
            if pad is not None or lengths:
                raise ValueError(
                    f"{'lengths' if pad is None else 'pad'} has no meaning for format='arrow', "
                    "whose lists may be ragged"
                )
        for name, argument in {"fill_null": fill_null, "pad": pad}.items():
            for value in argument.values() if isinstance(argument, Mapping) else [argument]:
                # Only `pad` may hold a dict for the fields of a struct.
                if name != "pad" if isinstance(value, Mapping) else np.ndim(value):
                    raise TypeError(
                        f"{name} must be one value, or a dict with one for each of some columns, "
                        f"not {reprlib.repr(argument)}"
                    )
        return cls((parent,), format, fill_null, pad, checks.flag("lengths", lengths))

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Role.UNRECORDED, Behaviour.TAKES_COLUMNS}

    @cached_property
    def _flow(self) -> ColumnFlow:
        return flow_to(self.parent)

    @property
    def _from_arrow(self) -> bool:
        return holds_arrow(self)

    def open_view(self, run: Run) -> View:
        batches, named = self.parent.view(run), isinstance(next(iter(self._flow.types or [0])), str)
        if self._flow.gathers and named and batches.shortcuts.gathered and not run.needs.plain:
            if Behaviour.OVERLAPS in self.upstream:
                return gathered_view(batches, lambda fields: self._of_columns(fields.columns()))
            return gathered_view(batches, self._of_block if self._from_arrow else self._of_columns)
        return batches.transformed(self.transform)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        if self._flow.gathers and not run.needs.plain:
            return referenced_cursor(self.parent, run, state, self._of_block)
        return super().open_cursor(run, state)

    def transform(self, items: Iterator[Any]) -> Iterator[Any]:
        return map(self._of_item, items)

    def _of_item(self, batch: Any) -> Any:
        if hasattr(batch, "column_names") and hasattr(batch, "schema"):
            return self._of_table(batch)
        if not (isinstance(batch, list | tuple) and batch and isinstance(batch[0], Mapping)):
            raise TypeError(
                "columns takes batches of dicts, as in pipe.batch(n).columns(), or Arrow batches, "
                f"not {reprlib.repr(batch)}"
            )
        columns = rows_to_columns(None, batch)
        if self._from_arrow and (types := self._flow.types) is not None:
            columns = {name: arrow_module().array(columns[name], types[name]) for name in types}
        return self._of_columns(columns)

    def _of_block(self, block: Columnar) -> Any:
        if self.format == "arrow":  # copy, since pickling a slice would pickle its whole table
            return self._of_table(block.arrow(own=True))
        return self._of_table(block.arrow(), is_copy=block.is_picked)

    def _of_table(self, table: Any, *, is_copy: bool = False) -> Any:
        """Convert an Arrow table. If it `is_copy`, the result may use the table's memory."""
        if hasattr(table, "to_batches") and len(record_batches := table.to_batches()) == 1:
            [table] = record_batches  # a record batch's columns have no chunks, which saves checks
        values = map(zero_copy_array, table.columns) if is_copy else table.columns
        return self._converted(tuple(table.column_names), values)

    def _of_columns(self, columns: Mapping[Any, Any]) -> Any:
        return self._converted(tuple(columns), columns.values())

    def _converted(self, names: tuple[Any, ...], values: Iterable[Any]) -> Any:
        try:
            values = list(values)
            pairs = zip(self._converters(names, values), values, strict=True)
            if self.format == "arrow":
                arrays = [converter.arrow(data) for converter, data in pairs]
                return arrow_module().RecordBatch.from_arrays(arrays, list(map(str, names)))
            columns = {
                converter.name: _in_format(self.format, converter.array(data), converter)
                for converter, data in pairs
            }
            return with_lengths(columns) if self.lengths else columns
        except PaddingError as error:
            raise DataError(str(error)) from None

    def _converters(self, names: tuple[Any, ...], values: list[Any]) -> list[ColumnConverter]:
        """A converter for each column. The list is reused while it depends only on the names."""
        if (last := vars(self).get("_last")) is not None and last[0] == names:
            return last[1]  # type: ignore[no-any-return]
        if len(set(names)) < len(names):
            raise DataError(f"the batch has the column {max(names, key=names.count)!r} twice")
        if isinstance(self.fill_null, Mapping) and (unknown := list(self.fill_null.keys() - names)):
            raise DataError(f"fill_null names {unknown}, but the columns are {list(names)}")
        padding = Padding("pad", self.pad)
        paddings = (
            {} if self.pad is None else padding.by_field(dict(zip(names, values, strict=True)))
        )
        converters = [
            ColumnConverter.named(name, self.fill_null, paddings.get(name), self.lengths)
            for name in names
        ]
        if not padding.may_be_a_token:
            vars(self)["_last"] = names, converters
        return converters


class Times(np.ndarray[Any, Any]):
    """An array of dates or durations.

    torch's DataLoader fails when it tries to make a tensor of such an array, but it leaves a
    subclass of `ndarray` alone.
    """

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]  # the results of computations are plain arrays


def _in_format(format: ColumnFormat, array: Any, converter: ColumnConverter) -> Any:
    """Convert an array, or a dict of arrays, to the "torch" or "numpy" format."""
    if isinstance(array, np.ndarray):
        if array.dtype.kind in "mM":
            return array.view(Times)
        is_tensor = format == "torch" and array.dtype.kind in "biufc"
        return torch.from_numpy(array) if is_tensor else array
    if isinstance(array, Padded):
        return Padded(*(_in_format(format, part, converter) for part in array))
    if isinstance(array, dict):
        return {name: _in_format(format, field, converter) for name, field in array.items()}
    return (
        converter.numpy(array) if format == "numpy" and isinstance(array, torch.Tensor) else array
    )
