"""What the files of functional forms share."""

import copy
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from shardpipes import checks
from shardpipes.core.stage import Stage
from shardpipes.datapipes.unsplit import Unsplit
from shardpipes.pipe import Pipe
from shardpipes.sources.recognise import recognise
from shardpipes.stages.elementwise import Map
from shardpipes.torch_compat.torch_datapipe import is_torchs

if TYPE_CHECKING:
    from shardpipes.datapipes.base import IterDataPipe

T_co = TypeVar("T_co", covariant=True)
Next: TypeAlias = "IterDataPipe[Any]"


class Forms(Pipe[T_co]):
    """A part of `IterDataPipe`'s methods."""

    if TYPE_CHECKING:

        def _like(self, stage: Stage) -> Next: ...
        def _then(self, stage: Stage) -> Next: ...
        def _expand(self, method: str, fn: Any) -> Next: ...

    def _each(self, fn: Callable[[Any], Any]) -> Next:
        return self._then(Map((self._graph,), fn))


def typed(pipe: Any) -> Next:
    """`Pipe`'s methods give a DataPipe another DataPipe, which their annotations can't say."""
    return pipe  # type: ignore[no-any-return]


def with_length(pipe: Any, length: int) -> Next:
    """torchdata's `length=`, where -1 states none."""
    return typed(pipe if checks.integer("length", length, -1) == -1 else pipe.set_length(length))


def graph_of(data: Any) -> Stage:
    """Of a pipe, or of anything else that torchdata would iterate."""
    if isinstance(data, Pipe):
        return data._graph
    if isinstance(data, str | bytes | Mapping | KeysView | ValuesView | ItemsView):
        data = list(data)
    return Unsplit((), data, "none") if is_torchs(data) else recognise(data)


def pipes_of(inputs: Iterable[Any]) -> Iterator[Pipe[Any]]:
    return (one if isinstance(one, Pipe) else Pipe(graph_of(one)) for one in inputs)


def copied(item: Any) -> Any:
    try:
        return copy.deepcopy(item)
    except TypeError:  # such as an open file
        return item
