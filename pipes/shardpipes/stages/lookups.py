"""Looking up where an item goes, for demux, and what goes with it, for zip_with_map."""

from collections.abc import Callable
from typing import Any


def routed_to(
    classify: Callable[[Any], int | None], which: int, count: int, drop_none: bool, item: Any
) -> bool:
    chosen = classify(item)
    if not (drop_none if chosen is None else chosen in range(count)):
        raise ValueError(
            f"demux's classifier returned {chosen!r}; it must return 0 to {count - 1}, "
            "or None with drop_none=True"
        )
    return chosen == which


def looked_up(
    table: Any, key_fn: Callable[[Any], Any], merge_fn: Any, keep_key: bool, item: Any
) -> Any:
    key = key_fn(item)
    merged = (item, table[key]) if merge_fn is None else merge_fn(item, table[key])
    return (key, merged) if keep_key else merged
