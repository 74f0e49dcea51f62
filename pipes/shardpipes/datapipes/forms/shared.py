"""The base class and the helpers that all families of chain methods use."""

import copy
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from shardpipes import checks
from shardpipes.core.stage import Stage
from shardpipes.datapipes.unsplit import Unsplit
from shardpipes.pipe import Pipe
from shardpipes.sources.recognise import recognise
from shardpipes.stages.elementwise import Map
from shardpipes.torch_compat.torch_datapipe import is_unsharded_torch_datapipe

if TYPE_CHECKING:
    from shardpipes.datapipes.base import IterDataPipe

T_co = TypeVar("T_co", covariant=True)
# What a chain method returns.
Next: TypeAlias = "IterDataPipe[Any]"


class Forms(Pipe[T_co]):
    """The base of each family of `IterDataPipe`'s chain methods."""

    if TYPE_CHECKING:

        def _new_pipe(self, stage: Stage) -> Next: ...
        def _then(self, stage: Stage) -> Next: ...
        def _expand(self, method: str, fn: Any, **options: Any) -> Next: ...

    def _each(self, fn: Callable[[Any], Any]) -> Next:
        """Chain a `map` of `fn`."""
        return self._then(Map((self._graph,), fn))


def typed(pipe: Any) -> Next:
    """Cast a pipe to `IterDataPipe`.

    Called on a DataPipe, `Pipe`'s methods return a DataPipe, which their annotations can't say.
    """
    return pipe  # type: ignore[no-any-return]


def with_length(pipe: Any, length: int) -> Next:
    """Apply torchdata's `length=` argument, where -1 means that no length is stated."""
    return typed(pipe if checks.integer("length", length, -1) == -1 else pipe.set_length(length))


def graph_of(data: Any) -> Stage:
    """Return the graph of a pipe, or a source over anything else that torchdata would iterate."""
    if isinstance(data, Pipe):
        return data._graph
    if isinstance(data, str | bytes | Mapping | KeysView | ValuesView | ItemsView):
        data = list(data)
    return Unsplit((), data, "none") if is_unsharded_torch_datapipe(data) else recognise(data)


def pipes_of(inputs: Iterable[Any]) -> Iterator[Pipe[Any]]:
    return (data if isinstance(data, Pipe) else Pipe(graph_of(data)) for data in inputs)


def copied(item: Any) -> Any:
    """Return a deep copy of the item, or the item itself if it can't be copied."""
    try:
        return copy.deepcopy(item)
    except TypeError:  # such as an open file
        return item
