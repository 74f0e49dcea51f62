"""The `Pipe` class and its chain methods.

A chain method validates its arguments, creates a stage from `stages/`, and returns a new pipe.
`Pipe` inherits the methods from one class in each of these files:

- `items`: `map`, `filter`, `flatmap`, `decode`, `prefetch` and others that work on single items.
- `ordering`: `shuffle`, `sharding_filter`, `take`, `cycle` and others that choose and order items.
- `batches`: `batch`, `collate`, `pack` and others that group items or take groups apart.
- `joins`: `concat`, `zip`, `demux` and others that join or split pipes.

`chaining` has the base class of those four. The methods that add no stage are in this file.
"""

from typing import TYPE_CHECKING, Any, Self, TypeVar

from shardpipes import checks
from shardpipes.core.stage import Stage
from shardpipes.pipe import batches, items, joins, ordering
from shardpipes.pipe.batches import BatchMethods
from shardpipes.pipe.chaining import inputs_of
from shardpipes.pipe.joins import JoinMethods
from shardpipes.pipe.ordering import OrderMethods
from shardpipes.plan.explain import explain
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.runtime.stateful import PipeDataset
from shardpipes.torch_compat.torchdata_names import naming_counterparts

if TYPE_CHECKING:
    from torchdata.nodes import BaseNode

__all__ = ["Pipe", "inputs_of"]

T_co = TypeVar("T_co", covariant=True)


@naming_counterparts
class Pipe(OrderMethods[T_co], BatchMethods[T_co], JoinMethods[T_co]):
    """A description of a data set. Chaining returns a new pipe and leaves this one unchanged.

    Start one with `sp.source`, `sp.from_arrays`, a reader, or a factory in `sp.datasets`.

    Examples:
        >>> pipe = sp.source(range(6)).shuffle(seed=1).sharding_filter().map(str).batch(4)
        >>> len(pipe), list(pipe)
        (2, [['5', '2', '3', '1'], ['0', '4']])
    """

    def _new_pipe(self, stage: Stage) -> "Pipe[Any]":
        return Pipe(stage, self._runtime.clock.last_set)

    def set_shuffle(self, enabled: bool = True) -> Self:
        """Turn this pipe's shuffles on or off in place, and return the pipe.

        Turning them on adds a shuffle if the pipe has none.

        Args:
            enabled: Whether to shuffle.

        Examples:
            >>> list(sp.source(range(4)).shuffle().set_shuffle(False))
            [0, 1, 2, 3]
        """
        self._runtime.set_shuffle(checks.flag("enabled", enabled))
        return self

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch number of the next pass. Later passes count up from it.

        Args:
            epoch: The number, from 0. With the seed, it decides the order.

        Examples:
            >>> pipe = sp.source(range(6)).shuffle()
            >>> first = list(pipe)
            >>> pipe.set_epoch(0)
            >>> list(pipe) == first
            True
        """
        self._runtime.set_epoch(checks.integer("epoch", epoch, 0))

    def explain(self) -> str:
        """Describe how the pipe runs, which promises it keeps, and why it can't keep the others.

        Examples:
            >>> pipe = sp.source(range(8)).shuffle().sharding_filter().batch(2)
            >>> "4. No rank waits: yes" in pipe.explain()
            True
        """
        return explain(self._runtime.plan, self._runtime.world())

    def as_dataset(self) -> PipeDataset[T_co]:
        """A plain `IterableDataset` with `state_dict` and `set_epoch`, for `StatefulDataLoader`.

        Examples:
            >>> dataset = sp.source(range(4)).as_dataset()
            >>> next(iter(dataset))
            0
            >>> dataset.load_state_dict(dataset.state_dict())
            >>> list(dataset)
            [1, 2, 3]
        """
        return PipeDataset(PipeRuntime(self._graph, self._runtime.clock.last_set))

    def as_node(self) -> "BaseNode[T_co]":
        """A `torchdata.nodes` node that resumes exactly.

        Examples:
            >>> from torchdata.nodes import Loader
            >>> list(Loader(sp.source(range(3)).as_node()))
            [0, 1, 2]
        """
        from shardpipes.runtime.torchdata_nodes import PipeNode

        return PipeNode(self.as_dataset())


# These modules' annotations name `Pipe`, which they can't import without a cycle. Adding it to
# their globals lets `typing.get_type_hints` resolve the annotations.
for _module in (batches, items, joins, ordering):
    vars(_module)["Pipe"] = Pipe
