"""Converts one column of a batch, given as Arrow data or Python values, to one array."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import torch

from shardpipes.core.arrow import arrow_module, values_of
from shardpipes.errors import DataError

_Category = Literal["numbers", "lists", "records", "objects"]
_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64, np.timedelta64)
_ARRAYS = (np.ndarray, torch.Tensor)
_EXACT_IN_FLOAT64 = 2.0**53


@dataclass(frozen=True)
class ColumnConverter:
    """Converts the values of one column, with that column's `fill_null` and `pad`."""

    name: str
    fill: Any  # replaces a null; None makes a null among numbers an error
    pad: Any  # extends the shorter lists; None makes lists of unequal length an error
    fills_objects: bool  # whether `fill` applies to non-numbers; a plain `fill_null=0` does not
    flattened: bool = False  # whether the values are the rows' lists, concatenated

    @classmethod
    def named(cls, name: Any, fill: Any, pad: Any) -> "ColumnConverter":
        """The converter of column `name`. `fill` and `pad` are values, or dicts by column."""
        per_column = isinstance(fill, Mapping)
        pad = pad.get(name) if isinstance(pad, Mapping) else pad
        return cls(
            name,
            fill.get(name) if per_column else fill,
            pad,
            per_column or isinstance(fill, str | bytes),
        )

    def array(self, values: Any) -> Any:
        """Convert numbers to an array or a tensor, records to a dict, and the rest to a list."""
        try:
            if isinstance(values, list):
                return self._of_list(values)
            return self._of_arrow(values) if hasattr(values, "null_count") else values
        except DataError:
            raise
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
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
            elif isinstance(values, list) and isinstance(_first_non_null(values), _ARRAYS):
                values = [None if value is None else self._for_arrow(value) for value in values]
            if not isinstance(values, arrow.Array | arrow.ChunkedArray):
                values = arrow.array(values)
            values = _one_chunk(values)
            return self._filled(values) if values.null_count and self.fill is not None else values
        except (arrow.ArrowException, TypeError, OverflowError) as error:
            raise self._error(str(error).rstrip(".")) from error

    def _filled(self, column: Any) -> Any:
        """An Arrow array with its nulls replaced, if `fill` applies to its type."""
        arrow, category = arrow_module(), _category_of(column.type)
        if column.type == arrow.null():
            return arrow.repeat(self.fill, len(column))
        if category == "numbers":
            empty = arrow.array([], column.type).to_numpy(zero_copy_only=False)
            filler = self._filler(empty, "fill_null", self.fill)
            return column.fill_null(arrow.array(filler.reshape(1)).cast(column.type)[0])
        if category == "objects" and self.fills_objects:
            return column.fill_null(arrow.scalar(self.fill).cast(column.type))
        return column

    def _for_arrow(self, array: Any) -> Any:
        """Convert an array to what pyarrow takes: a 1-D array, or nested lists of them."""
        array = self.numpy(array) if isinstance(array, torch.Tensor) else array
        return list(map(self._for_arrow, array)) if np.ndim(array) > 1 else array[()]

    def _of_arrow(self, column: Any) -> Any:
        if column.type.id in _number_ids() and not (column.null_count or hasattr(column, "chunks")):
            return column.to_numpy(zero_copy_only=False, writable=True)
        column, category = _one_chunk(column), _category_of(column.type)
        if category == "objects":
            return self._of_list(values_of(self.name, column), objects=str(column.type) != "null")
        if hasattr(column, "dictionary"):
            return self._of_arrow(column.dictionary_decode())
        if hasattr(column, "storage"):
            return _shaped(self._of_arrow(column.storage), column.type)
        if category == "records":
            if len(names := [field.name for field in column.type]) > len(set(names)):
                raise self._error(f"it has the field {max(names, key=names.count)!r} twice")
            fields = zip(column.type, column.flatten(), strict=True)
            return {
                field.name: self._field(field.name)._of_arrow(values) for field, values in fields
            }
        if column.null_count:
            present = column.is_valid().to_numpy(zero_copy_only=False)
            return self._with_nulls(self._of_arrow(column.drop_null()), present)
        if category == "numbers":
            return column.to_numpy(zero_copy_only=False, writable=True)
        flat = replace(self, flattened=True)._of_arrow(column.flatten())
        if hasattr(column.type, "list_size"):  # a fixed size is known even if all rows were null
            return flat.reshape(len(column), column.type.list_size, *flat.shape[1:])
        return self._in_rows(flat, arrow_module("compute").list_value_length(column).to_numpy())

    def _of_list(self, values: list[Any], *, objects: bool = False) -> Any:
        """Convert Python values. `objects` says that they are known not to be numbers."""
        example = None if objects else _first_non_null(values)
        if isinstance(example, Mapping):
            return self._of_records(values)
        if example is None and not objects and isinstance(self.fill, _NUMBERS):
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
        single = isinstance(example, _NUMBERS) or getattr(example, "ndim", 1) == 0
        allowed = (*_NUMBERS, *_ARRAYS) if single else (list, tuple, *_ARRAYS)
        if unexpected := [
            value_type for value_type in types if not issubclass(value_type, allowed)
        ]:
            other = next(value for value in values if type(value) in unexpected)
            raise self._error(f"it holds both {reprlib.repr(example)} and {reprlib.repr(other)}")
        if single:
            return torch.stack(values) if types == {torch.Tensor} else self._numbers(values, types)
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        if types == {torch.Tensor}:
            return self._in_rows(torch.cat(values), lengths)
        if types == {np.ndarray}:
            return self._in_rows(
                np.concatenate([item for item in values if len(item)] or values), lengths
            )
        flat = list(chain.from_iterable(values))
        inner = replace(self, flattened=True)._of_list(flat) if flat else np.empty(0, np.int64)
        return self._in_rows(inner, lengths)

    def _numbers(self, values: list[Any], types: set[type]) -> Any:
        """An array of single numbers. Raises if no dtype holds all the integers exactly."""
        array = np.array(values)
        if types == {int} and array.dtype.kind == "f" and array.min() >= 0:
            return np.array(values, np.uint64)
        if array.dtype == object or (types == {int} and array.dtype.kind == "f"):
            raise self._error("its integers do not fit in 64 bits")
        if array.dtype == np.float64 and len(types) > 1:
            for index in np.flatnonzero(abs(array) >= _EXACT_IN_FLOAT64):
                if isinstance(value := values[index], int | np.integer) and int(
                    array[index]
                ) != int(value):
                    raise self._error(f"its values need floats, which would round {value}")
        return array

    def _of_records(self, values: list[Any]) -> dict[Any, Any]:
        if others := [
            record for record in values if not (record is None or isinstance(record, Mapping))
        ]:
            raise self._error(f"it holds both dicts and {reprlib.repr(others[0])}")
        names = dict.fromkeys(chain.from_iterable(filter(None, values)))
        return {
            name: self._field(name)._of_list(
                [record.get(name) if record else None for record in values]
            )
            for name in names
        }

    def _field(self, name: Any) -> "ColumnConverter":
        return replace(self, name=f"{self.name}.{name}")

    def _with_nulls(self, array: Any, present: Any) -> Any:
        """Put the non-null values in `array` where `present` is true, and `fill` elsewhere."""
        if self.fill is None:
            row = "a list" if self.flattened else f"row {int(present.argmin())} of the batch"
            raise self._error(
                f"{row} has a null there. Pass fill_null= to columns(), or filter such rows out"
            )
        if isinstance(array, list):  # all values are null, so `fill` decides the dtype
            array = np.empty(0, np.array(self.fill).dtype)
        return self._spread(array, present, "fill_null", self.fill)

    def _in_rows(self, flat: Any, lengths: Any) -> Any:
        """Cut `flat` into rows of the given `lengths`, padded to the longest."""
        if isinstance(flat, list):
            raise self._error("its lists hold nothing but nulls. Pass fill_null= to columns()")
        longest = int(lengths.max(initial=0))
        if (shortest := int(lengths.min(initial=longest))) == longest:
            return flat.reshape(lengths.size, longest, *flat.shape[1:])
        if self.pad is None:
            raise self._error(
                f"its lists have from {shortest} to {longest} values. Pass pad= to columns()"
            )
        return self._spread(flat, np.arange(longest) < lengths[:, None], "pad", self.pad)

    def _spread(self, array: Any, mask: Any, option: str, value: Any) -> Any:
        """An array that holds `array` where `mask` is true, and `value` elsewhere."""
        shape, filler = (*mask.shape, *array.shape[1:]), self._filler(array, option, value)
        spread = filler.repeat(shape) if isinstance(array, torch.Tensor) else np.full(shape, filler)
        spread[mask] = array
        return spread

    def _filler(self, array: Any, option: str, value: Any) -> Any:
        """Convert `value` to the dtype of `array`, or raise an error that names `option`."""
        try:
            with np.errstate(all="raise"):
                if isinstance(array, torch.Tensor):
                    filler: Any = array.new_tensor(value)
                    exact = not (array.is_floating_point() or array.is_complex())
                else:
                    filler, exact = np.array(value, array.dtype), array.dtype.kind in "biu"
            fits = not isinstance(value, str | bytes) and not (exact and filler.item() != value)
        except (TypeError, ValueError, ArithmeticError, RuntimeError):
            fits = False
        if not fits:
            raise self._error(
                f"{option}={value!r} does not fit its type, {array.dtype}. Give {option} a dict, "
                "with a value for each column that needs one"
            )
        return filler

    def _error(self, cause: str) -> DataError:
        return DataError(f"can't make a column of {self.name!r}: {cause}.")


def zero_copy_array(column: Any) -> Any:
    """A writable NumPy array over the memory of an Arrow `column`, or else `column` itself.

    This works only for plain numbers without nulls. Nothing else may be using the memory.
    """
    dtype = _dtypes().get(column.type.id)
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
    return isinstance(example, (*_NUMBERS, torch.Tensor))


def _shaped(stored: Any, arrow_type: Any) -> Any:
    """Restore the shape and axis order of Arrow's fixed-shape tensors, which are stored flat."""
    if not isinstance(arrow_type, arrow_module().FixedShapeTensorType):
        return stored
    axes = arrow_type.permutation or range(len(arrow_type.shape))
    return stored.reshape(len(stored), *arrow_type.shape).transpose(0, *(axis + 1 for axis in axes))


def _one_chunk(column: Any) -> Any:
    if not hasattr(column, "chunks"):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


@cache
def _dtypes() -> dict[int, np.dtype[Any]]:
    """The NumPy dtypes of the common Arrow number types.

    The keys are the types' ids, because hashing a type costs more than copying a column.
    """
    names = ("int8", "int16", "int32", "int64", "uint8", "float32", "float64")
    return {arrow_module().type_for_alias(name).id: np.dtype(name) for name in names}


@cache
def _number_ids() -> frozenset[int]:
    return frozenset((arrow_module().bool_().id, *_dtypes()))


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
