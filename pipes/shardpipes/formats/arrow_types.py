"""Finding one schema for Parquet or Arrow files whose writers chose different types."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from shardpipes.core.arrow import arrow_module, retyped
from shardpipes.errors import DataError


def _replacing(arrow_type: Any, names: Mapping[str, str]) -> Any:
    """Return `arrow_type` with its leaf types replaced, by their names in `names`."""
    arrow = arrow_module()
    return retyped(
        arrow_type,
        lambda leaf: arrow.type_for_alias(names[str(leaf)]) if str(leaf) in names else leaf,
    )


def plain(arrow_type: Any) -> Any:
    """Return the type without dictionary encoding, and without string or binary views.

    Every slice of a table would carry a whole dictionary, and Arrow can't `take` from views.
    """
    return _replacing(
        retyped(arrow_type, _unwrapped), {"string_view": "string", "binary_view": "binary"}
    )


def _unwrapped(leaf: Any) -> Any:
    """Return the view type that an extension type such as JSON wraps, or else `leaf` itself."""
    storage = getattr(leaf, "storage_type", None)
    return storage if str(storage) in ("string_view", "binary_view") else leaf


def storable(arrow_type: Any) -> Any:
    """Return the `plain` type, with other libraries' extension types replaced by their storage.

    pyarrow knows such a type, as `Array2D` of `datasets`, only while its library is imported.
    """

    def stored(leaf: Any) -> Any:
        is_foreign = not getattr(leaf, "extension_name", "arrow.").startswith("arrow.")
        return storable(leaf.storage_type) if is_foreign else leaf

    if arrow_module().types.is_run_end_encoded(arrow_type):
        return storable(arrow_type.value_type)
    return plain(retyped(arrow_type, stored))


def with_large_offsets(arrow_type: Any) -> Any:
    """Return the type with 64-bit string and binary offsets, for columns of 2 GiB or more."""
    return _replacing(arrow_type, {"string": "large_string", "binary": "large_binary"})


def same_names(schemas: Sequence[tuple[Any, Any]], keys: Sequence[str] = ()) -> list[str]:
    """Return the column names and partition `keys`, or raise if the files' columns differ.

    `schemas` pairs each distinct schema with a file that has it.
    """
    names: list[str] = schemas[0][0].names
    for schema, file in schemas:
        if {*schema.names, *keys} != {*names, *keys}:
            raise _columns_error(file, schema.names, names)
    return names + [key for key in keys if key not in names]


def _columns_error(file: Any, has: Sequence[str], wanted: Sequence[str]) -> DataError:
    return DataError(
        f"{file} has the columns {has}, not {list(wanted)}; "
        "pass columns= with names that all the files have"
    )


def common_schema(fields_of: Sequence[tuple[list[Any], Any]], names: Sequence[str]) -> Any:
    """Return a schema of the columns `names`, with types that fit every file.

    `fields_of` pairs lists of fields, whose types are `plain`, with a file that has them.
    """
    types: dict[str, list[tuple[Any, Any]]] = {name: [] for name in names}
    for fields, file in fields_of:
        file_types = {field.name: field.type for field in fields}
        if not file_types.keys() >= types.keys():
            raise _columns_error(file, list(file_types), names)
        counts = Counter(field.name for field in fields)
        if twice := [name for name in names if counts[name] > 1]:
            raise DataError(f"{file} has the column {twice[0]!r} twice; omit it with columns=")
        for name, seen in types.items():
            seen.append((file_types[name], file))
    return arrow_module().schema([(name, common_type(name, types[name])) for name in names])


def common_type(name: str, types: Sequence[tuple[Any, Any]]) -> Any:
    """Return a type that can hold the column `name` of every file.

    `types` pairs each `plain` type of the column with a file that has it.
    """
    (common, first_file), *others = types
    for arrow_type, file in others:
        if (both := common if arrow_type == common else _holding_both(common, arrow_type)) is None:
            raise DataError(
                f"the column types don't agree: {name!r} is {arrow_type} in {file}, but "
                f"{common} in the files before it, such as {first_file}. Leave it out "
                "with columns=, or read those files separately"
            )
        common = both
    return common


def _holding_both(*types: Any) -> Any:
    """Return a type that both types can be cast to, or None if there is none."""
    arrow = arrow_module()
    try:
        both = _unified(types)
        # Arrow would round decimals to floats, and not call that a loss.
        _unified([retyped(arrow_type, _with_decimals_apart) for arrow_type in types])
        for arrow_type in types:  # Arrow may unify to a type that it refuses to cast to
            arrow.nulls(1, arrow_type).cast(both)
    except arrow.ArrowException:
        return None
    return both


def _unified(types: Sequence[Any]) -> Any:
    arrow = arrow_module()
    schemas = [arrow.schema([("", arrow_type)]) for arrow_type in types]
    return arrow.unify_schemas(schemas, promote_options="permissive").types[0]


def _with_decimals_apart(leaf: Any) -> Any:
    """Return a stand-in type, such that a decimal unifies with an integer but not with a float."""
    arrow = arrow_module()
    if arrow.types.is_decimal(leaf):
        return arrow.bool_()
    return arrow.null() if arrow.types.is_integer(leaf) else leaf


def conformed(table: Any, schema: Any, file: Any) -> Any:
    """Return `table` with the columns of `schema`, in that order and with those types."""
    if table.schema.equals(schema):
        return table
    arrow, columns = arrow_module(), []
    for field in schema:
        try:
            columns.append(table[field.name].cast(field.type))
        except arrow.ArrowException as error:
            raise DataError(
                f"{file}: the column {field.name!r} does not fit {field.type}, the type that "
                f"the files have in common: {error}"
            ) from None
    return arrow.Table.from_arrays(columns, schema=schema)
