"""columns: a batch as a dict of columns that keep their types."""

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
from shardpipes.core.traits import Behaviour, Role, SourceTrait, Traits
from shardpipes.core.view import View
from shardpipes.errors import DataError
from shardpipes.stages.columns.collate import rows_to_columns
from shardpipes.stages.columns.column_arrays import Column, adopted
from shardpipes.stages.columns.columnar import Flow, flow_to, gathered_view, referenced_cursor
from shardpipes.stages.elementwise import OneToOne

ColumnFormat: TypeAlias = Literal["torch", "numpy", "arrow"]


@dataclass(frozen=True, eq=False)
class Columns(OneToOne):
    format: ColumnFormat
    fill_null: Any
    pad: Any

    name = "columns"

    @classmethod
    def checked(cls, parent: Stage, format: Any, fill_null: Any, pad: Any) -> "Columns":
        if checks.choice("format", format, get_args(ColumnFormat)) == "arrow":
            arrow_module()
            if pad is not None:
                raise ValueError("pad has no meaning for format='arrow', whose lists may be ragged")
        for name, given in {"fill_null": fill_null, "pad": pad}.items():
            for value in given.values() if isinstance(given, Mapping) else [given]:
                if isinstance(value, Mapping) or np.ndim(value):
                    raise TypeError(
                        f"{name} must be one value, or a dict with one for each of some columns, "
                        f"not {reprlib.repr(given)}"
                    )
        return cls((parent,), format, fill_null, pad)

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Role.UNRECORDED, Behaviour.TAKES_COLUMNS}

    @cached_property
    def _flow(self) -> Flow:
        return flow_to(self.parent)

    @property
    def _from_arrow(self) -> bool:
        return SourceTrait.HOLDS_ARROW in self.upstream

    def open_view(self, run: Run) -> View:
        batches, named = self.parent.view(run), isinstance(next(iter(self._flow.types or [0])), str)
        if self._flow.gathers and named and batches.shortcuts.gathered and not run.needs.plain:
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
        if self.format == "arrow":  # a slice would be pickled with all that it is a slice of
            return self._of_table(block.arrow(own=True))
        return self._of_table(block.arrow(), own=block.is_picked)

    def _of_table(self, table: Any, *, own: bool = False) -> Any:
        if hasattr(table, "to_batches") and len(whole := table.to_batches()) == 1:
            [table] = whole  # whose columns need no looking for chunks
        values = map(adopted, table.columns) if own else table.columns
        return self._made(tuple(table.column_names), values)

    def _of_columns(self, columns: Mapping[Any, Any]) -> Any:
        return self._made(tuple(columns), columns.values())

    def _made(self, names: tuple[Any, ...], values: Iterable[Any]) -> Any:
        pairs = zip(self._described(names), values, strict=True)
        if self.format == "arrow":
            arrays = [column.arrow(one) for column, one in pairs]
            return arrow_module().RecordBatch.from_arrays(arrays, list(map(str, names)))
        return {column.name: _as(self.format, column.array(one), column) for column, one in pairs}

    def _described(self, names: tuple[Any, ...]) -> list[Column]:
        if (last := vars(self).get("_last")) is None or last[0] != names:
            if len(set(names)) < len(names):
                raise DataError(f"the batch has the column {max(names, key=names.count)!r} twice")
            for option, given in (("fill_null", self.fill_null), ("pad", self.pad)):
                if isinstance(given, Mapping) and (unknown := list(given.keys() - names)):
                    raise DataError(f"{option} names {unknown}, but the columns are {list(names)}")
            last = names, [Column.named(name, self.fill_null, self.pad) for name in names]
            vars(self)["_last"] = last
        return last[1]


class Times(np.ndarray[Any, Any]):
    """torch's loader fails to make a tensor of an array of times, but leaves a subclass alone."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]  # what is computed from it is plain


def _as(format: ColumnFormat, array: Any, column: Column) -> Any:
    if isinstance(array, np.ndarray):
        if array.dtype.kind in "mM":
            return array.view(Times)
        is_tensor = format == "torch" and array.dtype.kind in "biufc"
        return torch.from_numpy(array) if is_tensor else array
    if isinstance(array, dict):
        return {name: _as(format, field, column) for name, field in array.items()}
    return column.numpy(array) if format == "numpy" and isinstance(array, torch.Tensor) else array
