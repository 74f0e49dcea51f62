"""Takes the dicts or tuples of a batch apart into fields, and names a field in an error.

If the rows of a batch have different keys, these functions raise rather than drop a field.
"""

import copy
import reprlib
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

from shardpipes.errors import DataError

# The keys and indices that lead from a row to one of its fields.
Path = tuple[Any, ...]

# What Python, NumPy and torch raise for values that don't go into one tensor.
UNLIKE_VALUES = (TypeError, ValueError, RuntimeError, AttributeError, OverflowError)
HOW_TO_PAD = (
    "sp.pad_collate pads sequences; pack's pad= fills short packs, and its drop_last=True leaves "
    "them out"
)


def fields_of(rows: Sequence[Any], path: Path) -> dict[Any, Sequence[Any]]:
    """The values of each field, by its key or index. The first row is a dict, tuple or list."""
    first = rows[0]
    try:
        if not isinstance(first, Mapping):
            keys = getattr(first, "_fields", None) or range(len(first))
            return dict(zip(keys, zip(*rows, strict=True), strict=True))
        if len(set(map(len, rows))) > 1:
            check_keys(rows, path)
        return {key: [row[key] for row in rows] for key in first}
    except DataError:
        raise
    except (TypeError, ValueError, LookupError) as error:
        if isinstance(first, Mapping):
            check_keys(rows, path)
        raise field_error(path, rows, f"its rows differ in size ({HOW_TO_PAD})") from error


def rebuilt(first: Any, fields: dict[Any, Any]) -> Any:
    """Put collated fields into the container that torch's `default_collate` would choose."""
    if type(first) is dict:
        return fields
    if not isinstance(first, Mapping):
        return type(first)(*fields.values()) if hasattr(first, "_fields") else [*fields.values()]
    with suppress(TypeError):
        if not isinstance(first, MutableMapping):
            return type(first)(fields)  # type: ignore[call-arg]
        record = copy.copy(first)
        record.update(fields)
        return record
    return fields


def rows_to_columns(names: Sequence[str] | None, rows: Sequence[Any]) -> dict[Any, list[Any]]:
    """Turn dicts, or rows whose fields are called `names`, into a dict of lists."""
    if rows and isinstance(rows[0], Mapping):
        check_keys(rows, (), names)
        return {name: [row[name] for row in rows] for name in names or rows[0]}
    if names is None:
        raise ValueError("rows2columnar needs column_names for rows that are not dicts")
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def check_keys(rows: Sequence[Any], path: Path, wanted: Sequence[Any] | None = None) -> None:
    """Raise unless all rows have the `wanted` keys, or else the same keys."""
    keys = set(wanted or rows[0])
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            cause = f"row {number} has {reprlib.repr(row)} where row 0 has a dict"
            raise field_error(path, (), cause)
        if odd := keys - row.keys() if wanted else keys ^ row.keys():
            key = min(odd, key=repr)
            lacking = 0 if key in row else number
            raise field_error((*path, key), (), f"row {lacking} of the batch lacks that key")


def field_error(path: Path, values: Sequence[Any], cause: object) -> DataError:
    """The error for a field that can't be collated. A `None` among `values` replaces `cause`."""
    if (empty := next((row for row, one in enumerate(values) if one is None), None)) is not None:
        cause = f"it is None in row {empty}"
    return collate_error(
        path,
        f"{str(cause).rstrip('.')}. Make the rows alike in a map, or collate them with a function "
        "of your own",
    )


def collate_error(path: Path, text: object) -> DataError:
    what = f"the field {''.join(f'[{key!r}]' for key in path)}" if path else "the batch"
    return DataError(f"can't collate {what}: {text}.")
