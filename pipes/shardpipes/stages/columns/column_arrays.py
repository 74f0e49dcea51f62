"""Converts one column of a batch, given as Arrow data or Python values, to one array."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import torch

from shardpipes.core.arrow import arrow_module, number_dtypes, values_of
from shardpipes.errors import DataError
from shardpipes.stages.columns import channels
from shardpipes.stages.columns.records import UNLIKE_VALUES
from shardpipes.stages.columns.values import (
    ARRAYS,
    NUMBERS,
    all_of,
    array_of_numbers,
    in_native_order,
    tensors_of,
)
from shardpipes.stages.padding import (
    Padded,
    Padding,
    PaddingError,
    filler_for,
    in_rows,
    spread,
    with_lengths,
)

_Category = Literal["numbers", "lists", "records", "objects"]


@dataclass(frozen=True)
class ColumnConverter:
    """Converts the values of one column, with that column's `fill_null` and `pad`."""

    name: str
    fill: Any  # replaces a null; None makes a null among numbers an error
    padding: Padding | None  # None makes lists of unequal length an error
    fills_objects: bool  # whether `fill` applies to non-numbers; a plain `fill_null=0` does not
    gives_lengths: bool  # whether a column of lists becomes a `Padded`
    flattened: bool = False  # whether the values are the rows' lists, concatenated
    writable: bool = True  # if not, an array may be a read-only view of Arrow's memory

    @classmethod
    def named(
        cls, name: Any, fill: Any, padding: Padding | None, lengths: bool
    ) -> "ColumnConverter":
        """The converter of column `name`. `fill` is a value, or a dict by column."""
        per_column = isinstance(fill, Mapping)
        fills_objects = per_column or isinstance(fill, str | bytes)
        return cls(name, fill.get(name) if per_column else fill, padding, fills_objects, lengths)

    def array(self, values: Any) -> Any:
        """Convert numbers to an array or a tensor, records to a dict, and the rest to a list."""
        try:
            if isinstance(values, list):
                return self._of_list(values)
            return self._of_arrow(values) if hasattr(values, "null_count") else self._full(values)
        except DataError:
            raise
        except UNLIKE_VALUES as error:
            raise self._error(str(error).rstrip(".")) from error

    def numpy(self, tensor: torch.Tensor) -> Any:
        try:
            return tensor.numpy(force=True)
        except TypeError:
            raise self._error(f"NumPy has no {tensor.dtype}") from None

    def arrow(self, values: Any) -> Any:
        """Convert `values` to one Arrow array, with its nulls filled if there is a `fill`."""
        arrow = arrow_module()
        try:
            if isinstance(values, torch.Tensor):
                values = self._for_arrow(values)
            elif isinstance(values, list) and isinstance(_first_non_null(values), ARRAYS):
                values = [None if value is None else self._for_arrow(value) for value in values]
            if not isinstance(values, arrow.Array | arrow.ChunkedArray):
                values = arrow.array(values)
            values = _one_chunk(values)
            return self._filled(values) if values.null_count and self.fill is not None else values
        except (arrow.ArrowException, PaddingError, TypeError, OverflowError) as error:
            raise self._error(str(error).rstrip(".")) from error

    def _filled(self, column: Any) -> Any:
        """An Arrow array with its nulls replaced, if `fill` applies to its type."""
        arrow, category = arrow_module(), _category_of(column.type)
        if column.type == arrow.null():
            return arrow.repeat(self.fill, len(column))
        if category == "numbers":
            empty = arrow.array([], column.type).to_numpy(zero_copy_only=False)
            filler = filler_for(empty, "fill_null", self.fill)
            return column.fill_null(arrow.array(filler.reshape(1)).cast(column.type)[0])
        if category == "objects" and self.fills_objects:
            return column.fill_null(arrow.scalar(self.fill).cast(column.type))
        return column

    def _for_arrow(self, array: Any) -> Any:
        """Convert an array to what pyarrow takes: a 1-D array, or nested lists of them."""
        array = self.numpy(array) if isinstance(array, torch.Tensor) else array
        return (
            list(map(self._for_arrow, array))
            if np.ndim(array) > 1
            else in_native_order(np.asarray(array))[()]
        )

    def _of_arrow(self, column: Any) -> Any:
        if column.type.id in _number_ids() and not (column.null_count or hasattr(column, "chunks")):
            return column.to_numpy(zero_copy_only=False, writable=self.writable)
        column, category = _one_chunk(column), _category_of(column.type)
        if category == "objects":
            return self._of_list(values_of(self.name, column), objects=str(column.type) != "null")
        if hasattr(column, "dictionary"):
            return self._of_arrow(column.dictionary_decode())
        if hasattr(column, "storage"):
            if not isinstance(column.type, arrow_module().FixedShapeTensorType):
                return self._of_arrow(column.storage)
            stored = replace(self, gives_lengths=False)._of_arrow(column.storage)
            return self._full(_shaped(stored, column.type))
        if category == "records":
            if len(names := [field.name for field in column.type]) > len(set(names)):
                raise self._error(f"it has the field {max(names, key=names.count)!r} twice")
            return self._of_fields(dict(zip(names, column.flatten(), strict=True)))
        if column.null_count:
            present = column.is_valid().to_numpy(zero_copy_only=False)
            return self._with_nulls(self._of_arrow(column.drop_null()), present)
        if category == "numbers":
            return column.to_numpy(zero_copy_only=False, writable=self.writable)
        flat = self._inner()._of_arrow(column.flatten())
        if hasattr(column.type, "list_size"):  # a fixed size is known even if all rows were null
            return self._full(flat.reshape(len(column), column.type.list_size, *flat.shape[1:]))
        return self._in_rows(flat, arrow_module("compute").list_value_length(column).to_numpy())

    def _of_list(self, values: list[Any], *, objects: bool = False) -> Any:
        """Convert Python values. `objects` says that they are known not to be numbers."""
        example = None if objects else _first_non_null(values)
        if isinstance(example, Mapping):
            return self._of_records(values)
        if example is None and not objects and isinstance(self.fill, NUMBERS):
            return np.full(len(values), self.fill)
        if not _is_numeric(example, values):
            if self.fills_objects and self.fill is not None:
                return [self.fill if value is None else value for value in values]
            return values
        types = set(map(type, values))
        if type(None) in types:
            present = np.array([value is not None for value in values])
            return self._with_nulls(
                self._of_list([value for value in values if value is not None]), present
            )
        single = isinstance(example, NUMBERS) or getattr(example, "ndim", 1) == 0
        allowed = (*NUMBERS, *ARRAYS) if single else (list, tuple, *ARRAYS)
        if unexpected := [
            value_type for value_type in types if not issubclass(value_type, allowed)
        ]:
            other = next(value for value in values if type(value) in unexpected)
            raise self._error(f"it holds both {reprlib.repr(example)} and {reprlib.repr(other)}")
        if single:
            return (
                array_of_numbers(values, types)
                if all_of(types, NUMBERS)
                else _joined(values, single=True)
            )
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        if all_of(types, ARRAYS):
            if self.padding and not self.flattened and lengths.min() != lengths.max():
                name = self.padding.name
                channels.check_channels(values, name, is_audio=channels.are_waveforms(values, name))
            return self._in_rows(_joined(values, single=False), lengths)
        flat = list(chain.from_iterable(values))
        return self._in_rows(
            self._inner()._of_list(flat) if flat else np.empty(0, np.int64), lengths
        )

    def _of_records(self, values: list[Any]) -> dict[Any, Any]:
        if others := [
            record for record in values if not (record is None or isinstance(record, Mapping))
        ]:
            raise self._error(f"it holds both dicts and {reprlib.repr(others[0])}")
        names = dict.fromkeys(chain.from_iterable(filter(None, values)))
        return self._of_fields(
            {name: [record.get(name) if record else None for record in values] for name in names}
        )

    def _of_fields(self, fields: dict[Any, Any]) -> dict[Any, Any]:
        paddings = self.padding.by_field(fields) if self.padding else {}
        return with_lengths(
            {
                name: replace(self, name=f"{self.name}.{name}", padding=paddings.get(name)).array(
                    values
                )
                for name, values in fields.items()
            }
        )

    def _inner(self) -> "ColumnConverter":
        """The converter for the values inside this column's lists."""
        return replace(self, flattened=True, gives_lengths=False)

    def _with_nulls(self, array: Any, present: Any) -> Any:
        """Put the non-null values in `array` where `present` is true, and `fill` elsewhere."""
        if self.fill is None:
            row = "a list" if self.flattened else f"row {int(present.argmin())} of the batch"
            raise self._error(
                f"{row} has a null there. Pass fill_null= to columns(), or filter such rows out"
            )
        if isinstance(array, list):  # all values are null, so `fill` decides the dtype
            array = np.empty(0, np.array(self.fill).dtype)
        if isinstance(array, Padded):
            return Padded(
                self._with_nulls(array.values, present), spread(array.lengths, present, 0)
            )
        return spread(array, present, filler_for(array, "fill_null", self.fill))

    def _in_rows(self, flat: Any, lengths: Any) -> Any:
        """Cut `flat` into rows of the given `lengths`, padded to the longest."""
        if isinstance(flat, list):
            raise self._error("its lists hold nothing but nulls. Pass fill_null= to columns()")
        if not self.padding and lengths.size and lengths.min() != lengths.max():
            raise self._error(
                f"its lists have from {lengths.min()} to {lengths.max()} values. Pass pad= to "
                "columns()"
            )
        rows = in_rows(flat, lengths, self.padding or Padding("pad", None))
        return Padded(rows, lengths.astype(np.int64)) if self.gives_lengths else rows

    def _full(self, array: Any) -> Any:
        """The result for an array whose rows are equally long."""
        if not (self.gives_lengths and getattr(array, "ndim", 0) > 1):
            return array
        return Padded(array, np.full(len(array), array.shape[1], np.int64))

    def _error(self, cause: str) -> DataError:
        return DataError(f"can't make a column of {self.name!r}: {cause}.")


def _joined(values: list[Any], *, single: bool) -> Any:
    """Stack `single` numbers of which some are arrays, or else concatenate arrays or tensors."""
    if any(isinstance(value, torch.Tensor) for value in values):
        tensors = list(tensors_of(values))
        return torch.stack(tensors) if single else torch.cat(tensors)
    if single:
        numbers = [value[()] if isinstance(value, np.ndarray) else value for value in values]
        return array_of_numbers(numbers, set(map(type, numbers)))
    return in_native_order(np.concatenate([value for value in values if len(value)] or values))


def zero_copy_array(column: Any) -> Any:
    """A writable NumPy array over the memory of an Arrow `column`, or else `column` itself.

    This works only for plain numbers without nulls. Nothing else may be using the memory.
    """
    dtype = number_dtypes().get(column.type.id)
    if dtype is None or column.null_count or hasattr(column, "chunks") or not len(column):
        return column
    array = np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)
    return array if array.flags.writeable else column


def _first_non_null(values: Sequence[Any]) -> Any:
    return next((value for value in values if value is not None), None)


def _is_numeric(example: Any, values: Sequence[Any]) -> bool:
    """Whether `values` are numbers, or nested sequences of numbers. Empty lists count as such."""
    while isinstance(example, list | tuple):
        sequences = (value for value in values if isinstance(value, list | tuple))
        example = _first_non_null(
            values := list(chain.from_iterable(islice(filter(None, sequences), 8)))
        )
        if example is None:
            return True
    if isinstance(example, np.ndarray):
        return example.dtype.kind in "biufcmM"
    return isinstance(example, (*NUMBERS, torch.Tensor))


def _shaped(stored: Any, arrow_type: Any) -> Any:
    """Restore the shape and axis order of Arrow's fixed-shape tensors, which are stored flat."""
    axes = arrow_type.permutation or range(len(arrow_type.shape))
    return stored.reshape(len(stored), *arrow_type.shape).transpose(0, *(axis + 1 for axis in axes))


def _one_chunk(column: Any) -> Any:
    if not hasattr(column, "chunks"):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


@cache
def _number_ids() -> frozenset[int]:
    return frozenset((arrow_module().bool_().id, *number_dtypes()))


def _category_of(arrow_type: Any) -> _Category:
    """How a column of an Arrow type is converted. "lists" means lists of numbers."""
    if arrow_type.id in _number_ids():
        return "numbers"
    arrow = arrow_module()
    types = arrow.types
    if types.is_struct(arrow_type):
        return "records"
    is_view = types.is_list_view(arrow_type) or types.is_large_list_view(arrow_type)
    if (
        is_view
        or types.is_list(arrow_type)
        or types.is_large_list(arrow_type)
        or types.is_fixed_size_list(arrow_type)
    ):
        return (
            "objects" if _category_of(arrow_type.value_type) in ("objects", "records") else "lists"
        )
    if types.is_dictionary(arrow_type):
        return _category_of(arrow_type.value_type)
    # Arrow reads Hugging Face's array types as plain lists until `datasets` is imported, and as
    # extension types afterwards. The result must be the same either way.
    if hasattr(arrow_type, "storage_type"):
        return "lists" if _category_of(arrow_type.storage_type) == "lists" else "objects"
    is_number = types.is_integer, types.is_floating, types.is_boolean
    is_time = types.is_timestamp, types.is_date, types.is_duration
    return "numbers" if any(test(arrow_type) for test in (*is_number, *is_time)) else "objects"
