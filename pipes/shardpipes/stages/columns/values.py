"""The one way from Python's values, arrays and tensors to an array or tensor of them all.

The dtype depends on all the values and not on their order, and it holds each of them exactly.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain
from operator import attrgetter, countOf
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes.core import buffers
from shardpipes.torch_compat.torch_workers import default_collate

NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64, np.timedelta64)
ARRAYS = (np.ndarray, torch.Tensor)

_EXACT_IN_FLOAT64 = 2.0**53
# torch has no rule to join these with other dtypes.
_WIDER = {torch.uint16: torch.int64, torch.uint32: torch.int64}
_dtype_of = attrgetter("dtype")


def all_of(types: Collection[type], kinds: Any) -> bool:
    return all(issubclass(one, kinds) for one in types)


def array_of_numbers(values: Sequence[Any], types: set[type]) -> NDArray[Any]:
    """An array of single numbers, whose `types` are given. Raises if it would change an integer."""
    array = np.array(values)
    if array.dtype == object or (array.dtype.kind == "f" and all_of(types, int | np.integer)):
        return _wide_integers(values)
    if array.dtype == np.uint64:  # NumPy may have chosen the equal `ulonglong`, which torch refuses
        return array.view(np.uint64)
    if len(types) == 1 or array.dtype != np.float64:
        return array
    for index in np.flatnonzero(abs(array) >= _EXACT_IN_FLOAT64).tolist():
        if isinstance(value := values[index], int | np.integer) and int(array[index]) != int(value):
            raise ValueError(f"its values need floats, which would round {value}")
    # NumPy joins `np.float32(0.5)` and `0` as float64, though no value has that type.
    return narrowed(array, types) if types & {np.float16, np.float32} else array


def _wide_integers(values: Sequence[Any]) -> NDArray[Any]:
    """An array of integers that NumPy would hold as floats or as objects."""
    if all_of(set(map(type, values)), int | np.integer):
        whole = list(map(int, values))
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(whole) and max(whole) <= np.iinfo(dtype).max:
                return np.array(whole, dtype)
    raise ValueError("its integers do not fit in 64 bits")


def narrowed(array: NDArray[Any], types: set[type]) -> NDArray[Any]:
    """An array of Python's floats as float32, if that changes none of them. They have no dtype."""
    if array.dtype != np.float64 or np.float64 in types:
        return array
    with np.errstate(all="ignore"):
        narrow = array.astype(np.float32)
    return narrow if np.array_equal(narrow, array, equal_nan=True) else array


def flattened(rows: Sequence[Any]) -> tuple[Sequence[Any], set[type], list[NDArray[np.int64]]]:
    """The innermost values of nested lists, their types, and the lists' lengths at each depth."""
    lengths = []
    while (types := set(map(type, rows))) and all_of(types, list):
        lengths.append(np.fromiter(map(len, rows), np.int64, len(rows)))
        rows = list(chain.from_iterable(rows))
    return rows, types, lengths


def in_native_order(array: NDArray[Any]) -> NDArray[Any]:
    """The array, or a copy of it if torch does not take its byte order or its strides."""
    if array.dtype.isnative and min(array.strides, default=0) >= 0:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def for_torch(array: NDArray[Any]) -> NDArray[Any]:
    """Like `in_native_order`, but a read-only array is copied too, as no tensor is read-only."""
    array = in_native_order(array)
    return array if array.flags.writeable else array.copy()


def tensor_of(value: Any) -> torch.Tensor:
    """One number, array, tensor or list of those as a tensor."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray):
        try:
            return torch.as_tensor(value if value.flags.writeable else for_torch(value))
        except ValueError:
            return torch.as_tensor(for_torch(value))
    if isinstance(value, NUMBERS):
        return stacked([value])[0]  # type: ignore[no-any-return]
    if not isinstance(value, list | tuple):
        raise TypeError(f"it holds both numbers and a {type(value).__name__}")
    if not value:
        return torch.empty(0, dtype=torch.int64)
    if all_of(types := set(map(type, value)), NUMBERS):
        return torch.from_numpy(array_of_numbers(value, types))
    return torch.stack(list(_in_one_dtype(list(map(tensor_of, value)))))


def tensors_of(values: Sequence[Any]) -> Sequence[torch.Tensor]:
    """A tensor of each value, all in one dtype. Some of the values are arrays or tensors.

    Python's floats among them, such as the `0.0` of a missing row, widen it only if they must.
    """
    return _in_one_dtype(
        [tensor_of(one) if isinstance(one, ARRAYS) else _narrow_tensor_of(one) for one in values]
    )


def _narrow_tensor_of(value: Any) -> torch.Tensor:
    tensor, (_, types, _) = tensor_of(value), flattened([value])
    return torch.from_numpy(narrowed(tensor.numpy(), types)) if all_of(types, NUMBERS) else tensor


def _in_one_dtype(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The tensors in the dtype that torch promotes them to, or in float64 if that would round."""
    if len(set(map(_dtype_of, tensors))) == 1:
        return tensors
    # An empty array is often of floats only by default, so it has no say.
    filled = [tensor for tensor in tensors if tensor.numel()] or tensors
    promoted = reduce(torch.promote_types, (_WIDER.get(one.dtype, one.dtype) for one in filled))
    whole = [one for one in filled if not (one.is_floating_point() or one.is_complex())]
    for dtype in (promoted, torch.float64):
        if all(torch.equal(one.to(dtype).to(one.dtype), one) for one in whole):
            return [tensor.to(dtype) for tensor in tensors]
    raise ValueError("its values need floats, which would round its integers")


def stacked(values: Sequence[Any]) -> Any:
    """One tensor of a number, array or tensor from each row. Strings are returned as they are."""
    first = values[0]
    if isinstance(first, str | bytes):
        return values
    if isinstance(first, torch.Tensor):
        with suppress(AttributeError):  # Some rows have no dtype.
            if countOf(map(_dtype_of, values), first.dtype) == len(values):
                return default_collate(values)
    types = set(map(type, values))
    if first is None and types & {str, bytes}:
        return values
    if all_of(types, NUMBERS):
        return torch.from_numpy(array_of_numbers(values, types))
    # NumPy stacks small arrays faster than torch converts them. Large ones go into reused memory.
    is_small = types == {np.ndarray} and first.nbytes * len(values) < buffers.LARGE
    if is_small and len(set(map(_dtype_of, values))) == 1:
        with suppress(ValueError):  # The shapes differ, which torch explains better.
            return tensor_of(np.array(values))
    if any(issubclass(one, ARRAYS) for one in types):
        return default_collate(tensors_of(values))
    return default_collate(values)
