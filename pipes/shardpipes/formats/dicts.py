"""Making many dicts that have the same keys."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any


def dicts_of(keys: Sequence[str], batches: Iterable[Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """Yield a dict for each row of the `batches`, which have a column for each of `keys`."""
    return _maker(len(keys))((zip(*columns, strict=True) for columns in batches), *keys)


@cache
def _maker(width: int) -> Callable[..., Iterator[dict[str, Any]]]:
    """Return a function that takes batches of tuples and their `width` keys, and yields dicts.

    A dict literal is three times as fast as `dict(zip())`. The evaluated code contains no text from
    the user.
    """
    keys, values = (", ".join(f"{letter}{n}" for n in range(width)) for letter in "kv")
    pairs = ", ".join(f"k{n}: v{n}" for n in range(width))
    code = f"lambda batches, {keys}: ({{{pairs}}} for rows in batches for [{values}] in rows)"
    return eval(code)  # type: ignore[no-any-return]
