"""Calling users' code from a stage.

An error in that code gets a note that names the stage. A pipe that the code iterates can find out,
from the call stack, that it runs inside another pipe.
"""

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
class CallingStage:
    """What a pipe knows about the stage whose user code is iterating it."""

    # The stage's run and its `Source.split_already`. Only a stream source sets them.
    run: Run | None = None
    split_already: str = "none"
    # The epoch clock of each pipe that the stream iterates during this pass, by its runtime.
    inner_clocks: WeakKeyDictionary[Any, Any] = field(default_factory=WeakKeyDictionary)


def calls_user_code(function: F) -> F:
    """Mark a function that calls users' code, so that `calling_stage` finds it on the stack.

    This costs nothing per call. If the function has a variable named `caller`, `calling_stage`
    returns its value.
    """
    _CALLERS.add(function.__code__)
    return function


def calling_stage() -> CallingStage | None:
    """Return the nearest stage on the call stack that is running users' code, if there is one.

    The inner pipe of `flatmap(lambda path: sp.read_csv(path))` has one, for example.
    """
    for frame in own_frames():
        if frame.f_code in _CALLERS:
            return (
                frame.f_locals["caller"] if "caller" in frame.f_code.co_varnames else CallingStage()
            )
    return None


def mentions(cls: type) -> set[str]:
    """Return the global and attribute names that a user's class uses in its methods.

    The global functions that those methods call are searched too.
    """
    methods = (member for base in cls.__mro__ for member in vars(base).values())
    waiting, seen, names = list(filter(inspect.isfunction, methods)), set(), set[str]()
    while waiting:
        function = waiting.pop()
        if function not in seen and not is_library_module(str(function.__module__)):
            seen.add(function)
            names.update(used := function.__code__.co_names)
            waiting += filter(inspect.isfunction, map(function.__globals__.get, used))
    return names


def label(stage: str, function: Any) -> str:
    """Return a stage's name with that of the user's function, such as `map(tokenize)`."""
    function = inspect.unwrap(function) if callable(function) else function
    while isinstance(function, partial):
        function = function.func
    return f"{stage}({getattr(function, '__name__', type(function).__name__)})"


def reraise_in_stage(error: Exception, stage: str) -> NoReturn:
    """Raise `error` again, with a note that names the stage.

    A `StopIteration` becomes a `RuntimeError`, as it would look like the end of the epoch.
    """
    if isinstance(error, StopIteration):
        raise RuntimeError(
            f"the shardpipes stage {stage} raised StopIteration, which would have cut the epoch "
            "short; catch it in your function, or give next() a default"
        ) from error
    # An earlier stage's error may pass through a user's generator function. It keeps its first
    # note.
    if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{_NOTE} {stage}")
    raise error


@calls_user_code
def call(stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function, and name `stage` in any error that it raises."""
    try:
        return function(*arguments)
    except Exception as error:
        reraise_in_stage(error, stage)
