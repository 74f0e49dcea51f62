"""Telling a pipe that a user's function iterates which orders the pipe around it must keep.

A resume calls such a function again, and skips the outputs that were delivered. So if a run began
under an earlier format, the pipes inside its functions must keep that format's orders too.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, TypeVar

from shardpipes.core.cursor import Cursor
from shardpipes.core.run import FORMAT, Run

T = TypeVar("T")

# The run that is making an item in this thread. It is set only if that run keeps older orders.
_outer: ContextVar[Run | None] = ContextVar("outer run", default=None)


def handing_down(run: Run, open_cursor: Callable[[], Cursor]) -> Cursor:
    """Return `open_cursor()`, in whose functions `inheriting` finds `run`."""
    if run.order_format == FORMAT and not _fixes_orders(run):
        return open_cursor()
    cursor = _within(run, open_cursor)
    # The `StopIteration` at the end of the items also ends the `map`.
    return replace(cursor, items=map(partial(_within, run, next), repeat(cursor.items)))


def for_thread(function: Callable[..., T]) -> Callable[..., T]:
    """Return `function`, to be called in another thread with the outer run of this one."""
    return function if (run := _outer.get()) is None else partial(_within, run, function)


def inheriting(run: Run, outer: Run | None = None) -> Run:
    """Return an inner pipe's `run` with the orders of `outer`, or of the run that is calling."""
    if (outer := outer or _outer.get()) is None:
        return run
    return replace(run, order_format=outer.order_format).needing(fixed_orders=_fixes_orders(outer))


def _fixes_orders(run: Run) -> bool:
    return run.needs.fixed_streams or run.needs.fixed_orders


def _within(run: Run, function: Callable[..., T], *arguments: Any) -> T:
    token = _outer.set(run)
    try:
        return function(*arguments)
    finally:
        _outer.reset(token)
