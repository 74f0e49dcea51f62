"""Converting samples to Arrow tables of one schema, without losing a value or a field.

Throughout, `stated` is the `schema=` that the user gave, or a type from it, or None.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch

from shardpipes.core.arrow import arrow_module
from shardpipes.writing.batches import Batch, is_arrow_column
from shardpipes.writing.conversion import SCALARS, array_of
from shardpipes.writing.values import UnwritableSample, as_array, fields_of

_DAYS = np.dtype("datetime64[D]")
_REMEDY = (
    "All shards have one schema, which comes from the first samples. Make the samples alike in a "
    "map, or give sp.write a schema="
)
_CONVERT = (
    "Convert them in a map to one type that Arrow has, such as an image to bytes; a map type, "
    "uint64 or nanoseconds need a schema="
)


def detached(value: Any) -> Any:
    """Return a copy of `value` that Arrow accepts, and that is safe if a buffer is reused."""
    if isinstance(value, Mapping):
        if SCALARS.issuperset(map(type, value.values())):
            return dict(value)
        return {name: detached(child) for name, child in value.items()}
    if isinstance(value, list | tuple | set):
        parts = value if SCALARS.issuperset(map(type, value)) else map(detached, value)
        return tuple(parts) if isinstance(value, tuple) else list(parts)  # a map's pairs are tuples
    if not isinstance(value, np.ndarray | torch.Tensor | np.datetime64):
        return bytes(value) if isinstance(value, bytearray | memoryview) else value
    array = as_array(value)
    if array.ndim > 1 or array.dtype.hasobject:
        return list(map(detached, array))
    # Arrow would end a string at its first NUL, and takes datetime64[D] only in a top-level array.
    if array.size and (array.dtype.kind in "SU" or array.dtype == _DAYS):
        return array.tolist()
    return array.astype(array.dtype.newbyteorder("="))[()]


def table_of(rows: Sequence[Mapping[str, Any]], stated: Any) -> Any:
    """Return the rows as a table. `from_pylist` would drop fields that the first row lacks."""
    names = fields_of(dict.fromkeys(chain.from_iterable(rows)))
    columns = {name: [row.get(name) for row in rows] for name in names}
    return _table(columns, array_of, stated)


def table_of_batch(batch: Batch, stated: Any) -> Any:
    """Copy a batch into a table, with the same types as `table_of` would give its rows."""
    return _table(batch.columns, _column, stated, batch.schema)


def _table(
    columns: Mapping[str, Any], convert: Callable[[Any, Any], Any], stated: Any, schema: Any = None
) -> Any:
    arrays, stated_types = {}, {field.name: field.type for field in stated or ()}
    for name, values in columns.items():
        with _as_unwritable(f"the values of the field {name!r} can't be one column", _CONVERT):
            arrays[name] = convert(values, stated_types.get(name))
    return arrow_module().table(arrays, schema=schema)


def _column(values: Any, stated: Any = None) -> Any:
    arrow = arrow_module()
    if is_arrow_column(values):  # copy it, since it may share a NumPy array's memory
        chunks = [arrow.concat_arrays([chunk]) for chunk in getattr(values, "chunks", [values])]
        return chunks[0] if len(chunks) == 1 else arrow.chunked_array(chunks, values.type)
    if isinstance(values, Mapping):
        return arrow.StructArray.from_arrays(list(map(_column, values.values())), list(values))
    if isinstance(values, list | tuple):
        return array_of(detached(values), stated)
    if (array := as_array(values)).ndim == 1:
        return arrow.array(array.copy()) if array.dtype == _DAYS else array_of(detached(array))
    rows, width, *inner = array.shape
    flat = _column(array.reshape(rows * width, *inner))
    return arrow.ListArray.from_arrays(np.arange(rows + 1) * width, flat)


def common_schema(tables: Sequence[Any]) -> Any:
    with _as_unwritable("their types don't agree"):
        schemas = [table.schema for table in tables]
        return arrow_module().unify_schemas(schemas, promote_options="permissive")


def fitted(table: Any, schema: Any, *, stated: bool) -> Any:
    """Cast `table` to `schema`. A type may be narrowed only if the user `stated` the schema."""
    if table.schema == schema:
        return table
    arrow = arrow_module()
    if extra := set(table.column_names) - set(schema.names):
        raise UnwritableSample(
            f"the field {min(extra)!r} is not among the columns {schema.names}. {_REMEDY}"
        )
    columns = [
        _cast(table[field.name], field, stated)
        if field.name in table.column_names
        else arrow.nulls(len(table), field.type)
        for field in schema
    ]
    return arrow.Table.from_arrays(columns, schema=schema)


def _cast(column: Any, field: Any, stated: bool) -> Any:
    if column.type == field.type:
        return column
    cause = f"the field {field.name!r} has the type {column.type}, and its column {field.type}"
    with _as_unwritable(cause):
        if stated:
            fits = _keeps_fields(column.type, field.type)
        else:
            both = [
                arrow_module().schema([variant])
                for variant in (field, field.with_type(column.type))
            ]
            wider = arrow_module().unify_schemas(both, promote_options="permissive")
            fits = wider.types == [field.type]
        if fits:
            return column.cast(field.type)
    raise UnwritableSample(f"{cause}. {_REMEDY}")


def _keeps_fields(source: Any, target: Any) -> bool:
    """Whether a cast keeps every struct field. Arrow drops those that the target type lacks."""
    types = arrow_module().types
    if types.is_struct(source) and types.is_struct(target):
        kept = {field.name: field.type for field in target}
        return all(
            field.name in kept and _keeps_fields(field.type, kept[field.name]) for field in source
        )
    if hasattr(source, "value_type") and hasattr(target, "value_type"):
        return _keeps_fields(source.value_type, target.value_type)
    return True


@contextmanager
def _as_unwritable(cause: str, remedy: str = _REMEDY) -> Iterator[None]:
    """Turn a conversion error into an `UnwritableSample` with this cause and remedy."""
    try:
        yield
    except (arrow_module().ArrowException, OverflowError, TypeError, ValueError) as error:
        raise UnwritableSample(f"{cause} ({error}). {remedy}") from error
