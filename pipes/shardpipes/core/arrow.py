"""Importing pyarrow on first use, and converting its types and values for Python."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from shardpipes import checks
from shardpipes.errors import DataError


@cache
def arrow_module(name: str = "") -> Any:
    """Import `pyarrow` or its submodule `name`. If it is missing, say which extra to install."""
    return checks.optional_module(f"pyarrow.{name}" if name else "pyarrow", "parquet")


def retyped(arrow_type: Any, leaf: Callable[[Any], Any]) -> Any:
    """Return `arrow_type` with `leaf` applied to each type in it that is not nested.

    Dictionary encoding and metadata are dropped.
    """
    arrow = arrow_module()
    types = arrow.types
    if types.is_dictionary(arrow_type):
        return retyped(arrow_type.value_type, leaf)
    if types.is_struct(arrow_type):
        return arrow.struct([(field.name, retyped(field.type, leaf)) for field in arrow_type])
    if types.is_map(arrow_type):
        return arrow.map_(retyped(arrow_type.key_type, leaf), retyped(arrow_type.item_type, leaf))
    if types.is_fixed_size_list(arrow_type):
        return arrow.list_(retyped(arrow_type.value_type, leaf), arrow_type.list_size)
    if types.is_list(arrow_type) or types.is_large_list(arrow_type):
        make = arrow.list_ if types.is_list(arrow_type) else arrow.large_list
        return make(retyped(arrow_type.value_type, leaf))
    return leaf(arrow_type)


@cache
def number_dtypes() -> dict[int, np.dtype[Any]]:
    """Return the NumPy dtypes of the common Arrow number types.

    The keys are the types' ids, because hashing a type costs more than copying a column.
    """
    names = ("int8", "int16", "int32", "int64", "uint8", "float32", "float64")
    return {arrow_module().type_for_alias(name).id: np.dtype(name) for name in names}


def values_of(name: str, column: Any) -> list[Any]:
    """Return an Arrow column as a list of Python values. `name` is the column's, for messages."""
    # NumPy makes Python's numbers faster than Arrow does.
    is_numeric = column.type.id in number_dtypes() and not column.null_count
    try:
        values: list[Any] = column.to_numpy().tolist() if is_numeric else column.to_pylist()
    except (ValueError, OverflowError) as error:
        what, remedy = f"a value that Python can't hold: {error}", "Leave"
        if isinstance(error, ValueError) and "[ns" in str(column.type):
            what, remedy = "nanoseconds, which Python's own types lack", "Install pandas, leave"
        raise DataError(
            f"the column {name!r}, of {column.type}, has {what}. {remedy} it out with columns=, "
            "or use .batch(n).columns('arrow')"
        ) from error
    return values
