"""Using the process group's store, which may be gone at any time."""

import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from shardpipes.torch_compat.torch_internals import default_store

T = TypeVar("T")

_stores: "weakref.WeakKeyDictionary[Any, Store]" = weakref.WeakKeyDictionary()


class StoreGone(RuntimeError):
    """The process group was destroyed, its store's process has exited, or this is a fork."""


class Store:
    """Has the methods of torch's `Store`, but raises `StoreGone` where that can't be used.

    `get_store` returns torch's store, or None. That is not kept here, as it would then outlive its
    process group, and block its port for the next one.
    """

    def __init__(self, get_store: Callable[[], Any]) -> None:
        self._get_store, self._pid, self._has_failed = get_store, os.getpid(), False
        self._locals: dict[type, Any] = {}

    @classmethod
    def current(cls) -> "Store":
        """The store of the default process group."""
        if (group := dist.group.WORLD) not in _stores:
            _stores[group] = cls(partial(_store_of, weakref.ref(group)))
        return _stores[group]

    def local(self, kind: Callable[[], T]) -> T:
        """This process's one instance of the class `kind`, for as long as the store lasts."""
        assert isinstance(kind, type)
        if kind not in self._locals:
            self._locals[kind] = kind()
        instance: T = self._locals[kind]
        return instance

    @property
    def is_gone(self) -> bool:
        return self._has_failed or os.getpid() != self._pid or self._get_store() is None

    def peek(self, key: str) -> bytes | None:
        """The value of `key`, or None if it is not set. Unlike `get`, this does not wait."""
        value: bytes = self.compare_set(key, "?", "?")
        return None if value == b"?" else value

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                return getattr(self._reached(), name)(*arguments)
            except dist.DistError as error:
                self._has_failed = True  # torch logs a stack trace for each failure.
                raise StoreGone(f"the process group's store can't be reached: {error}") from error

        vars(self)[name] = call
        return call

    def _reached(self) -> Any:
        if self._has_failed or os.getpid() != self._pid or (store := self._get_store()) is None:
            raise StoreGone("the process group's store can't be reached")
        return store


def _store_of(group: "weakref.ref[Any]") -> Any:
    """The default process group's store, or None unless `group` is still that group."""
    current = dist.group.WORLD
    try:
        return default_store() if current is not None and current is group() else None
    except ValueError:  # Another thread has just destroyed the group.
        return None
