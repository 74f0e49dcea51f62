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
            module = f"{_module_of(frame)}."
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


def own_frames() -> Iterator[FrameType]:
    """The callers, nearest first, without those that a forked process inherited from its parent."""
    return takewhile(
        lambda frame: frame.f_code is not BaseProcess.run.__code__, _frames_from(sys._getframe(1))
    )


def calling_module() -> str:
    """The name of the module that called the function which asks."""
    return _module_of(sys._getframe(2))


def is_library_module(name: str) -> bool:
    """Whether a module belongs to shardpipes or torch, and so not to the user."""
    return name.startswith(("shardpipes.", "torch."))


def user_stacklevel() -> int:
    """The `stacklevel` at which the caller's warning points to the user's nearest line."""
    ours = takewhile(is_library_module, map(_module_of, _callers()))
    return sum(1 for _ in ours)  # The count includes this function, as a level starts at 1.


def user_location() -> str:
    """The file names and line numbers of the two nearest callers outside shardpipes."""
    outside = (frame for frame in _callers() if _PACKAGE_FOLDER not in frame.f_code.co_filename)
    return " ".join(
        f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" for frame in islice(outside, 2)
    )


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _callers() -> Iterator[FrameType]:
    """The frames on the stack, starting with the one that called this function."""
    return _frames_from(sys._getframe(1))


def _frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
