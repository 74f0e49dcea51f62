"""Recognising the library that is calling. None of them says so, except by the call stack.

A search that finds nothing must mean that nothing is there. So as soon as a library is on the
stack at all, the names that are looked for must exist in it, or the search raises.
"""

import dis
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, reduce
from types import CodeType, FrameType
from typing import Any


@dataclass(frozen=True)
class Library:
    name: str
    supported: str  # the oldest version that works, and the newest that was tried
    packages: tuple[str, ...]  # under which its modules are

    def changed(self, missing: str) -> RuntimeError:
        return RuntimeError(
            f"this version of {self.name} has no {missing}, without which shardpipes could lose "
            f"or repeat samples unnoticed. Use {self.name} {self.supported}, or upgrade shardpipes."
        )

    def require(self, owner: Any, *attributes: str) -> None:
        for attribute in attributes:
            if not hasattr(owner, attribute):
                raise self.changed(
                    f"{getattr(owner, '__name__', type(owner).__name__)}.{attribute}"
                )


@dataclass(frozen=True)
class CallSite:
    """A function of a library, or all the methods of a class."""

    library: Library
    module: str  # below the package
    qualname: str
    # Variables and attributes that the function must mention, to be the one that we know.
    uses: tuple[str, ...] = ()

    def frame(self, frames: Iterable[FrameType] | None = None) -> FrameType | None:
        """The nearest caller that is here."""
        if not any(package.partition(".")[0] in sys.modules for package in self.library.packages):
            return None
        found: dict[str, Any] = {}
        for frame in _callers() if frames is None else frames:
            module = f"{frame.f_globals.get('__name__')}."
            for package in self.library.packages:
                if module.startswith(f"{package}."):
                    if package not in found:
                        found[package] = self._resolved(package)
                    if self._holds(found[package], frame.f_code):
                        return frame
        return None

    def caller(self) -> Any:
        """The `self` of the nearest caller that is here."""
        frame = self.frame()
        return None if frame is None else frame.f_locals["self"]

    def _resolved(self, package: str) -> Any:
        try:
            module = importlib.import_module(f"{package}.{self.module}")
            found = inspect.unwrap(reduce(getattr, self.qualname.split("."), module))  # type: ignore[arg-type]
        except (ImportError, AttributeError):
            raise self.library.changed(f"{package}.{self.module}.{self.qualname}") from None
        # Another name means that a tool has wrapped it, and then its frame is checked instead.
        if inspect.isfunction(found) and found.__code__.co_qualname == self.qualname:
            self._check(found.__code__)
        return found

    def _holds(self, found: Any, code: CodeType) -> bool:
        if inspect.isclass(found):
            return (
                code.co_qualname.startswith(f"{found.__qualname__}.") and "self" in code.co_varnames
            )
        if code.co_qualname != self.qualname and code is not getattr(found, "__code__", None):
            return False
        self._check(code)
        return True

    def _check(self, code: CodeType) -> None:
        if missing := set(self.uses) - {*code.co_names, *code.co_varnames, *code.co_cellvars}:
            raise self.library.changed(f"{min(missing)} in {self.qualname}")


def is_calling(frame: FrameType, name: str) -> bool:
    """Whether the frame is on a line that reads this variable or attribute."""
    return frame.f_lineno in _lines_reading(frame.f_code, name)


@cache
def _lines_reading(code: CodeType, name: str) -> set[int | None]:
    def reads(step: dis.Instruction) -> bool:  # from Python 3.13, one step may load two names
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        return step.opname.startswith("LOAD") and name in names

    return {
        step.positions.lineno
        for step in dis.get_instructions(code)
        if reads(step) and step.positions
    }


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
