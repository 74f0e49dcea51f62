"""Importing a module when it is first used, so that a program pays only for what it needs.

Type checkers must still see the module, so the pattern is:

    if TYPE_CHECKING:
        import urllib3
    else:
        urllib3 = late.Module("urllib3")
"""

import atexit
import importlib
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from types import ModuleType
from typing import Any

# filelock and logging, which it imports, take locks before a fork, and imports may need those.
# The fork hooks that are registered last run first, so theirs have to be registered before ours.
import filelock  # noqa: F401

# Held across a fork, so that no child inherits a half-imported module.
_lock = threading.RLock()
_for_workers: set[str] = set()


def importing() -> AbstractContextManager[Any]:
    """Return the lock under which a thread may import a module."""
    return _lock


def load(name: str) -> ModuleType:
    with _lock:
        return importlib.import_module(name)


def before_workers(*names: str) -> None:
    """Have the next fork import these modules first, or each worker would in every epoch.

    A module that is not installed is left out, so that its first use reports it.
    """
    _for_workers.update(names)


class Module:
    """A stand-in for a module, which imports it when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._module: ModuleType | None = None

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # doctest and inspect ask every object for such names
            raise AttributeError(attribute)
        if self._module is None:
            self._module = load(self._name)
        return getattr(self._module, attribute)


def export(namespace: dict[str, Any], modules: Mapping[str, Sequence[str]], name: str) -> Any:
    """Import `name` into a package's `namespace` and return it, for the package's `__getattr__`.

    `modules` lists the names that each module of the package defines. A module with no names
    is exported itself.
    """
    package = namespace["__name__"]
    for module, names in modules.items():
        if name in (names or [module]):
            loaded = load(f"{package}.{module}")
            return namespace.setdefault(name, getattr(loaded, name) if names else loaded)
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


@atexit.register
def _clear_package_first() -> None:
    """Keep our modules' globals usable for the iterators that Python closes at its exit.

    Python sets to None the globals of each module that is still referred to, the newest first. If
    the package comes first, it lets go of its modules before their turn.
    """
    if package := sys.modules.pop("shardpipes", None):
        sys.modules["shardpipes"] = package


def _before_fork() -> None:
    _lock.acquire()
    while _for_workers:
        with suppress(ImportError):
            importlib.import_module(_for_workers.pop())


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _lock.release(),
        after_in_child=_after_fork,
    )
