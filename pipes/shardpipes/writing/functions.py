"""A hash of the user's functions in a pipe, by which a rerun of a finished job sees an edit.

It covers their code, the user's own functions and classes that they name, and the numbers and texts
that they read from defaults, closures, globals and attributes. It leaves out what may differ while
the results stay alike: comments, local names, installed packages, lists, dicts and other objects,
and any variable that the functions assign to, such as a counter.
"""

import dis
import hashlib
import platform
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from inspect import getattr_static
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from shardpipes.callstack import is_library_module
from shardpipes.core.graph import walk
from shardpipes.core.stage import Stage

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_CONSTRUCTORS = ("__init__", "__post_init__")
_LONGEST_TUPLE = 1000


def hash_of_functions(pipe: Stage) -> str:
    """Return the hash, after the name of this Python version, whose bytecode it depends on."""
    arguments = [value for stage in walk(pipe) for value in vars(stage).values()]
    # The first search finds the variables that are assigned to, and the second leaves them out.
    assigned = _Search(arguments, frozenset()).assigned
    text = ascii(_Search(arguments, frozenset(assigned)).facts)
    digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return f"{sys.implementation.name}-{platform.python_version()} {digest}"


def are_comparable(current: str, stored: list[str]) -> bool:
    """Whether there are `stored` hashes, all from the same Python version as `current`.

    Each rank has its own, as a function may read its rank or the name of its device.
    """
    return {other.partition(" ")[0] for other in stored} == {current.partition(" ")[0]}


class _Search:
    """A walk from the stages' arguments through the user's code, which collects `facts`."""

    def __init__(self, arguments: list[Any], ignored: frozenset[str]) -> None:
        self.facts: list[Any] = []
        self.assigned: set[str] = set()
        self._ignored = ignored
        # Each value comes with the names in the user's code that refers to it, if there is any.
        waiting: list[tuple[Any, frozenset[str] | None]] = [(one, None) for one in arguments]
        seen = {}  # It holds the values, so that their ids stay in use.
        while waiting:
            value, names = waiting.pop()
            if type(value) in _SCALARS:
                self.facts += [value] * (names is not None)
            elif (key := (id(value), None if callable(value) else names)) not in seen:
                seen[key] = value
                waiting += self._parts(value, names)

    def _parts(
        self, value: Any, names: frozenset[str] | None
    ) -> list[tuple[Any, frozenset[str] | None]]:
        kind = type(value)
        if kind is FunctionType:
            return self._parts_of_function(value)
        if kind is MethodType:
            return [(value.__func__, None), (value.__self__, None)]
        if kind is partial:
            given = (*value.args, *value.keywords.values())
            used = frozenset[str]() if _is_own(getattr(value.func, "__module__", "")) else names
            return [(value.func, None), *((one, used) for one in given)]
        if kind is tuple and len(value) <= _LONGEST_TUPLE:
            return [(one, names) for one in value if not isinstance(one, Stage)]
        if kind in (staticmethod, classmethod, property):
            return [(value.fget if kind is property else value.__func__, None)]
        classes = (value if issubclass(kind, type) else kind).__mro__
        members = [
            one for base in classes if _is_own(base.__module__) for one in vars(base).values()
        ]
        methods = [one for one in members if type(one) is FunctionType]
        wrappers = [one for one in members if type(one) in (staticmethod, classmethod, property)]
        if kind is ModuleType:
            has_settings = _is_own(value.__name__)
        else:
            has_settings = bool(members) or kind in (Namespace, SimpleNamespace)
        if not has_settings:  # It may still wrap a function, as `functools.cache` does.
            return [(getattr_static(value, "__wrapped__", None), None)]
        names = frozenset(names or ()).union(*(_names_in(one.__code__) for one in methods))
        attributes = (getattr_static(value, name, None) for name in sorted(names - self._ignored))
        return [(one, names) for one in (*methods, *wrappers, *attributes) if one is not None]

    def _parts_of_function(self, function: FunctionType) -> list[tuple[Any, frozenset[str] | None]]:
        code, variables = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                variables[name] = cell.cell_contents
        if not _is_own(function.__globals__.get("__name__")):
            self.facts += [function.__qualname__] * (
                not is_library_module(str(function.__module__))
            )
            return [(value, None) for value in variables.values() if callable(value)]
        for inner in _codes_in(code):
            for instruction in dis.get_instructions(inner):
                self._record(inner, instruction)
                if instruction.opname == "LOAD_GLOBAL":
                    variables[instruction.argval] = function.__globals__.get(instruction.argval)
        values = [value for name, value in variables.items() if name not in self._ignored]
        values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        names = _names_in(code)
        return [(value, names) for value in values]

    def _record(self, code: CodeType, instruction: dis.Instruction) -> None:
        operation, operand = instruction.opname, instruction.argval
        if (
            operation == "STORE_GLOBAL"
            or (operation == "STORE_DEREF" and operand in code.co_freevars)
            or (operation == "STORE_ATTR" and code.co_name not in _CONSTRUCTORS)
        ):
            self.assigned.add(operand)
        if type(operand) is frozenset:  # Its order differs between processes.
            operand = sorted(map(ascii, operand))
        elif type(operand) is CodeType:
            operand = None
        elif instruction.opcode not in (*dis.hasconst, *dis.hasname):
            operand = instruction.arg  # a local variable's number, and not its name
        elif operation == "KW_NAMES":  # Python 3.11 does not look this constant up.
            operand = code.co_consts[instruction.arg or 0]
        self.facts.append((operation, operand))


def _is_own(module: str | None) -> bool:
    """Whether a module is the user's, and not part of Python or of an installed package."""
    if (name := str(module)) == "__main__":  # also in a worker that a launcher has started
        return True
    path = str(getattr(sys.modules.get(name), "__file__", ""))
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return not (is_standard or is_library_module(f"{name}.") or "-packages" in path)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for inner in _codes_in(code) for name in inner.co_names)
