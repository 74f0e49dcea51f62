"""One column of a batch, from Arrow or from Python values, as one array."""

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

_Kind = Literal["numbers", "lists", "records", "objects"]
_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64, np.timedelta64)
_ARRAYS = (np.ndarray, torch.Tensor)
_EXACT_IN_FLOAT64 = 2.0**53


@dataclass(frozen=True)
class Column:
    name: str
    fill: Any
    pad: Any
    fills_objects: bool  # `fill_null=0` is not meant for texts
    flattened: bool = False  # the values are those of the rows' lists, end to end

    @classmethod
    def named(cls, name: Any, fill: Any, pad: Any) -> "Column":
        own = isinstance(fill, Mapping)
        pad = pad.get(name) if isinstance(pad, Mapping) else pad
        return cls(name, fill.get(name) if own else fill, pad, own or isinstance(fill, str | bytes))

    def array(self, values: Any) -> Any:
        """A NumPy array or a tensor; a dict of such for records; a list for all else."""
        try:
            if isinstance(values, list):
                return self._of_list(values)
            return self._of_arrow(values) if hasattr(values, "null_count") else values
        except DataError:
            raise
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise self._unfit(str(error).rstrip(".")) from error

    def numpy(self, tensor: torch.Tensor) -> Any:
        try:
            return tensor.numpy(force=True)
        except TypeError:
            raise self._unfit(f"NumPy has no {tensor.dtype}") from None

    def arrow(self, values: Any) -> Any:
        arrow = arrow_module()
        try:
            if isinstance(values, torch.Tensor):
                values = self._for_arrow(values)
            elif isinstance(values, list) and isinstance(_example(values), _ARRAYS):
                values = [None if one is None else self._for_arrow(one) for one in values]
            if not isinstance(values, arrow.Array | arrow.ChunkedArray):
                values = arrow.array(values)
            values = _one_chunk(values)
            return self._filled(values) if values.null_count and self.fill is not None else values
        except (arrow.ArrowException, TypeError, OverflowError) as error:
            raise self._unfit(str(error).rstrip(".")) from error

    def _filled(self, column: Any) -> Any:
        arrow, kind = arrow_module(), _kind_of(column.type)
        if column.type == arrow.null():
            return arrow.repeat(self.fill, len(column))
        if kind == "numbers":
            empty = arrow.array([], column.type).to_numpy(zero_copy_only=False)
            filler = self._filler(empty, "fill_null", self.fill)
            return column.fill_null(arrow.array(filler.reshape(1)).cast(column.type)[0])
        if kind == "objects" and self.fills_objects:
            return column.fill_null(arrow.scalar(self.fill).cast(column.type))
        return column

    def _for_arrow(self, array: Any) -> Any:
        """pyarrow takes arrays of one dimension, and lists of those."""
        array = self.numpy(array) if isinstance(array, torch.Tensor) else array
        return list(map(self._for_arrow, array)) if np.ndim(array) > 1 else array[()]

    def _of_arrow(self, column: Any) -> Any:
        if column.type.id in _number_ids() and not (column.null_count or hasattr(column, "chunks")):
            return column.to_numpy(zero_copy_only=False, writable=True)
        column, kind = _one_chunk(column), _kind_of(column.type)
        if kind == "objects":
            return self._of_list(values_of(self.name, column), objects=str(column.type) != "null")
        if hasattr(column, "dictionary"):
            return self._of_arrow(column.dictionary_decode())
        if hasattr(column, "storage"):
            return _shaped(self._of_arrow(column.storage), column.type)
        if kind == "records":
            if len(names := [one.name for one in column.type]) > len(set(names)):
                raise self._unfit(f"it has the field {max(names, key=names.count)!r} twice")
            fields = zip(column.type, column.flatten(), strict=True)
            return {one.name: self._field(one.name)._of_arrow(values) for one, values in fields}
        if column.null_count:
            present = column.is_valid().to_numpy(zero_copy_only=False)
            return self._with_nulls(self._of_arrow(column.drop_null()), present)
        if kind == "numbers":
            return column.to_numpy(zero_copy_only=False, writable=True)
        flat = replace(self, flattened=True)._of_arrow(column.flatten())
        if hasattr(column.type, "list_size"):  # which holds even if all the rows were null
            return flat.reshape(len(column), column.type.list_size, *flat.shape[1:])
        return self._in_rows(flat, arrow_module("compute").list_value_length(column).to_numpy())

    def _of_list(self, values: list[Any], *, objects: bool = False) -> Any:
        example = None if objects else _example(values)
        if isinstance(example, Mapping):
            return self._of_records(values)
        if example is None and not objects and isinstance(self.fill, _NUMBERS):
            return np.full(len(values), self.fill)
        if not _is_numeric(example, values):
            if self.fills_objects and self.fill is not None:
                return [self.fill if one is None else one for one in values]
            return values
        kinds = set(map(type, values))
        if type(None) in kinds:
            present = np.array([one is not None for one in values])
            return self._with_nulls(self._of_list([v for v in values if v is not None]), present)
        single = isinstance(example, _NUMBERS) or getattr(example, "ndim", 1) == 0
        allowed = (*_NUMBERS, *_ARRAYS) if single else (list, tuple, *_ARRAYS)
        if odd := [kind for kind in kinds if not issubclass(kind, allowed)]:
            other = next(one for one in values if type(one) in odd)
            raise self._unfit(f"it holds both {reprlib.repr(example)} and {reprlib.repr(other)}")
        if single:
            return torch.stack(values) if kinds == {torch.Tensor} else self._numbers(values, kinds)
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        if kinds == {torch.Tensor}:
            return self._in_rows(torch.cat(values), lengths)
        if kinds == {np.ndarray}:
            return self._in_rows(np.concatenate([v for v in values if len(v)] or values), lengths)
        flat = list(chain.from_iterable(values))
        inner = replace(self, flattened=True)._of_list(flat) if flat else np.empty(0, np.int64)
        return self._in_rows(inner, lengths)

    def _numbers(self, values: list[Any], kinds: set[type]) -> Any:
        array = np.array(values)
        if kinds == {int} and array.dtype.kind == "f" and array.min() >= 0:
            return np.array(values, np.uint64)
        if array.dtype == object or (kinds == {int} and array.dtype.kind == "f"):
            raise self._unfit("its integers do not fit in 64 bits")
        if array.dtype == np.float64 and len(kinds) > 1:
            for at in np.flatnonzero(abs(array) >= _EXACT_IN_FLOAT64):
                if isinstance(one := values[at], int | np.integer) and int(array[at]) != int(one):
                    raise self._unfit(f"its values need floats, which would round {one}")
        return array

    def _of_records(self, values: list[Any]) -> dict[Any, Any]:
        if others := [one for one in values if not (one is None or isinstance(one, Mapping))]:
            raise self._unfit(f"it holds both dicts and {reprlib.repr(others[0])}")
        names = dict.fromkeys(chain.from_iterable(filter(None, values)))
        return {
            name: self._field(name)._of_list([one.get(name) if one else None for one in values])
            for name in names
        }

    def _field(self, name: Any) -> "Column":
        return replace(self, name=f"{self.name}.{name}")

    def _with_nulls(self, array: Any, present: Any) -> Any:
        if self.fill is None:
            row = "a list" if self.flattened else f"row {int(present.argmin())} of the batch"
            raise self._unfit(
                f"{row} has a null there. Give columns a fill_null=, or filter such rows out"
            )
        if isinstance(array, list):  # there are no others to say what they would have been
            array = np.empty(0, np.array(self.fill).dtype)
        return self._spread(array, present, "fill_null", self.fill)

    def _in_rows(self, flat: Any, lengths: Any) -> Any:
        if isinstance(flat, list):
            raise self._unfit("its lists hold nothing but nulls. Give columns a fill_null=")
        longest = int(lengths.max(initial=0))
        if (shortest := int(lengths.min(initial=longest))) == longest:
            return flat.reshape(lengths.size, longest, *flat.shape[1:])
        if self.pad is None:
            raise self._unfit(
                f"its lists have from {shortest} to {longest} values. Give columns a pad="
            )
        return self._spread(flat, np.arange(longest) < lengths[:, None], "pad", self.pad)

    def _spread(self, array: Any, places: Any, option: str, value: Any) -> Any:
        """`array` at the true `places`, and `value` at the others."""
        shape, filler = (*places.shape, *array.shape[1:]), self._filler(array, option, value)
        spread = filler.repeat(shape) if isinstance(array, torch.Tensor) else np.full(shape, filler)
        spread[places] = array
        return spread

    def _filler(self, array: Any, option: str, value: Any) -> Any:
        """`value` in the dtype of `array`."""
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
            raise self._unfit(
                f"{option}={value!r} does not fit its type, {array.dtype}. Give {option} a dict, "
                "with a value for each column that needs one"
            )
        return filler

    def _unfit(self, cause: str) -> DataError:
        return DataError(f"can't make a column of {self.name!r}: {cause}.")


def adopted(column: Any) -> Any:
    """Plain numbers as a writable array over the memory of `column`, which no one else may have."""
    dtype = _dtypes().get(column.type.id)
    if dtype is None or column.null_count or hasattr(column, "chunks") or not len(column):
        return column
    array = np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)
    return array if array.flags.writeable else column


def _example(values: Sequence[Any]) -> Any:
    return next((one for one in values if one is not None), None)


def _is_numeric(example: Any, values: Sequence[Any]) -> bool:
    """Whether these are numbers, or sequences of numbers at any depth. Empty lists may be."""
    while isinstance(example, list | tuple):
        sequences = (one for one in values if isinstance(one, list | tuple))
        example = _example(values := list(chain.from_iterable(islice(filter(None, sequences), 8))))
        if example is None:
            return True
    if isinstance(example, np.ndarray):
        return example.dtype.kind in "biufcmM"
    return isinstance(example, (*_NUMBERS, torch.Tensor))


def _shaped(stored: Any, kind: Any) -> Any:
    """Arrow's own tensors are stored flat, and their axes may be in another order."""
    if not isinstance(kind, arrow_module().FixedShapeTensorType):
        return stored
    axes = kind.permutation or range(len(kind.shape))
    return stored.reshape(len(stored), *kind.shape).transpose(0, *(axis + 1 for axis in axes))


def _one_chunk(column: Any) -> Any:
    if not hasattr(column, "chunks"):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


@cache
def _dtypes() -> dict[int, np.dtype[Any]]:
    """By the type's id, as hashing a type costs more than copying a column."""
    names = ("int8", "int16", "int32", "int64", "uint8", "float32", "float64")
    return {arrow_module().type_for_alias(name).id: np.dtype(name) for name in names}


@cache
def _number_ids() -> frozenset[int]:
    return frozenset((arrow_module().bool_().id, *_dtypes()))


def _kind_of(kind: Any) -> _Kind:
    if kind.id in _number_ids():
        return "numbers"
    arrow = arrow_module()
    types = arrow.types
    if types.is_struct(kind):
        return "records"
    is_view = types.is_list_view(kind) or types.is_large_list_view(kind)
    if (
        is_view
        or types.is_list(kind)
        or types.is_large_list(kind)
        or types.is_fixed_size_list(kind)
    ):
        return "objects" if _kind_of(kind.value_type) in ("objects", "records") else "lists"
    if types.is_dictionary(kind):
        return _kind_of(kind.value_type)
    # Hugging Face's arrays are plain lists until `datasets` is imported, and must not change then.
    if hasattr(kind, "storage_type"):
        return "lists" if _kind_of(kind.storage_type) == "lists" else "objects"
    is_number = types.is_integer, types.is_floating, types.is_boolean
    is_time = types.is_timestamp, types.is_date, types.is_duration
    return "numbers" if any(test(kind) for test in (*is_number, *is_time)) else "objects"
