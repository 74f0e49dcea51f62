"""The nominal length: the `len` that torchdata gives a pipe whose true length is unknown.

It may be wrong, as `set_length` accepts any number, so no split or state depends on it. A stage
supplies one with a method `nominal_length(of)`, where `of(stage)` gives that of another stage.
"""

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
from shardpipes.stages.cache import Cache
from shardpipes.stages.elementwise import OneToOne
from shardpipes.stages.positional import Header
from shardpipes.stages.shard import Shard

LengthOf = Callable[[Stage], int]


def nominal_length(graph: Stage) -> int:
    """Return the nominal length of a graph, or raise TypeError if it has none.

    Each stage that states a length is replaced by a range of that length, and the result is
    counted.
    """
    plan = Plan(rewrite(graph, stop=_as_range))
    return plan.length(plan.run(World.current()))


def uses_nominal_length(graph: Stage) -> bool:
    """Whether `len` should try the nominal length before the exact one."""
    return not graph.counted or any(isinstance(stage, StatedLength) for stage in walk(graph))


def _as_range(stage: Stage) -> Stage | None:
    """Return a range as long as the stage claims to be, or None if it claims no length."""
    if hasattr(stage, "nominal_length"):
        return Indexed((), range(stage.nominal_length(nominal_length)))
    if isinstance(stage, Stream) and isinstance(stage.data, Sized):
        return Indexed((), range(len(stage.data)))
    if isinstance(stage, Cache) and not stage.counted:
        return _as_long_as_held(stage)
    if stage.counted or not isinstance(stage, Header):
        return None
    try:
        nominal_length(stage.parent)
    except TypeError:
        limit = Indexed((), range(stage.limit))
        return limit if (options := sharding(stage)) is None else Shard((limit,), options)
    return None


def _as_long_as_held(cache: Cache) -> Stage | None:
    """Return a range as long as the pass that this process has cached, or None before that."""
    plan = Plan(cache)
    planned = [stage for stage in plan.stages if isinstance(stage, Cache)][-1]
    length = planned.held_length(plan.run(World.current()))
    return None if length is None else Indexed((), range(length))


def total_of_lengths(graph: Stage) -> int:
    """Run through this rank's items, and add up their lengths."""
    plan = Plan(graph)
    if plan.root.endless:
        raise TypeError("the pipe has no len(), because it never ends")
    return sum(map(len, plan.open(plan.run(World.current())).items))


@dataclass(frozen=True, eq=False)
class StatedLength(OneToOne):
    """The stage of `set_length`, which changes only what `len` returns."""

    length: int

    name = "set_length"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Role.UNRECORDED}

    def nominal_length(self, of: LengthOf) -> int:
        return self.length

    def transform(self, items: Iterator[Any]) -> Iterator[Any]:
        return items
