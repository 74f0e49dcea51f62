"""Copies of a user's DataPipe that share no buffer with it, and have other inputs."""

import copy
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from types import MethodType
from typing import Any

from shardpipes.pipe import Pipe

# Gives what takes a pipe's place.
Swap = Callable[[Any], Any]

_CONTAINERS = (list, tuple, set, dict, deque)
# Nested containers with more members than this between them are data, and not buffers.
_ROOM = 1 << 16


def twin_of(own: Any, swap: Swap) -> Any:
    kind: Any = type(own)
    twin: Any = object.__new__(_without_finaliser(kind) if hasattr(kind, "__del__") else kind)
    copy_attributes(own, twin, swap)
    return twin


@lru_cache
def _without_finaliser(kind: type) -> type:
    """A twin's `__del__` would close or remove what the original still needs."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), names | {"__del__": lambda self: None})


def copy_attributes(old: Any, new: Any, swap: Swap) -> None:
    copies: dict[int, Any] = {}

    def copied(value: Any, room: int) -> Any:
        if isinstance(value, Pipe):
            return swap(value)
        if isinstance(value, MethodType) and value.__self__ is old:
            return MethodType(value.__func__, new)
        if not isinstance(value, _CONTAINERS) or (room < _ROOM and len(value) >= room):
            return value
        if id(value) not in copies:
            copies[id(value)] = container(value, room // max(len(value), 2))
        return copies[id(value)]

    def container(value: Any, room: int) -> Any:
        members = [*value, *value.values()] if isinstance(value, dict) else value
        wanted = (Pipe, MethodType, *(_CONTAINERS if room else ()))
        if not any(issubclass(kind, wanted) for kind in set(map(type, members))):
            return copy.copy(value)
        return _like(value, lambda member: copied(member, room))

    state: Any = object.__getstate__(old)
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    vars(new).update({name: copied(one, _ROOM) for name, one in (attributes or {}).items()})
    for name, one in slots.items():
        object.__setattr__(new, name, copied(one, _ROOM))


def _like(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | set):
        return getattr(value, "_make", type(value))(map(change, value))
    made = copy.copy(value)  # which keeps a default_factory or a maxlen
    made.clear()
    if isinstance(value, dict):
        made.update({change(key): change(member) for key, member in value.items()})
    else:
        made.extend(map(change, value))
    return made
