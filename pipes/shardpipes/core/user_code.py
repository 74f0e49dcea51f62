"""Calling users' code: its errors name the stage, and a pipe inside it knows what called it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

from shardpipes.callstack import is_library_module, own_frames
from shardpipes.core.run import Run

F = TypeVar("F", bound=Callable[..., Any])

_NOTE = "raised in the shardpipes stage"
_CALLERS: set[CodeType] = set()


@dataclass(frozen=True, eq=False)
class Host:
    """The stage whose user code is iterating a pipe. Only a stream source gives its `run`."""

    run: Run | None = None
    split_already: str = "none"
    # What each pipe inside the stream has to remember during this pass.
    guests: WeakKeyDictionary[Any, Any] = field(default_factory=WeakKeyDictionary)


def calls_user_code(function: F) -> F:
    """Mark a function for `current_host`, at no cost per call. It may take a `host`."""
    _CALLERS.add(function.__code__)
    return function


def current_host() -> Host | None:
    """The nearest stage among the callers, as in `flatmap(lambda path: sp.read_csv(path))`."""
    for frame in own_frames():
        if frame.f_code in _CALLERS:
            return frame.f_locals["host"] if "host" in frame.f_code.co_varnames else Host()
    return None


def mentions(kind: type) -> set[str]:
    """The names that a class's methods use, and the functions that those call."""
    methods = (one for base in kind.__mro__ for one in vars(base).values())
    waiting, seen, names = list(filter(inspect.isfunction, methods)), set(), set[str]()
    while waiting:
        function = waiting.pop()
        if function not in seen and not is_library_module(str(function.__module__)):
            seen.add(function)
            names.update(used := function.__code__.co_names)
            waiting += filter(inspect.isfunction, map(function.__globals__.get, used))
    return names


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
