"""All code that walks the call stack.

torch's loader and the trainers call a data set without saying who they are, so they are recognised
by their frames. A search that finds nothing must mean that the library is not calling. So once a
library is on the stack at all, the names that we look for must exist in it, or the search raises.
"""

import dis
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, reduce
from itertools import islice, takewhile
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

_PACKAGE_FOLDER = str(Path(__file__).parent)


@dataclass(frozen=True)
class Library:
    """Another library whose private names we rely on, and the versions that have them."""

    name: str
    supported: str  # the oldest version that works, and the newest that was tried
    packages: tuple[str, ...]  # the packages that hold its modules

    def changed(self, missing: str) -> RuntimeError:
        """The error to raise when the installed version lacks the name `missing`."""
        return RuntimeError(
            f"this version of {self.name} has no {missing}, without which shardpipes could lose "
            f"or repeat samples unnoticed. Use {self.name} {self.supported}, or upgrade shardpipes."
        )

    def require(self, owner: Any, *attributes: str) -> None:
        """Raise unless `owner`, an object of this library, has all these attributes."""
        for attribute in attributes:
            if not hasattr(owner, attribute):
                raise self.changed(
                    f"{getattr(owner, '__name__', type(owner).__name__)}.{attribute}"
                )


@dataclass(frozen=True)
class CallSite:
    """A function of another library, or all the methods of a class, to look for on the stack."""

    library: Library
    module: str  # relative to the library's package
    qualname: str
    # Variables and attributes that the function must use. Without them it has changed, so raise.
    uses: tuple[str, ...] = ()

    def frame(self, frames: Iterable[FrameType] | None = None) -> FrameType | None:
        """The nearest frame of this call site, among `frames` or else on the whole stack."""
        if not any(package.partition(".")[0] in sys.modules for package in self.library.packages):
            return None
        targets: dict[str, Any] = {}  # the function or class, by package
        for frame in _callers() if frames is None else frames:
            module = f"{module_of(frame)}."
            for package in self.library.packages:
                if module.startswith(f"{package}."):
                    if package not in targets:
                        targets[package] = self._resolved(package)
                    if self._matches(targets[package], frame.f_code):
                        return frame
        return None

    def caller(self) -> Any:
        """The `self` of the nearest frame of this call site, or None if it is not calling."""
        frame = self.frame()
        return None if frame is None else frame.f_locals["self"]

    def _resolved(self, package: str) -> Any:
        """Import the function or class from `package`, and raise if it has changed."""
        try:
            module = importlib.import_module(f"{package}.{self.module}")
            target = inspect.unwrap(reduce(getattr, self.qualname.split("."), module))  # type: ignore[arg-type]
        except (ImportError, AttributeError):
            raise self.library.changed(f"{package}.{self.module}.{self.qualname}") from None
        # A different name means that a tool has wrapped the function. Its frame is checked instead.
        if inspect.isfunction(target) and target.__code__.co_qualname == self.qualname:
            self._check(target.__code__)
        return target

    def _matches(self, target: Any, code: CodeType) -> bool:
        """Whether `code` is the function `target`, or a method of the class `target`."""
        if inspect.isclass(target):
            return (
                code.co_qualname.startswith(f"{target.__qualname__}.")
                and "self" in code.co_varnames
            )
        if code.co_qualname != self.qualname and code is not getattr(target, "__code__", None):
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
    def reads(op: dis.Instruction) -> bool:
        # From Python 3.13, one instruction may load two names.
        names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
        return op.opname.startswith("LOAD") and name in names

    return {op.positions.lineno for op in dis.get_instructions(code) if reads(op) and op.positions}


def own_frames(first: FrameType | None = None) -> Iterator[FrameType]:
    """The callers, nearest first, without those that a forked process inherited from its parent.

    They start at the frame `first`, which may be another thread's, or else at the caller's.
    """
    frames = _frames_from(first or sys._getframe(1))
    return takewhile(lambda frame: frame.f_code is not BaseProcess.run.__code__, frames)


def is_called_by(package: str) -> bool:
    """Whether any caller in this thread belongs to `package`."""
    return package in sys.modules and any(
        module_of(frame).startswith(f"{package}.") for frame in _callers()
    )


def calling_module() -> str:
    """The name of the module that called this function's caller."""
    return module_of(sys._getframe(2))


def callers_in(module: str) -> list[str]:
    """The classes and functions of `module` through which this function's caller was called."""
    frames = takewhile(lambda frame: module_of(frame) == module, _frames_from(sys._getframe(2)))
    return [frame.f_code.co_qualname.partition(".")[0] for frame in frames]


def is_library_module(name: str) -> bool:
    """Whether a module belongs to shardpipes or torch, and so not to the user."""
    return name.startswith(("shardpipes.", "torch."))


def user_stacklevel() -> int:
    """The `stacklevel` at which the caller's warning points to the user's nearest line."""
    library_frames = takewhile(is_library_module, map(module_of, _callers()))
    # The count includes this function, as a level starts at 1.
    return sum(1 for _ in library_frames)


def user_location() -> str:
    """The file names and line numbers of the two nearest callers outside shardpipes."""
    outside = (frame for frame in _callers() if _PACKAGE_FOLDER not in frame.f_code.co_filename)
    return " ".join(
        f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" for frame in islice(outside, 2)
    )


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _callers() -> Iterator[FrameType]:
    """The frames on the stack, starting with the one that called this function."""
    return _frames_from(sys._getframe(1))


def _frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
