"""Argument checks whose errors give the value and the remedy."""

import importlib
import math
import operator
import reprlib
from collections.abc import Collection
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")


def integer(name: str, value: Any, minimum: int | None = 1) -> int:
    """Return `value` as an int of at least `minimum`."""
    wanted = "an integer" if minimum is None else f"an integer of at least {minimum}"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be {wanted}, not {number}")
    return number


def optional_integer(name: str, value: Any, minimum: int | None = 1) -> int | None:
    return None if value is None else integer(name, value, minimum)


def number(name: str, value: Any, minimum: float = 0) -> float:
    """Return `value` as an int if it is one, and else as a finite float, of at least `minimum`."""
    message = f"{name} must be a finite number of at least {minimum}, not {reprlib.repr(value)}"
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(message)
    if not minimum <= float(value) < math.inf:
        raise ValueError(message)
    try:
        return operator.index(value)
    except TypeError:
        return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def choice(name: str, value: T, options: Collection[Any]) -> T:
    if value not in tuple(options):
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {listed}, not {reprlib.repr(value)}")
    return value


def function(name: str, value: T) -> T:
    if not callable(value):
        raise TypeError(
            f"{name} must be callable, not {reprlib.repr(value)}; "
            "pass the function itself, not its result"
        )
    return value


def optional_module(module: str, extra: str) -> ModuleType:
    """Import an optional dependency. If it is missing, name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, which comes with the extra shardpipes[{extra}]"
        ) from error


def weights(values: Any) -> tuple[float, ...]:
    """Return `values` as floats, which must be finite, not negative and not all zero."""
    try:
        numbers = tuple(map(float, values))
    except (TypeError, ValueError):
        numbers = ()
    if not (any(numbers) and all(0 <= number < math.inf for number in numbers)):
        raise ValueError(
            f"weights must be numbers of at least 0, not all 0; got {reprlib.repr(values)}"
        )
    return numbers
