"""The stage behind `.collate()`, and the default collation, which `sp.DataLoader` uses too."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate as torch_default_collate
from torch.utils.data import default_convert

from shardpipes import checks
from shardpipes.core.arrow import arrow_module, values_of
from shardpipes.core.block import Columnar
from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import walk
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, Trait, Traits
from shardpipes.core.view import View
from shardpipes.stages.columns.columnar import (
    flow_to,
    gathered_view,
    has_no_joins,
    holds_arrow,
    referenced_cursor,
)
from shardpipes.stages.columns.records import (
    HOW_TO_PAD,
    UNLIKE_VALUES,
    Path,
    field_error,
    fields_of,
    rebuilt,
)
from shardpipes.stages.columns.values import (
    ARRAYS,
    NUMBERS,
    all_of,
    array_of_numbers,
    flattened,
    for_torch,
    stacked,
    tensor_of,
)
from shardpipes.stages.elementwise import Map
from shardpipes.torch_compat.torch_workers import customised_types, default_collate

# The names of the Arrow types that are collated as lists.
_TEXTS = frozenset({"string", "large_string", "binary", "large_binary"})
# The dtype that `default_collate` gives the Python values of each Arrow number type.
_COLLATED_TYPES: dict[str, Any] = {
    "bool": np.bool_,
    **dict.fromkeys(("halffloat", "float", "double"), np.float64),
    **dict.fromkeys(("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"), np.int64),
}


@dataclass(frozen=True, eq=False)
class Collate(Map):
    """Implements `.collate()`: maps a collate function over batches.

    With the default function, it takes whole batches from an array or table source where it can,
    without making rows.
    """

    name = "collate"

    @classmethod
    def checked(cls, parent: Stage, fn: Any) -> "Collate":
        """The stage for a user's `collate_fn`, which is None for the default."""
        if fn is None or fn is torch_default_collate:
            fn = collate_rows if fn is None else collate_as_torch
        if (fn is collate_rows or fn is collate_as_torch) and makes_packs(parent):
            fn = _collate_packs
        return cls((parent,), checks.function("collate_fn", fn))

    def own_traits(self) -> Traits:
        traits: set[Trait] = {Behaviour.KEEPS_COUNT, Role.UNRECORDED}
        if self.is_default:
            traits.add(Behaviour.TAKES_COLUMNS)
        return traits

    @property
    def is_default(self) -> bool:
        return self.fn is collate_rows or self.fn is collate_as_torch

    @cached_property
    def _gathers(self) -> bool:
        """Whether the batches can be read as columns, without making rows."""
        return self.is_default and flow_to(self.parent).gathers

    def open_view(self, run: Run) -> View:
        batches = self.parent.view(run)
        if not self.is_default or not batches.shortcuts.gathered or run.needs.plain:
            return batches.transformed(self.transform)
        # A source without typed columns collates its batches as `collate_rows` does.
        if not (self._gathers or (self.fn is collate_rows and has_no_joins(self.parent))):
            return batches.transformed(self.transform)
        if Behaviour.OVERLAPS in self.upstream:
            return gathered_view(batches, self._of_fields)
        return gathered_view(batches, self._of_block if holds_arrow(self) else None)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        if holds_arrow(self) and self._gathers and not run.needs.plain:
            return referenced_cursor(self.parent, run, state, self._of_block)
        return super().open_cursor(run, state)

    def _of_block(self, block: Columnar) -> dict[str, Any]:
        """Collate a block of Arrow rows, with the same result as `fn` gives for the rows."""
        table = block.arrow()
        columns = map(self._of_column, table.column_names, table.columns)
        return dict(zip(table.column_names, columns, strict=True))

    def _of_fields(self, fields: Any) -> dict[str, Any]:
        """Collate the `Fields` of some windows, with the same result as `fn` gives for the rows."""
        return {
            name: self._of_values(name, values) if isinstance(values, list) else values
            for name, values in fields.columns().items()
        }

    def _of_values(self, name: str, values: list[Any]) -> Any:
        return self.fn([{name: one} for one in values])[name]

    def _of_column(self, name: str, column: Any) -> Any:
        type_name = "" if column.null_count else str(column.type)
        if type_name in _COLLATED_TYPES:
            return torch.from_numpy(column.to_numpy().astype(_COLLATED_TYPES[type_name]))
        if self.fn is collate_rows and (array := _equally_long_lists(column)) is not None:
            return torch.from_numpy(array)
        values = values_of(name, column)
        return values if type_name in _TEXTS else self._of_values(name, values)


def _equally_long_lists(column: Any) -> Any:
    """Return an Arrow column of lists of numbers as one array, or None if they don't make one."""
    shape, compute = [len(column)], arrow_module("compute")
    while isinstance(column.type, _list_types()) and len(column) and not column.null_count:
        lengths = compute.list_value_length(column).to_numpy()
        if lengths.min() != lengths.max():
            return None
        shape.append(int(lengths[0]))
        column = compute.list_flatten(column)
    if column.null_count or not len(column) or str(column.type) not in _COLLATED_TYPES:
        return None
    return column.to_numpy().astype(_COLLATED_TYPES[str(column.type)]).reshape(shape)


def _list_types() -> tuple[type, ...]:
    arrow = arrow_module()
    return arrow.ListType, arrow.LargeListType, arrow.FixedSizeListType


def makes_packs(stage: Stage) -> bool:
    """Whether `stage` or an earlier stage is a `pack`."""
    return any(earlier.effect is Effect.PACK for earlier in walk(stage))


def collate_rows(batch: Any) -> Any:
    """Collate as torch does, but keep every value, and keep a list in a dict's field together.

    Rows with different keys are an error, where torch would use only the first row's keys.
    """
    return _collated_batch(batch, keeps_lists=True)


def collate_as_torch(batch: Any) -> Any:
    """Like `collate_rows`, but every list is a record, as a program that names torch's expects."""
    return _collated_batch(batch, keeps_lists=False)


def collate_field(key: str | int | None, values: Sequence[Any]) -> Any:
    """What `collate_rows` makes of one field of dicts, or of tuples if `key` is no str."""
    in_dict = isinstance(key, str)
    column = list(values) if in_dict else tuple(values)
    return _Collation(True, customised_types()).collated(column, (key,), in_dict=in_dict)


def convert_item(item: Any) -> Any:
    """torch's `default_convert`, also for arrays that are read-only, big-endian or reversed."""
    if not _has_read_only(item):
        with suppress(ValueError):
            return default_convert(item)
    return default_convert(_with_each(item, _is_array, for_torch))


def _has_read_only(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.flags.writeable
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return False
    is_flat = all_of(set(map(type, value)), (torch.Tensor, str, *NUMBERS))
    return not is_flat and any(map(_has_read_only, value))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def _with_each(row: Any, is_wanted: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """A copy of `row` in which the wanted values, at any depth, are changed."""
    if is_wanted(row):
        return change(row)
    if not isinstance(row, Mapping | list | tuple):
        return row
    items = row.items() if isinstance(row, Mapping) else enumerate(row)
    fields = {key: _with_each(value, is_wanted, change) for key, value in items}
    return tuple(fields.values()) if type(row) is tuple else rebuilt(row, fields)


def tokens_as_tensors(row: Any) -> Any:
    """A packed row with a tensor for each list of tokens, which would be collated as a record."""
    if type(row) is dict and set(map(type, row.values())) == {np.ndarray}:
        return row  # This is the usual row, and looking into it costs as much as collating it.
    return _with_each(row, _is_token_list, tensor_of)


def _is_token_list(value: Any) -> bool:
    """Whether this is a list of numbers, or of vectors of floats, as `pack` may make."""
    if not (isinstance(value, list) and value):
        return False
    first = value[0]
    is_vector = isinstance(first, list) and bool(first) and isinstance(first[0], float)
    return is_vector or all_of(set(map(type, value)), NUMBERS)


def _collate_packs(batch: Any) -> Any:
    return collate_rows(list(map(tokens_as_tensors, batch)) if type(batch) is list else batch)


def _collated_batch(batch: Any, *, keeps_lists: bool) -> Any:
    if not isinstance(batch, list | tuple) or not batch:
        return default_collate(batch)
    return _Collation(keeps_lists, customised_types()).collated(batch, (), in_dict=False)


class _Collation(NamedTuple):
    """Collates the fields of one batch."""

    keeps_lists: bool  # whether a list in a dict's field is one value, and not a record
    customised: tuple[Any, ...]  # the types that are left to the functions in torch's table

    def collated(self, rows: Sequence[Any], path: Path, *, in_dict: bool) -> Any:
        first = rows[0]
        try:
            if isinstance(first, self.customised):
                return default_collate(rows)
            if isinstance(first, np.void) and (names := first.dtype.names):
                rows = [{name: row[name] for name in names} for row in rows]
                return self.collated(rows, path, in_dict=in_dict)
            is_dict = isinstance(first, Mapping)
            if not (is_dict or type(first) in (list, tuple) or _is_named_tuple(first)):
                return stacked(rows)
            is_value = in_dict and self.keeps_lists and type(first) is list
            if is_value and (column := _column_of_lists(rows)) is not None:
                return column
        except UNLIKE_VALUES as error:
            hint = f" ({HOW_TO_PAD})" if "size" in str(error) else ""
            raise field_error(path, rows, str(error).rstrip(".") + hint) from error
        fields = {
            key: self.collated(values, (*path, key), in_dict=is_dict)
            for key, values in fields_of(rows, path).items()
        }
        return rebuilt(first, fields)


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _column_of_lists(rows: Sequence[Any]) -> Any:
    """One tensor of lists of numbers, or the rows' own lists of strings; for other lists, None."""
    values, types, lengths = flattened(rows)
    if not lengths:  # some rows are no lists
        return stacked(rows) if any(issubclass(one, ARRAYS) for one in types) else None
    if types & {str, bytes} and all_of(types - {type(None)}, str | bytes):
        return rows
    if not all_of(types, NUMBERS):
        return None
    for sizes in lengths:
        if sizes.min() != sizes.max():
            raise ValueError(f"its lists differ in size, from {sizes.min()} to {sizes.max()}")
    array = array_of_numbers(values, types) if types else np.empty(0, np.int64)
    return torch.from_numpy(array.reshape(len(rows), *(sizes[0] for sizes in lengths)))
