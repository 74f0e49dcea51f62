"""What the families of `Pipe`'s methods share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from shardpipes.core.stage import Stage
from shardpipes.plan import rules
from shardpipes.runtime.torch_loader import BasePipe
from shardpipes.stages.elementwise import Map
from shardpipes.stages.expand import FlatMap
from shardpipes.stages.random_map import RandomMap
from shardpipes.stages.skipping import Skip

if TYPE_CHECKING:
    from shardpipes.pipe import Pipe

T_co = TypeVar("T_co", covariant=True)


class Chaining(BasePipe[T_co]):
    @property
    def _graph(self) -> Stage:
        return self._runtime.graph

    def _like(self, stage: Stage) -> "Pipe[Any]":
        raise NotImplementedError

    def _then(self, stage: Stage) -> "Pipe[Any]":
        pipe = self._like(stage)
        _ = pipe._runtime.plan  # a chain that can't be planned fails here, where it is written
        return pipe

    def _then_map(self, stage: Map | RandomMap) -> "Pipe[Any]":
        return self._then(Skip((stage,)) if stage.skips else stage)

    def _expand(self, method: str, fn: Any, **options: Any) -> "Pipe[Any]":
        return self._then(FlatMap((self._graph,), fn, method, options=options))


def inputs_of(join: str, pipes: Sequence[Any]) -> tuple[Stage, ...]:
    for pipe in pipes:
        if not isinstance(pipe, Chaining):
            raise TypeError(
                f"{join} takes pipes, not a {type(pipe).__name__}; wrap it in sp.source"
            )
    graphs = tuple(pipe._graph for pipe in pipes)
    rules.check_join(join, graphs)
    return graphs
