"""The functions that `.demux()` filters with and `.zip_with_map()` maps with.

`showing/calls.py` recognises them by name, to show those methods in a pipe's repr.
"""

from collections.abc import Callable
from typing import Any


def routed_to(
    classify: Callable[[Any], int | None], branch: int, count: int, drop_none: bool, item: Any
) -> bool:
    """Whether `classify` sends `item` to `branch`, one of the `count` pipes of a demux."""
    chosen = classify(item)
    if not (drop_none if chosen is None else chosen in range(count)):
        raise ValueError(
            f"demux's classifier returned {chosen!r}; it must return 0 to {count - 1}, "
            "or None with drop_none=True"
        )
    return chosen == branch


def looked_up(
    table: Any, key_fn: Callable[[Any], Any], merge_fn: Any, keep_key: bool, item: Any
) -> Any:
    """Pair or merge `item` with its entry in `table`."""
    key = key_fn(item)
    merged = (item, table[key]) if merge_fn is None else merge_fn(item, table[key])
    return (key, merged) if keep_key else merged
