"""The `len` that torchdata gives an uncounted pipe. No split or state goes by it."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from shardpipes.core.graph import rewrite, walk
from shardpipes.core.ranks import World
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Role, Traits
from shardpipes.plan.plan import Plan
from shardpipes.plan.rules import sharding
from shardpipes.sources.memory import Indexed
from shardpipes.sources.stream import Stream
from shardpipes.stages.elementwise import OneToOne
from shardpipes.stages.positional import Header
from shardpipes.stages.shard import Shard

LengthOf = Callable[[Stage], int]


def nominal_length(graph: Stage) -> int:
    """The length if each stage that states one were a range of that length. Else a TypeError."""
    plan = Plan(rewrite(graph, stop=_as_range))
    return plan.length(plan.run(World.current()))


def states_length(graph: Stage) -> bool:
    return not graph.counted or any(isinstance(one, StatedLength) for one in walk(graph))


def _as_range(stage: Stage) -> Stage | None:
    if hasattr(stage, "nominal_length"):
        return Indexed((), range(stage.nominal_length(nominal_length)))
    if isinstance(stage, Stream) and isinstance(stage.data, Sized):
        return Indexed((), range(len(stage.data)))
    if stage.counted or not isinstance(stage, Header):
        return None
    try:
        nominal_length(stage.parent)
    except TypeError:
        limit = Indexed((), range(stage.limit))
        return limit if (options := sharding(stage)) is None else Shard((limit,), options)
    return None


@dataclass(frozen=True, eq=False)
class StatedLength(OneToOne):
    length: int

    name = "set_length"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Role.UNRECORDED}

    def nominal_length(self, of: LengthOf) -> int:
        return self.length

    def transform(self, items: Iterator[Any]) -> Iterator[Any]:
        return items
