"""Finding out from users' code, without running it, whether it draws from a global generator.

The search follows what the code refers to: its globals, closures and default arguments, and the
attributes and methods of the objects among them. It does not read the code of other libraries.
"""

import dis
import gc
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Flag, auto
from functools import cache, lru_cache, partial
from itertools import chain, islice
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from shardpipes.core.generators import NUMPY_GENERATOR, PYTHON_GENERATOR

_MOST_OBJECTS = 2000
_MOST_MEMBERS = 32  # of one list or dict
_LIBRARY_FOLDERS = tuple({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
_DATA = (str, bytes, bytearray, int, float, range, type(None), np.ndarray, np.generic, torch.Tensor)
_CONTAINERS = (list, tuple, set, frozenset, dict, deque)
_METHODS_OF_DATA = {name for cls in (*_DATA, *_CONTAINERS, re.Pattern) for name in dir(cls)}
# The packages that draw only through the generators and functions that the search recognises.
_KNOWN = sys.stdlib_module_names | {"shardpipes", "numpy"}
# The methods that a stage, or Python's syntax, calls without naming them.
_ENTRIES = {
    *("__call__", "__getitem__", "__getitems__", "__getattr__", "__iter__", "__next__"),
    *("__enter__", "forward", "process", "load_state_dict"),
}
# The functions that reach code by a name that is only known when they run.
_LOOKUPS = {"getattr", "globals", "vars", "eval", "attrgetter", "methodcaller"}
_TORCH_DRAWS = re.compile(
    r"rand.*|.*dropout.*|bernoulli|binomial|multinomial|normal|poisson|rrelu|gumbel_softmax"
)
_TENSOR_DRAWS = re.compile(
    r"bernoulli_?|multinomial|(cauchy|exponential|geometric|log_normal|normal|random|uniform)_"
)

# A global or closure variable or an imported module, and the attributes that are taken from it.
_Path = tuple[str, ...]


class Finding(Flag):
    """What a search has found. With no flag set, the code does not draw."""

    DRAWS = auto()  # It refers to a function that uses a global generator.
    SEEDS = auto()  # It refers to a function that seeds one.
    UNKNOWN = auto()  # It calls code that the search can't follow.


def search(roots: Iterable[Any]) -> Finding:
    """Search the code that calling, indexing or iterating any of `roots` may run."""
    return _Search(roots).run()


class _Search:
    """One search: the objects that are still to be visited, and the attribute names seen so far."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._waiting = list(roots)
        self._seen: dict[int, Any] = {}
        self._found = Finding(0)
        # The code takes these attributes from objects that are only known when it runs. Each is
        # looked up in all the `_namespaces`, which are those of users' objects, and of modules.
        self._names: set[str] = set()
        self._namespaces: list[Any] = []

    def run(self) -> Finding:
        while self._waiting:
            while self._waiting:
                value = self._waiting.pop()
                if id(value) not in self._seen and not _is_data(value):
                    self._seen[id(value)] = value
                    self._visit(value)
                if len(self._seen) > _MOST_OBJECTS:
                    return self._found | Finding.UNKNOWN
            names = self._names | _ENTRIES
            members = (space[name] for space in self._namespaces for name in names & space.keys())
            self._waiting += (
                member
                for member in members
                if id(member) not in self._seen and not _is_data(member)
            )
        foreign = self._names.difference(*(self._names & s.keys() for s in self._namespaces))
        if any(map(_TENSOR_DRAWS.fullmatch, foreign)):
            self._found |= Finding.DRAWS
        return self._found | Finding.UNKNOWN if foreign - _METHODS_OF_DATA else self._found

    def _visit(self, value: Any) -> None:
        # `type` is used in place of `isinstance`, which may run a proxy's own code.
        cls = type(value)
        if issubclass(cls, _CONTAINERS):
            self._visit_container(value)
        elif value is PYTHON_GENERATOR or value is NUMPY_GENERATOR:
            self._found |= Finding.DRAWS
        elif issubclass(cls, ModuleType):
            self._namespaces.append(vars(value))
        elif issubclass(cls, partial):
            self._waiting += [value.func, value.args, value.keywords]
        elif cls in (property, staticmethod, classmethod):
            self._waiting.append(value.fget if cls is property else value.__func__)
        elif cls is FunctionType:
            self._visit_function(value)
        elif cls in (MethodType, BuiltinFunctionType):
            self._visit_method(value)
        elif issubclass(cls, type):
            self._visit_class(value)
            if _origin(value.__module__) == "user":
                spaces = map(vars, value.__mro__[:-1])
                self._waiting += (s.get(name) for s in spaces for name in ("__init__", "__new__"))
        else:
            self._visit_object(value)

    def _visit_container(self, value: Any) -> None:
        base: Any = next(base for base in _CONTAINERS if issubclass(type(value), base))
        members = list(
            islice((dict.items if base is dict else base.__iter__)(value), _MOST_MEMBERS)
        )
        members = list(chain(*members)) if base is dict else members
        self._waiting += members
        if base.__len__(value) > _MOST_MEMBERS and any(map(callable, members)):
            self._found |= Finding.UNKNOWN
        if type(value) is not base:
            self._visit_object(value)

    def _visit_method(self, method: Any) -> None:
        """Visit a bound method, or a function that is written in C."""
        owner = method.__self__
        if owner is PYTHON_GENERATOR or owner is NUMPY_GENERATOR:
            self._found |= (
                Finding.DRAWS | Finding.SEEDS if method.__name__ == "seed" else Finding.DRAWS
            )
        elif owner is None or issubclass(type(owner), ModuleType):
            self._visit_library_name(method.__module__, method.__name__, is_leaf=True)
        else:
            self._waiting += [owner, getattr(method, "__func__", None)]

    def _visit_function(self, function: FunctionType) -> None:
        variables = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # The variable has no value yet.
                variables[name] = cell.cell_contents
        module = function.__globals__.get("__name__")
        if _origin(module) != "user":
            self._visit_library_name(module, function.__name__)
            self._waiting += variables.values()  # A decorator holds the user's function here.
            return
        self._waiting += [function.__defaults__, function.__kwdefaults__]
        paths, imports, names = _references(function.__code__)
        self._names |= names
        for first, *rest in paths:
            if first in _LOOKUPS:
                self._found |= Finding.UNKNOWN
            self._follow(variables.get(first, function.__globals__.get(first)), rest)
        for first, *rest in imports:
            if first not in sys.modules:
                self._found |= Finding.UNKNOWN
            self._follow(sys.modules.get(first), rest)

    def _follow(self, value: Any, attributes: list[str]) -> None:
        """Take `attributes` from `value` for as long as that is a module."""
        while attributes and issubclass(type(value), ModuleType) and attributes[0] in vars(value):
            value = vars(value)[attributes.pop(0)]
        self._waiting.append(value)
        self._names.update(attributes)

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__[:-1]:
            if _origin(base.__module__) == "user":
                self._namespaces.append(vars(base))
            elif base is cls:
                self._visit_library_name(base.__module__, base.__name__)
            elif _origin(base.__module__) != "known" and not _is_interface(base):
                self._found |= Finding.UNKNOWN

    def _visit_object(self, value: Any) -> None:
        cls = type(value)
        if cls.__name__ == "cython_function_or_method":  # as `np.random.seed` is
            self._visit_library_name(value.__module__, value.__name__)
            return
        self._visit_class(cls)
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:  # It has `__slots__`, or is written in C, as a generator is.
            if not issubclass(cls, _CONTAINERS):
                self._waiting += (held for held in gc.get_referents(value) if held is not cls)
            return
        if all(_origin(base.__module__) == "user" or _is_interface(base) for base in cls.__mro__):
            self._namespaces.append(attributes)
        else:  # A library's code, as that of `Compose`, may call any of them.
            self._waiting += attributes.values()

    def _visit_library_name(self, module: Any, name: str, *, is_leaf: bool = False) -> None:
        """Judge a library's function or class by its name. A leaf calls no Python code."""
        module = str(module)
        is_torch = module.partition(".")[0] == "torch"
        if (is_torch or module.startswith("numpy.random")) and name in ("seed", "manual_seed"):
            self._found |= Finding.DRAWS | Finding.SEEDS
        elif _origin(module) == "known" and name not in _LOOKUPS:
            return
        elif (is_torch and _TORCH_DRAWS.fullmatch(name)) or name.startswith("Random"):
            self._found |= Finding.DRAWS
        elif not (is_torch and (is_leaf or name in ("dtype", "device", "Tensor", "Generator"))):
            self._found |= Finding.UNKNOWN


def _is_data(value: Any) -> bool:
    return issubclass(type(value), _DATA)


def _is_interface(cls: type) -> bool:
    """Whether a library's class has no code that would call its subclass's attributes."""
    return cls.__name__ in ("object", "ABC", "Generic", "Dataset", "IterableDataset") and (
        cls.__module__ in ("builtins", "abc", "typing", "torch.utils.data.dataset")
    )


@cache
def _origin(module: Any) -> str:
    """Return whose module this is: "known" for one of `_KNOWN`, or else "library" or "user"."""
    if module == default_collate.__module__:  # A loader calls these functions for each batch.
        return "known"
    if module == "__main__":  # In a process of Ray's, this module's file is not the user's script.
        return "user"
    path = str(getattr(sys.modules.get(module), "__file__", ""))
    package = str(module).partition(".")[0]
    installed = path.startswith(_LIBRARY_FOLDERS) or "-packages" in path or package == "torch"
    return "known" if package in _KNOWN else "library" if installed else "user"


@lru_cache(1024)
def _references(code: CodeType) -> tuple[set[_Path], set[_Path], set[str]]:
    """Return the paths from variables, the paths from imports, and all other attribute names."""
    paths: list[list[str]] = []
    imports: list[list[str]] = []
    names: set[str] = set()
    path: list[str] | None = None
    for op in dis.get_instructions(code):
        if op.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            paths.append(path := [op.argval])
        elif op.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            (names.add if path is None else path.append)(op.argval)
        elif op.opname != "EXTENDED_ARG":
            path = None
            if op.opname == "IMPORT_NAME":
                imports.append([op.argval])
            elif op.opname == "IMPORT_FROM":
                imports.append([imports[-1][0], op.argval])
    found = set(map(tuple, paths)), set(map(tuple, imports)), names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for mine, theirs in zip(found, _references(inner), strict=True):
                mine.update(theirs)  # type: ignore[attr-defined]
    return found
