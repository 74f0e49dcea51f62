"""`Pipe`. Its chain methods are in a file for each family."""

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

    def _like(self, stage: Stage) -> "Pipe[Any]":
        return Pipe(stage, self._runtime.clock.named)

    def set_shuffle(self, enabled: bool = True) -> Self:
        """Switch this pipe's shuffles, and return it. Switching on adds one if there is none.

        Args:
            enabled: Whether they shuffle.

        Examples:
            >>> list(sp.source(range(4)).shuffle().set_shuffle(False))
            [0, 1, 2, 3]
        """
        self._runtime.set_shuffle(checks.flag("enabled", enabled))
        return self

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass. Counting goes on from there.

        Args:
            epoch: Its number, from 0. With the seed, it decides the order.

        Examples:
            >>> pipe = sp.source(range(6)).shuffle()
            >>> first = list(pipe)
            >>> pipe.set_epoch(0)
            >>> list(pipe) == first
            True
        """
        self._runtime.set_epoch(checks.integer("epoch", epoch, 0))

    def explain(self) -> str:
        """Say how the pipe runs, which promises it keeps, and what costs it the others.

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
        return PipeDataset(PipeRuntime(self._graph, self._runtime.clock.named))

    def as_node(self) -> "BaseNode[T_co]":
        """A `torchdata.nodes` node that resumes exactly.

        Examples:
            >>> from torchdata.nodes import Loader
            >>> list(Loader(sp.source(range(3)).as_node()))
            [0, 1, 2]
        """
        from shardpipes.runtime.torchdata_nodes import PipeNode

        return PipeNode(self.as_dataset())


# Their annotations name `Pipe`, which they can't import, and `typing.get_type_hints` looks there.
for _family in (batches, items, joins, ordering):
    vars(_family)["Pipe"] = Pipe
