"""Calling users' code from a stage.

An error in that code gets a note that names the stage and the sample. The call stack tells which
stage a stuck thread is in, and tells a pipe that the code iterates that it runs inside another.
"""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import CodeType, FrameType, FunctionType
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

from shardpipes.callstack import is_library_module, module_of, own_frames
from shardpipes.core.graph import walk
from shardpipes.core.places import Place, last_read
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role

F = TypeVar("F", bound=Callable[..., Any])

_NOTE = "raised in the shardpipes stage"
_MOST_PLACES = 4  # in one message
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


def mentions(owner: type | FunctionType) -> set[str]:
    """Return the global and attribute names that a user's function, or a class's methods, use.

    The functions inside those, and the global functions that they call, are searched too.
    """
    members = [owner]
    if isinstance(owner, type):
        members = [member for base in owner.__mro__ for member in vars(base).values()]
    waiting = list(filter(inspect.isfunction, map(_function_of, members)))
    seen, names = set(), set[str]()
    while waiting:
        function = waiting.pop()
        if function not in seen and not is_library_module(str(function.__module__)):
            seen.add(function)
            names.update(used := _names_in(function.__code__))
            waiting += filter(inspect.isfunction, map(function.__globals__.get, used))
    return names


def _function_of(member: Any) -> Any:
    """The function behind a property, a static method or a class method, or else `member`."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def label(stage: str, function: Any) -> str:
    """Return a stage's name with that of the user's function, such as `map(tokenize)`."""
    function = inspect.unwrap(function) if callable(function) else function
    while isinstance(function, partial):
        function = function.func
    return f"{stage}({getattr(function, '__name__', type(function).__name__)})"


def code_of(function: Any) -> str:
    """Return the name by which a user passed `function`, or "..." if it has none."""
    if not (inspect.isfunction(function) or inspect.isbuiltin(function) or type(function) is type):
        return "..."
    is_internal = str(function.__module__).startswith("shardpipes.")
    # The qualified name of a lambda, a method or an inner function is not an identifier.
    return function.__name__ if function.__qualname__.isidentifier() and not is_internal else "..."


def reraise_in_stage(error: Exception, stage: str) -> NoReturn:
    """Raise `error` again, with a note that names the stage, and the sample if that is known.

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
        error.add_note(f"{_NOTE} {stage}{_sample_of(list(own_frames())[1:])}")
    raise error


def activity(innermost: FrameType | None) -> str:
    """Say which stage a thread is in and with which sample, to follow a subject like "worker 0"."""
    frames = list(own_frames(innermost)) if innermost else []
    for number, frame in enumerate(frames):
        if frame.f_code in _CALLERS:
            stage = _stage_of(frame.f_locals)
            doing = f"is in the stage {stage}{_sample_of(frames[number:])}"
            break
        if module_of(frame).startswith("shardpipes.sources.files."):
            places = _places(frames[number:])
            doing = f"is reading files{', after ' * bool(places)}{' or '.join(places)}"
            break
    else:
        doing = "is outside the pipe's functions"
    if innermost is None:
        return doing
    code = innermost.f_code
    return f"{doing}, and is running {code.co_name} ({code.co_filename}:{innermost.f_lineno})"


def _stage_of(variables: Mapping[str, Any]) -> str:
    """Name the stage of a function that has `calls_user_code`, from its variables."""
    if "stage" in variables:  # It is the name, or a function that gives it.
        return str(name() if callable(name := variables["stage"]) else name)
    stages = (variables.get(name) for name in ("before", "self"))
    labels = (
        label(stage.name, getattr(stage, "fn", getattr(stage, "data", None)))
        for stage in stages
        if isinstance(stage, Stage)
    )
    return " or ".join(labels)


def _sample_of(frames: list[FrameType]) -> str:
    """Name the sample that the nearest of `frames` is working on, as the end of a sentence."""
    variables = frames[0].f_locals
    if isinstance(place := variables.get("place"), Place):  # The frame is the source's own.
        return f", after {last}" if (last := place.describe()) else ""
    if "indices" in variables:  # The stage's name has the index.
        return ""
    places, stage = _places(frames), variables.get("self")
    if len(places) == 1 and isinstance(stage, Stage) and _holds_nothing(stage):
        return f", at {places[0]}"
    text = ""
    with suppress(Exception):  # There may be no item, and its repr is a user's code.
        text = f", at the item {reprlib.repr(variables['item'])}"
    return f"{text}{', after reading ' * bool(places)}{' and '.join(places[:_MOST_PLACES])}"


def _places(frames: Iterable[FrameType]) -> list[str]:
    """Return `last_read` of the nearest frame of this library whose iterators lead to a source."""
    own = (frame for frame in frames if module_of(frame).startswith("shardpipes."))
    return next(filter(None, (last_read(frame.f_locals.values()) for frame in own)), [])


def _holds_nothing(stage: Stage) -> bool:
    """Whether the item that `stage` works on was made from the sample that was read last."""
    return not any(
        Role.LOCAL_SHUFFLE in earlier.traits
        or (Role.SHUFFLE in earlier.traits and not earlier.counted)
        or (Behaviour.REGROUPS in earlier.traits and earlier.effect is not Effect.MERGE)
        or earlier.name == "prefetch"
        or (earlier.name == "tokenize" and earlier is not stage)
        or getattr(earlier, "threads", 0)
        for earlier in walk(stage)
    )


@calls_user_code
def call(stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function, and name `stage` in any error that it raises."""
    try:
        return function(*arguments)
    except Exception as error:
        reraise_in_stage(error, stage)
