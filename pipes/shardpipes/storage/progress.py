"""A progress bar for listing and counting, which appears only on a terminal, after a while."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
U = TypeVar("U")

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2


class _Bar:
    """Is drawn by a thread of its own, so that it also moves during one long call."""

    def __init__(self, title: str, unit: str, total: int | None) -> None:
        self.done, self._has_ended = 0, threading.Event()
        self._thread = threading.Thread(
            target=self._draw, args=(title, unit, total), name="shardpipes", daemon=True
        )
        self._thread.start()

    def _draw(self, title: str, unit: str, total: int | None) -> None:
        if self._has_ended.wait(QUIET_SECONDS):
            return
        style = {"unit": unit, "unit_scale": unit == "B", "leave": False, "miniters": 0}
        with tqdm(desc=title, total=total, initial=self.done, **style) as bar:
            while not self._has_ended.wait(_REDRAW_SECONDS):
                bar.update(self.done - bar.n)

    def close(self) -> None:
        self._has_ended.set()
        self._thread.join()


_bars: dict[int, _Bar] = {}  # by process, as a forked child has no thread to draw its parent's


@contextmanager
def showing(title: str, unit: str, total: int | None = None) -> Iterator[None]:
    """Show the progress of the block. Inside another such block, it adds to that one's bar."""
    if os.getpid() in _bars or not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
        yield
        return
    _bars[os.getpid()] = bar = _Bar(title, unit, total)
    try:
        yield
    finally:
        _bars.pop(os.getpid(), None)
        bar.close()


def advance(count: int = 1) -> None:
    """Add to the bar, if there is one. Any thread may call this."""
    if _bars and (bar := _bars.get(os.getpid())):
        bar.done += count


def counted(function: Callable[[T], U]) -> Callable[[T], U]:
    """Return `function`, with each call advancing the bar by one."""

    def call(argument: T) -> U:
        result = function(argument)
        advance()
        return result

    return call
