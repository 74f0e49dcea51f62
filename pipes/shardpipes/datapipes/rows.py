"""The functions that reshape one item (a tuple, a list or a dict), such as `drop`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from shardpipes.errors import warn


def _as_list(indices: Any) -> list[Any]:
    return indices if isinstance(indices, list) else [indices]


def _chosen(method: str, item: Any, indices: list[Any]) -> set[Any]:
    """Return the keys or non-negative indices of `item` that `indices` names, warning of others."""
    if isinstance(item, Mapping):
        chosen = set(filter(item.__contains__, indices))
    elif isinstance(item, list | tuple):
        valid = range(-len(item), len(item))
        chosen = {index % len(item) for index in indices if index in valid}
    else:
        raise TypeError(f"{method} takes tuples, lists or dicts, not a {type(item).__name__}")
    if len(chosen) < len(set(indices)):
        warn(
            f"{method} was given {indices}, but an item does not have all of those indices or keys"
        )
    return chosen


def _keeping(item: Any, chosen: set[Any], kept: bool) -> Any:
    """Return only the chosen fields of `item`, or if `kept` is false, only the others."""
    if isinstance(item, Mapping):
        return {key: value for key, value in item.items() if (key in chosen) == kept}
    return _as_type_of(
        item, [value for index, value in enumerate(item) if (index in chosen) == kept]
    )


def _as_type_of(item: Any, values: list[Any]) -> Any:
    return tuple(values) if isinstance(item, tuple) else values


def drop(indices: Any, item: Any) -> Any:
    return _keeping(item, _chosen("drop", item, _as_list(indices)), False)


def sliced(index: Any, stop: int | None, step: int | None, item: Any) -> Any:
    if isinstance(item, list | tuple) and not isinstance(index, list):
        return item[index:stop:step]
    if isinstance(item, Mapping) and (stop, step) != (None, None):
        raise TypeError("slice can't take stop= or step= for a dict; give it a list of its keys")
    return _keeping(item, _chosen("slice", item, _as_list(index)), True)


def flatten(indices: Any, item: Any) -> Any:
    chosen = _chosen("flatten", item, [] if indices is None else _as_list(indices))
    if not isinstance(item, Mapping):
        values: list[Any] = []
        for index, value in enumerate(item):
            unnests = (indices is None or index in chosen) and isinstance(value, list | tuple)
            values += value if unnests else [value]
        return _as_type_of(item, values)
    flat: dict[Any, Any] = {}
    for key, value in item.items():
        unnests = (indices is None or key in chosen) and isinstance(value, Mapping)
        if unnests and (clashes := [name for name in value if name in flat or name in item]):
            warn(f"flatten leaves {key!r} as it is, as the item has the key {clashes[0]!r} already")
            unnests = False
        flat |= value if unnests else {key: value}
    return flat


def add_index(name: str, numbered: tuple[int, Any]) -> dict[Any, Any]:
    index, row = numbered
    if not isinstance(row, Mapping):
        raise NotImplementedError(
            f"add_index takes dicts, not a {type(row).__name__}; use .enumerate()"
        )
    return {**row, name: index}


def rows2columnar(names: Sequence[str] | None, batch: Any) -> dict[Any, list[Any]]:
    """Turn rows into a dict of lists. A row that lacks a key adds nothing to that column."""
    columns: dict[Any, list[Any]] = defaultdict(list)
    for row in batch:
        if isinstance(row, Mapping):
            pairs: Any = row.items() if names is None else ((name, row[name]) for name in names)
        elif names is None or len(names) < len(row):
            raise ValueError(f"rows2columnar needs column_names for each of {len(row)} values")
        else:
            pairs = zip(names, row, strict=False)
        for name, value in pairs:
            columns[name].append(value)
    return columns
