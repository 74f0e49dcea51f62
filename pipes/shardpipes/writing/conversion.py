"""Converting Python values to an Arrow array, and refusing where Arrow would change them."""

import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np

from shardpipes.core.arrow import arrow_module

SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def array_of(values: Sequence[Any], stated: Any = None) -> Any:
    """Return an array of the type that the values imply.

    The `stated` type from the user's schema is used only if Arrow would never infer it.
    """
    arrow_type = stated if stated is not None and _has(stated, _is_never_inferred) else None
    array = arrow_module().array(values, arrow_type)
    is_python = not isinstance(values, np.ndarray)
    if is_python and (arrow_type is not None or _may_have_changed(values, array.type)):
        _check_kept(values, array.type)
    return array


def _may_have_changed(values: Sequence[Any], arrow_type: Any) -> bool:
    """Whether Arrow may have silently changed a value in converting to this type.

    Among ints it truncates a float16, among floats it wraps a uint64, and it coerces times.
    """
    types = arrow_module().types
    return (
        _has(arrow_type, types.is_temporal)
        or (_has(arrow_type, types.is_integer) and _holds(values, np.float16))
        or (_has(arrow_type, types.is_floating) and _holds(values, np.uint64))
    )


def _holds(value: Any, scalar: type) -> bool:
    """Whether `value` contains a NumPy value of the type `scalar`, at any depth."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.type is scalar
    parts = value.values() if isinstance(value, dict) else value
    if not isinstance(value, dict | list | tuple) or SCALARS.issuperset(map(type, parts)):
        return False
    return any(_holds(part, scalar) for part in parts)


def _is_never_inferred(arrow_type: Any) -> bool:
    types = arrow_module().types
    return types.is_map(arrow_type) or types.is_uint64(arrow_type) or _is_in_nanoseconds(arrow_type)


def _is_in_nanoseconds(arrow_type: Any) -> bool:
    return getattr(arrow_type, "unit", None) == "ns"


def _has(arrow_type: Any, test: Callable[[Any], bool]) -> bool:
    """Whether the type, or any type nested in it, passes `test`."""
    return test(arrow_type) or any(
        _has(arrow_type.field(index).type, test) for index in range(arrow_type.num_fields)
    )


def _check_kept(originals: Iterable[Any], arrow_type: Any) -> None:
    """Raise ValueError if `arrow_type` can't hold one of the values unchanged."""
    types, values = arrow_module().types, [value for value in originals if value is not None]
    if types.is_struct(arrow_type):
        if extra := set().union(*values) - {field.name for field in arrow_type}:
            raise ValueError(f"{arrow_type} has no field {min(extra)!r}")
        for field in arrow_type:
            _check_kept((value.get(field.name) for value in values), field.type)
    elif types.is_map(arrow_type):
        maps = (value.items() if isinstance(value, Mapping) else value for value in values)
        _check_kept((item for _, item in chain.from_iterable(maps)), arrow_type.item_type)
    elif arrow_type.num_fields:
        if any(isinstance(value, str | bytes) for value in values):
            raise ValueError(f"text is not a {arrow_type}")
        _check_kept(chain.from_iterable(values), arrow_type.value_type)
    elif types.is_temporal(arrow_type):
        _check_times(values, arrow_type)
    elif types.is_integer(arrow_type) and any(value % 1 for value in values):
        raise ValueError(f"{arrow_type} can't hold a fraction")
    elif types.is_floating(arrow_type) and any(
        type(value) is np.uint64 and int(value) >> 63 for value in values
    ):
        raise ValueError(f"{arrow_type} can't hold so large a uint64")


def _check_times(values: Sequence[Any], arrow_type: Any) -> None:
    """Raise if times would change: Arrow coerces all to the first's kind, and drops nanoseconds."""
    examples = {
        (
            isinstance(value, Number),
            type(value) is datetime.date,
            not getattr(value, "tzinfo", None),
        ): value
        for value in values
    }
    if len(examples) > 1:
        raise ValueError("they mix " + " with ".join(map(repr, examples.values())))
    if any(isinstance(value, datetime.time) and value.tzinfo for value in values):
        raise ValueError(f"{arrow_type} can't hold a time zone")
    if not _is_in_nanoseconds(arrow_type):
        for value in values:
            if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
                raise ValueError(f"{arrow_type} can't hold the nanoseconds of {value!r}")
