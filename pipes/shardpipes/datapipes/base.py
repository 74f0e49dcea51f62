"""`IterDataPipe`, and the pipes that calling one of its subclasses returns.

An instance of a subclass only describes a stage. The metaclass wraps it in a `_Chained`, which is
the pipe that runs that stage, and which forwards attribute access to the instance.
"""

import contextlib
from collections.abc import Callable, Iterator, Sized
from functools import partial
from inspect import isfunction
from typing import Any, ClassVar, TypeVar

from shardpipes import checks
from shardpipes.core.stage import Stage
from shardpipes.datapipes import functions
from shardpipes.datapipes.forms.items import ItemForms
from shardpipes.datapipes.forms.joins import JoinForms
from shardpipes.datapipes.forms.opening import OpeningForms
from shardpipes.datapipes.forms.ordering import OrderForms
from shardpipes.datapipes.forms.parsing import ParsingForms
from shardpipes.datapipes.forms.saving import SavingForms
from shardpipes.datapipes.forms.shared import graph_of
from shardpipes.datapipes.forms.unpacking import UnpackingForms
from shardpipes.datapipes.lengths import nominal_length, uses_nominal_length
from shardpipes.datapipes.reading_inputs import Input
from shardpipes.datapipes.user_stages import HOOKS, stage_of
from shardpipes.plan.switching import with_seed
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.runtime.torch_loader import BasePipe
from shardpipes.torch_compat.torch_datapipe import PlainIteration, is_registered_with_torch

T_co = TypeVar("T_co", covariant=True)

# The methods that we lack, under what they need: a service, or an unmaintained library.
MISSING = {
    "torcharrow, which was discontinued; use sp.read_parquet": ("dataframe", "load_parquet_as_df"),
    "a service; give open_files_by_fsspec or a reader the URL": (
        *("list_files_by_ais", "load_files_by_ais", "read_from_gdrive"),
    ),
}


class _DataPipeMeta(PlainIteration):
    """The metaclass that makes a call of a DataPipe class return the pipe that runs it."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        instance = super().__call__(*args, **kwargs)
        # A class with its own __new__ may return anything.
        return instance._as_pipe() if isinstance(instance, IterDataPipe) else instance

    def __instancecheck__(cls, value: Any) -> bool:
        is_instance = super().__instancecheck__
        return is_instance(value) or (type(value) is _Chained and is_instance(value._described_by))


class IterDataPipe(
    ItemForms[T_co],
    OrderForms[T_co],
    JoinForms[T_co],
    OpeningForms[T_co],
    UnpackingForms[T_co],
    ParsingForms[T_co],
    SavingForms[T_co],
    metaclass=_DataPipeMeta,
):
    """A `Pipe` with torchdata's methods, and the base class of your own DataPipes.

    The pipes among an instance's attributes are its inputs, and it is a stage after them. With
    none it is a source. Each pass runs on a copy, after `set_shuffle`, `set_epoch`, `set_seed` and
    `reset`, if the class has them.

    Examples:
        >>> from shardpipes.datapipes.iter import IterableWrapper
        >>> class Pairs(sp.datapipes.iter.IterDataPipe):
        ...     def __init__(self, source):
        ...         self.source = source
        ...     def __iter__(self):
        ...         items = iter(self.source)
        ...         return zip(items, items)
        >>> list(Pairs(IterableWrapper(range(4))).map(sum))
        [1, 5]
    """

    functions: ClassVar[dict[str, Any]] = {}

    def __init__(self) -> None:
        """Subclasses need not call this."""

    @classmethod
    def register_datapipe_as_function(cls, name: str, kind: type, /) -> None:
        """Do what `functional_datapipe` does.

        Args:
            name: The new method's name.
            kind: The class that the method calls.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> class Reverser(sp.datapipes.iter.IterDataPipe):
            ...     def __init__(self, source):
            ...         self.source = source
            ...     def __iter__(self):
            ...         return reversed(list(self.source))
            >>> Reverser.register_datapipe_as_function("backwards", Reverser)
            >>> list(IterableWrapper([1, 2]).backwards())
            [2, 1]
        """
        functions.register(IterDataPipe, name, kind)

    def _as_pipe(self) -> Any:
        """Return the pipe that runs the stage which this instance describes."""
        if type(self).__iter__ is IterDataPipe.__iter__:
            raise TypeError(f"{type(self).__name__} needs an __iter__ method")
        pipe = described(self._runtime.graph, self)
        # A user's method wins over a method of ours that torchdata lacked, such as `take`.
        user_classes = (cls for cls in type(self).__mro__ if not issubclass(IterDataPipe, cls))
        for name in {name for cls in user_classes for name in vars(cls)} - {*HOOKS}:
            if name[0] != "_" and isfunction(getattr(IterDataPipe, name, None)):
                vars(pipe)[name] = getattr(self, name)
        return pipe

    def _new_pipe(self, stage: Stage) -> "IterDataPipe[Any]":
        return _Chained(stage, self._runtime.clock.last_set)

    def __getattr__(self, name: str) -> Any:
        if name == "_runtime" and type(self) is not _Chained:
            return PipeRuntime(stage_of(self, _InputProxy))
        if name in self.functions:
            return partial(self.functions[name], self)
        hint = next((f": it needs {why}" for why, names in MISSING.items() if name in names), "")
        if not hint and is_registered_with_torch(name):
            hint = (
                ": its class is registered with torch's DataPipes. Import its base class, and "
                "functional_datapipe, from shardpipes.datapipes"
            )
        raise AttributeError(
            f"{type(self).__name__!r} object has no attribute {name!r}{hint}", name=name, obj=self
        )

    def __len__(self) -> int:
        raise TypeError(f"{type(self).__name__} has no __len__")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    __str__ = __repr__

    def reset(self) -> None:
        """Called before each pass of a subclass. Here it does nothing.

        Examples:
            >>> class Unique(sp.datapipes.iter.IterDataPipe):
            ...     def reset(self):
            ...         self.seen = set()
            ...     def __iter__(self):
            ...         for letter in "abba":
            ...             if letter not in self.seen:
            ...                 self.seen.add(letter)
            ...                 yield letter
            >>> list(Unique().cycle(2))
            ['a', 'b', 'a', 'b']
        """


class _Chained(IterDataPipe[T_co]):
    """The class of every DataPipe that a user holds: a graph of stages with torchdata's methods.

    If its last stage came from a DataPipe class, `_described_by` is that class's instance, and this
    pipe forwards attribute access to it.
    """

    _described_by: Any = None

    def __init__(self, graph: Stage, epoch: int | None = None) -> None:
        BasePipe.__init__(self, graph, epoch)

    __repr__ = __str__ = BasePipe.__repr__

    def _as_pipe(self) -> Any:
        return self

    def __len__(self) -> int:
        if uses_nominal_length(graph := self._runtime.graph):
            with contextlib.suppress(TypeError):
                return nominal_length(graph)
        return BasePipe.__len__(self)

    def __getattr__(self, name: str) -> Any:
        if not (name in self.functions or name.startswith("__") or self._described_by is None):
            return getattr(self._described_by, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name == "__orig_class__" or self._described_by is None:
            object.__setattr__(self, name, value)
        else:
            setattr(self._described_by, name, value)

    def __getstate__(self) -> Any:
        """Leave the inputs out. torch finds a pipe's inputs by pickling, and would change them."""
        return {"_runtime": self._runtime, "_hooks": self._hooks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _described_by=getattr(state["_runtime"].graph, "datapipe", None))

    @property
    def set_seed(self) -> Callable[[int], "IterDataPipe[T_co]"]:
        """Give this pipe's shuffles a seed, start again from epoch 0, and return it."""
        # This is a property because torch's DataLoader would call a method with its own seed.
        return partial(_set_seed, self)


_Chained.__name__ = "IterDataPipe"


def _set_seed(pipe: IterDataPipe[T_co], seed: int) -> IterDataPipe[T_co]:
    pipe._runtime.replace(with_seed(pipe._graph, checks.integer("seed", seed, None)))
    pipe.set_epoch(0)
    return pipe


def described(graph: Stage, instance: Any) -> IterDataPipe[Any]:
    """Return a DataPipe that runs `graph` and has the attributes of `instance`."""
    pipe: IterDataPipe[Any] = _Chained(graph)
    _ = pipe._runtime.plan  # a chain that can't be planned fails here, where it is written
    vars(pipe)["_described_by"] = instance
    return pipe


def as_datapipe(data: Any) -> IterDataPipe[Any]:
    """Wrap a pipe or an iterable as a DataPipe, unless it is one already."""
    return data if type(data) is _Chained else _Chained(graph_of(data))


class _InputProxy(_Chained[T_co]):
    """The pipe that replaces an input attribute while a user's DataPipe runs.

    It yields the items of the current run, and has the length and attributes of the original.
    """

    def __init__(self, items: Input, original: Sized) -> None:
        super().__init__(graph_of(items))
        vars(self).update(_items=items, _original=original)

    def __iter__(self) -> Iterator[T_co]:
        items: Input = self._items
        return iter(items)

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        if name in self.functions or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self._original, name)
