"""Finding the objects, such as pipes, that a user's data set holds."""

import dis
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from gc import get_referents
from itertools import chain, islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from shardpipes.callstack import is_library_module

# A data set may hold millions of rows, so the search has these limits.
_MOST_OBJECTS = 10_000
_MOST_MEMBERS = 1_000  # of one list or dict
_DEPTH = 6
_CONTAINERS: list[tuple[type, Callable[[Any], Iterable[Any]]]] = [
    (list, list.__iter__),
    (tuple, tuple.__iter__),
    (dict, dict.values),
    (deque, deque.__iter__),
]


def held_by(*owners: Any) -> Iterator[Any]:
    """Yield `owners`, and what their attributes, lists, dicts and closures hold, nearest first.

    It does not look inside a pipe, and calls no user's code.
    """
    waiting, seen = deque((owner, 0) for owner in owners), set(map(id, owners))
    while waiting:
        value, depth = waiting.popleft()
        yield value
        if depth == _DEPTH or len(seen) >= _MOST_OBJECTS:
            continue
        for member in list(_members(value)):
            if id(member) not in seen and type(member) not in (int, float, str, bytes):
                seen.add(id(member))
                waiting.append((member, depth + 1))


def named_by(kind: type) -> list[Any]:
    """The globals, class attributes and enclosing variables that a class's `__iter__` names."""
    method = getattr(kind, "__iter__", None)
    if type(method) is not FunctionType or is_library_module(str(method.__module__)):
        return []
    # `self.pipe` does not name a global `pipe`, which may be the data of another loader.
    read = [op.argval for op in dis.get_instructions(method) if op.opname == "LOAD_GLOBAL"]
    scopes: list[tuple[Any, Iterable[str]]] = [(method.__globals__, read)]
    scopes += [(vars(base), method.__code__.co_names) for base in kind.__mro__]
    return [method, *(scope[name] for scope, names in scopes for name in names if name in scope)]


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's `__dict__`, which its `__getattr__` can't supply, or an empty dict."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _members(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        return value.__closure__ or ()
    if kind in (CellType, MethodType, partial):
        return get_referents(value)
    if issubclass(kind, type | ModuleType):
        return ()
    attributes = attributes_of(value)
    if "_runtime" in attributes:
        return ()
    # A subclass, such as a named tuple, is read with the methods of its base, which are no user's.
    contents = (read(value) for base, read in _CONTAINERS if issubclass(kind, base))
    return chain(attributes.values(), islice(next(contents, ()), _MOST_MEMBERS))
