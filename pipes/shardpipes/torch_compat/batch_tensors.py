"""The one walk over a batch's tensors, which pins them, moves them, and records their stream."""

import copy
import dataclasses
from array import array
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

# For a method's name, what to do with an object that has the method, in place of looking inside it.
Methods: TypeAlias = Mapping[str, Callable[[Any], Any]]

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_PLAIN_CONTAINERS = frozenset({dict, list, tuple})
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def map_tensors(batch: Any, fn: Callable[[torch.Tensor], Any], methods: Methods) -> Any:
    """Return `batch` with `fn` applied to its tensors. A container that changes is copied.

    It looks inside mappings, tuples, lists, dataclasses, and the classes registered with torch's
    pytree. An object that has one of `methods` goes to the function of the first that it has.
    """
    if isinstance(batch, torch.Tensor):
        return fn(batch)
    if type(batch) not in _PLAIN_CONTAINERS:
        for name, handle in methods.items():
            if callable(getattr(batch, name, None)):
                return handle(batch)
    children, rebuilt = _opened(batch)
    if _SCALARS.issuperset(map(type, children)):
        return batch
    mapped = [map_tensors(child, fn, methods) for child in children]
    is_same = all(old is new for old, new in zip(children, mapped, strict=True))
    return batch if is_same else rebuilt(mapped)


def pinned(batch: Any) -> Any:
    """Return `batch` in pinned memory. An object with a `pin_memory` method pins itself."""
    return map_tensors(batch, _pinned_tensor, {"pin_memory": lambda own: own.pin_memory()})


def _pinned_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor


def moved(batch: Any, device: torch.device, sources: list[torch.Tensor] | None = None) -> Any:
    """Return `batch` on `device`. An object with a `to` method moves itself.

    With `sources`, the copies do not block, and the tensors that they read are added to that list.
    """

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if sources is not None:
            sources.append(tensor)
        return tensor.to(device, non_blocking=sources is not None)

    def move_itself(own: Any) -> Any:
        result = own.to(device)
        return own if result is None else result

    return map_tensors(batch, move, {"to": move_itself})


def record_stream(batch: Any, stream: Any) -> None:
    """Keep the GPU memory of a moved batch from being reused before `stream` has read it."""

    def record(tensor: torch.Tensor) -> torch.Tensor:
        for part in _dense_parts(tensor):
            if part.is_cuda:
                part.record_stream(stream)
        return tensor

    def record_within(own: Any) -> Any:
        """Search all attributes too, as the object's `to` may have put tensors anywhere."""
        waiting, seen = [own], {}
        while waiting:
            value = waiting.pop()
            if id(value) in seen or type(value) in _SCALARS or isinstance(value, type | ModuleType):
                continue
            seen[id(value)] = value
            if isinstance(value, torch.Tensor):
                record(value)
            elif hasattr(type(value), "record_stream"):
                value.record_stream(stream)
            else:
                waiting += (*_opened(value)[0], *_attributes(value))
        return own

    map_tensors(batch, record, {"to": record_within})


def _attributes(value: Any) -> list[Any]:
    """Return the values in an object's `__dict__` and `__slots__`."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return [attribute for part in parts if isinstance(part, dict) for attribute in part.values()]


def _dense_parts(tensor: Any) -> list[torch.Tensor]:
    """Return the ordinary tensors that hold the memory of `tensor`. Only they record a stream."""
    if hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as a jagged nested tensor
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for one in inner if torch.is_tensor(one) for part in _dense_parts(one)]
    if tensor.layout in _SPARSE_PARTS:
        return [getattr(tensor, name)() for name in _SPARSE_PARTS[tensor.layout]]
    if tensor.is_nested or tensor.is_quantized:
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return [whole.set_(tensor.untyped_storage())]
    return [tensor]


def _opened(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Return the children of `value`, and a function that makes its like from new children."""
    kind = type(value)
    if kind is dict:
        return [*value.values()], lambda new: dict(zip(value, new, strict=True))
    if kind is list or isinstance(value, tuple):
        return [*value], getattr(kind, "_make", kind)
    if kind in _SCALARS or isinstance(value, bytearray | array | type):
        return [], kind
    if isinstance(value, MutableMapping):
        return [*value.values()], lambda new: _with_items(value, [*value], new)
    if isinstance(value, MutableSequence):
        return [*value], lambda new: _with_items(value, [*range(len(value))], new)
    if isinstance(value, Mapping):
        return [*value.values()], lambda new: _like(kind, dict(zip(value, new, strict=True)))
    children, spec = tree_flatten(value, is_leaf=lambda child: child is not value)
    if not spec.is_leaf():
        return children, lambda new: tree_unflatten(new, spec)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return [getattr(value, name) for name in names], lambda new: _with_fields(value, names, new)
    return [], kind


def _with_items(container: Any, keys: list[Any], values: list[Any]) -> Any:
    """Return a copy of a mutable mapping or sequence, with these values."""
    clone = copy.copy(container)
    replaced = {id(container[key]): value for key, value in zip(keys, values, strict=True)}
    attributes = getattr(clone, "__dict__", {})
    for name, attribute in attributes.items():
        # An attribute may be one of the items, or the store that the original still needs.
        own = attribute.copy() if isinstance(attribute, dict | list) else attribute
        attributes[name] = replaced.get(id(attribute), own)
    for key, value in zip(keys, values, strict=True):
        clone[key] = value
    return clone


def _like(kind: type, items: dict[Any, Any]) -> Any:
    """Return a read-only mapping of this class, or `items` if its constructor takes no dict."""
    with suppress(TypeError):
        return kind(items)
    return items


def _with_fields(instance: Any, names: list[str], values: list[Any]) -> Any:
    """Return a copy of a dataclass, even a frozen one, without running its `__post_init__`."""
    clone = copy.copy(instance)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(clone, name, value)
    return clone
