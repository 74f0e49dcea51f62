"""Copying a user's DataPipe, so that the copy shares no buffer with it and has other inputs."""

import copy
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from types import MethodType
from typing import Any

from shardpipes.pipe import Pipe

# Returns the replacement for a pipe.
Swap = Callable[[Any], Any]

_CONTAINERS = (list, tuple, set, dict, deque)
# Nested containers with more members than this in total are taken for data, not buffers, and are
# shared. A container that is itself an attribute is copied whatever its size.
_MAX_NESTED_MEMBERS = 1 << 16


def clone_of(original: Any, swap: Swap) -> Any:
    """Copy a user's DataPipe without calling its `__init__`. See `copy_attributes`."""
    cls: Any = type(original)
    clone: Any = object.__new__(_without_finaliser(cls) if hasattr(cls, "__del__") else cls)
    copy_attributes(original, clone, swap)
    return clone


@lru_cache
def _without_finaliser(cls: type) -> type:
    """Return a subclass whose `__del__` does nothing.

    A copy's `__del__` would close or remove what the original still needs.
    """
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls,), names | {"__del__": lambda self: None})


def copy_attributes(old: Any, new: Any, swap: Swap) -> None:
    """Give `new` the attributes of `old`, with each pipe among them replaced by `swap(pipe)`.

    Lists, tuples, sets, dicts and deques are copied, and methods bound to `old` are bound to `new`.
    All other values are shared.
    """
    copies: dict[int, Any] = {}

    def copied(value: Any, budget: int) -> Any:
        if isinstance(value, Pipe):
            return swap(value)
        if isinstance(value, MethodType) and value.__self__ is old:
            return MethodType(value.__func__, new)
        if not isinstance(value, _CONTAINERS) or (
            budget < _MAX_NESTED_MEMBERS and len(value) >= budget
        ):
            return value
        if id(value) not in copies:
            copies[id(value)] = copy_container(value, budget // max(len(value), 2))
        return copies[id(value)]

    def copy_container(value: Any, budget: int) -> Any:
        members = [*value, *value.values()] if isinstance(value, dict) else value
        needs_copying = (Pipe, MethodType, *(_CONTAINERS if budget else ()))
        if not any(issubclass(cls, needs_copying) for cls in set(map(type, members))):
            return copy.copy(value)
        return _map_container(value, lambda member: copied(member, budget))

    state: Any = object.__getstate__(old)
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    vars(new).update(
        {name: copied(value, _MAX_NESTED_MEMBERS) for name, value in (attributes or {}).items()}
    )
    for name, value in slots.items():
        object.__setattr__(new, name, copied(value, _MAX_NESTED_MEMBERS))


def _map_container(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a container of the same type, with `change` applied to each key and member."""
    if isinstance(value, tuple | set):
        return getattr(value, "_make", type(value))(map(change, value))
    result = copy.copy(value)  # which keeps a default_factory or a maxlen
    result.clear()
    if isinstance(value, dict):
        result.update({change(key): change(member) for key, member in value.items()})
    else:
        result.extend(map(change, value))
    return result
