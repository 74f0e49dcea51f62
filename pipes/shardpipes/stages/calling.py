"""Calling users' functions: their errors name the stage, and pipes inside them don't split."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_NOTE = "raised in the shardpipes stage"
_CALLERS: set[CodeType] = set()


def calls_user_code(function: F) -> F:
    """Mark a function for `inside_a_pipe`, at no cost per call."""
    _CALLERS.add(function.__code__)
    return function


def inside_a_pipe() -> bool:
    """Whether a running pipe called the caller, as in `flatmap(lambda path: sp.read_csv(path))`."""
    frame: FrameType | None = sys._getframe()
    # A forked worker inherits the frames of the process that started it.
    while frame is not None and frame.f_code.co_name != "_worker_loop":
        if frame.f_code in _CALLERS:
            return True
        frame = frame.f_back
    return False


def label(stage: str, function: Any) -> str:
    function = inspect.unwrap(function) if callable(function) else function
    while isinstance(function, partial):
        function = function.func
    return f"{stage}({getattr(function, '__name__', type(function).__name__)})"


def blame(error: Exception, stage: str) -> NoReturn:
    """Raise `error` again with a note. A StopIteration would pass for the end of the epoch."""
    if isinstance(error, StopIteration):
        raise RuntimeError(
            f"the shardpipes stage {stage} raised StopIteration, which would have cut the epoch "
            "short; catch it in your function, or give next() a default"
        ) from error
    # An error from further up passes through a generator function, which is not to blame.
    if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{_NOTE} {stage}")
    raise error


@calls_user_code
def call(stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        blame(error, stage)
