"""The base class of the classes that hold `Pipe`'s chain methods."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from shardpipes.core.stage import Stage
from shardpipes.plan import rules
from shardpipes.runtime.torch_loader import BasePipe
from shardpipes.stages.elementwise import Map
from shardpipes.stages.expand import FlatMap
from shardpipes.stages.random_map import RandomMap
from shardpipes.stages.skipping import SkipErrors
from shardpipes.stages.tokenizing.tokenize import Tokenize

if TYPE_CHECKING:
    from shardpipes.pipe import Pipe

T_co = TypeVar("T_co", covariant=True)


class Chaining(BasePipe[T_co]):
    """A pipe with the private helpers that chain methods use to add a stage."""

    @property
    def _graph(self) -> Stage:
        """The pipe's last stage, which leads to the earlier ones through its parents."""
        return self._runtime.graph

    def _new_pipe(self, stage: Stage) -> "Pipe[Any]":
        """A pipe that ends in `stage`, with the epoch that was set on this pipe."""
        raise NotImplementedError

    def _then(self, stage: Stage) -> "Pipe[Any]":
        """Return a new pipe that ends in `stage`, or raise if it can't be planned."""
        pipe = self._new_pipe(stage)
        _ = pipe._runtime.plan  # plan at once, so that an error points to the user's call
        return pipe

    def _then_map(self, stage: Map | RandomMap | Tokenize) -> "Pipe[Any]":
        """As `_then`, but add the stage that drops failed items under `on_error="skip"`."""
        return self._then(SkipErrors((stage,)) if stage.skips else stage)

    def _expand(self, method: str, fn: Any, **options: Any) -> "Pipe[Any]":
        """Add a `FlatMap` stage that is named `method`. A saved state must match `options`."""
        return self._then(FlatMap((self._graph,), fn, method, options=options))


def inputs_of(join: str, pipes: Sequence[Any]) -> tuple[Stage, ...]:
    """The last stages of `pipes`, after checking that the method named `join` can join them."""
    for pipe in pipes:
        if not isinstance(pipe, Chaining):
            raise TypeError(
                f"{join} takes pipes, not a {type(pipe).__name__}; wrap it in sp.source"
            )
    graphs = tuple(pipe._graph for pipe in pipes)
    rules.check_join(join, graphs)
    return graphs
