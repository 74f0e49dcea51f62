"""Importing pyarrow on first use, and converting its types and values for Python."""

from collections.abc import Callable
from typing import Any

from shardpipes import checks
from shardpipes.errors import DataError, warn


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


def _in_microseconds(arrow_type: Any) -> Any:
    def coarser(leaf: Any) -> Any:
        if getattr(leaf, "unit", None) != "ns":
            return leaf
        if arrow_module().types.is_timestamp(leaf):
            return arrow_module().timestamp("us", leaf.tz)
        return arrow_module().type_for_alias(str(leaf).replace("[ns]", "[us]"))

    return retyped(arrow_type, coarser)


def values_of(name: str, column: Any) -> list[Any]:
    """Return an Arrow column as a list of Python values. `name` is the column's, for messages."""
    try:
        return _values_of(name, column)
    except (ValueError, OverflowError) as error:
        raise DataError(
            f"the column {name!r}, of {column.type}, has a value that Python can't hold: {error}. "
            "Leave it out with columns=, or use .batch(n).columns('arrow')"
        ) from error


def _values_of(name: str, column: Any) -> list[Any]:
    try:
        values: list[Any] = column.to_pylist()
    except ValueError:
        if (coarser := _in_microseconds(column.type)) == column.type:
            raise
        warn(
            f"the column {name!r} has nanoseconds, which Python's own types lack, so rows have it "
            "cut to microseconds. Install pandas to keep them, or use .batch().columns()"
        )
        values = column.cast(coarser, safe=False).to_pylist()
    return values
