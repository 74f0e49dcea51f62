"""Keeping an iterator that has raised from looking as if it had reached its end."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any


def guarded(
    items: Iterator[Any], finish: Callable[[], None] | None = None, kept: Any = None
) -> Iterator[Any]:
    """Wrap `items` so that `next()` after an error raises, and does not end the epoch silently.

    `finish` is called if `items` reaches its end. `kept` stays alive until it ends or fails.
    """
    ended = False

    def body(kept: Any) -> Iterator[Any]:
        nonlocal ended
        yield from items
        ended = True
        if finish is not None:
            finish()

    def epilogue() -> Iterator[Any]:
        if not ended:
            raise RuntimeError(
                "this iterator stopped at an earlier error, and the rest of its samples were "
                "not delivered. To skip bad samples, pass on_error='skip' to the stage."
            )
        yield from ()

    return chain(body(kept), epilogue())
