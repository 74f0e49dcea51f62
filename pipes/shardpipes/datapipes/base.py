"""`IterDataPipe`, and what calling a subclass of it returns."""

import contextlib
from collections.abc import Callable, Iterator, Sized
from functools import partial
from inspect import isfunction
from typing import Any, ClassVar, TypeVar

from shardpipes import checks
from shardpipes.core.stage import Stage
from shardpipes.datapipes import functions
from shardpipes.datapipes.forms.item_forms import ItemForms
from shardpipes.datapipes.forms.join_forms import JoinForms
from shardpipes.datapipes.forms.opening_forms import OpeningForms
from shardpipes.datapipes.forms.order_forms import OrderForms
from shardpipes.datapipes.forms.parsing_forms import ParsingForms
from shardpipes.datapipes.forms.saving_forms import SavingForms
from shardpipes.datapipes.forms.shared import graph_of
from shardpipes.datapipes.forms.unpacking_forms import UnpackingForms
from shardpipes.datapipes.lengths import nominal_length, states_length
from shardpipes.datapipes.own import HOOKS, stage_of
from shardpipes.datapipes.reading_inputs import Input
from shardpipes.plan.switching import with_seed
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.runtime.torch_loader import BasePipe
from shardpipes.torch_compat.torch_datapipe import PlainIteration, is_registered_with_torch

T_co = TypeVar("T_co", covariant=True)

# The DataPipes that need a service, or a library that is no longer kept up.
MISSING = {
    "torcharrow, which was discontinued; use sp.read_parquet": ("dataframe", "load_parquet_as_df"),
    "a service; give open_files_by_fsspec or a reader the URL": (
        *("list_files_by_ais", "load_files_by_ais", "read_from_gdrive"),
    ),
}


class _Chaining(PlainIteration):
    """An instance of a subclass only describes a stage. The caller gets the pipe that runs it."""

    def __call__(cls, *given: Any, **named: Any) -> Any:
        made = super().__call__(*given, **named)
        return made._as_pipe() if isinstance(made, IterDataPipe) else made  # by its own __new__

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
    metaclass=_Chaining,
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
            name: The new method's.
            kind: The class that it calls.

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
        if type(self).__iter__ is IterDataPipe.__iter__:
            raise TypeError(f"{type(self).__name__} needs an __iter__ method")
        pipe = described(self._runtime.graph, self)
        # A user's method may have the name of one that torchdata lacked, such as `take`.
        users = (one for one in type(self).__mro__ if not issubclass(IterDataPipe, one))
        for name in {name for one in users for name in vars(one)} - {*HOOKS}:
            if name[0] != "_" and isfunction(getattr(IterDataPipe, name, None)):
                vars(pipe)[name] = getattr(self, name)
        return pipe

    def _like(self, stage: Stage) -> "IterDataPipe[Any]":
        return _Chained(stage, self._runtime.clock.named)

    def __getattr__(self, name: str) -> Any:
        if name == "_runtime" and type(self) is not _Chained:
            return PipeRuntime(stage_of(self, _Feed))
        if name in self.functions:
            return partial(self.functions[name], self)
        needs = next((f": it needs {why}" for why, names in MISSING.items() if name in names), "")
        if not needs and is_registered_with_torch(name):
            needs = ": import its class's base, and functional_datapipe, from shardpipes.datapipes"
        raise AttributeError(
            f"{type(self).__name__!r} object has no attribute {name!r}{needs}", name=name, obj=self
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
    """Has the attributes of the instance that describes its last stage, if there is one."""

    _described_by: Any = None

    def __init__(self, graph: Stage, epoch: int | None = None) -> None:
        BasePipe.__init__(self, graph, epoch)

    __repr__ = __str__ = BasePipe.__repr__

    def _as_pipe(self) -> Any:
        return self

    def __len__(self) -> int:
        if states_length(graph := self._runtime.graph):
            with contextlib.suppress(TypeError):
                return nominal_length(graph)
        return self._runtime.length()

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
        """torch finds a pipe's inputs by pickling it, and must leave those of this one alone."""
        return {"_runtime": self._runtime, "_hooks": self._hooks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _described_by=getattr(state["_runtime"].graph, "own", None))

    @property
    def set_seed(self) -> Callable[[int], "IterDataPipe[T_co]"]:
        """Give this pipe's shuffles a seed, start its epochs again, and return it."""
        # Not a method, which torch's loader would call with a seed of its own.
        return partial(_seeded, self)


_Chained.__name__ = "IterDataPipe"


def _seeded(pipe: IterDataPipe[T_co], seed: int) -> IterDataPipe[T_co]:
    pipe._runtime.replace(with_seed(pipe._graph, checks.integer("seed", seed, None)))
    pipe.set_epoch(0)
    return pipe


def described(graph: Stage, instance: Any) -> IterDataPipe[Any]:
    pipe: IterDataPipe[Any] = _Chained(graph)
    _ = pipe._runtime.plan
    vars(pipe)["_described_by"] = instance
    return pipe


def as_datapipe(data: Any) -> IterDataPipe[Any]:
    return data if type(data) is _Chained else _Chained(graph_of(data))


class _Feed(_Chained[T_co]):
    """Stands in for an input while a user's DataPipe runs."""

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
