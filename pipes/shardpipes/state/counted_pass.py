"""What stays the same during one pass over a counted pipe, and is slow to work out again."""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.core.traits import Behaviour
from shardpipes.core.view import View, lanes_for
from shardpipes.order.lanes import Lanes
from shardpipes.order.mixing import Phased
from shardpipes.order.steps import Steps
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_shuffle, is_skip
from shardpipes.stages.cycle import Cycle
from shardpipes.stages.joins import common_arrangement
from shardpipes.stages.shuffle import Shuffle
from shardpipes.state.header import header, is_sampled
from shardpipes.state.identity import Texts, mix_identity

_LAPS_KEPT = 2  # the lap at which a count starts, and the current one


class Laps(NamedTuple):
    """How a pipe delivers its named mix: whole laps of one order each, from a position on."""

    skipped: int
    shuffle: Shuffle | None  # the shuffle whose work the mix does


class CountedPass:
    """The steps and the mix's order of one pass, and the texts that identify its pipe.

    Each is worked out when it is first needed. A list may change between two passes, so every pass
    gets a new object.
    """

    def __init__(self, plan: Plan, run: Run) -> None:
        self.plan, self.run = plan, run
        self.order_on_lap = lru_cache(_LAPS_KEPT)(self._order_on_lap)
        self._identities: dict[World, tuple[dict[str, Any], dict[str, Any] | None]] = {}

    @cached_property
    def steps(self) -> Steps:
        return self.plan.steps(self.run)

    @cached_property
    def mix(self) -> tuple[list[View], Phased]:
        """The views of the named mix's inputs, and its order."""
        assert self.plan.mix is not None
        return self.plan.mix.stage.order(self.run)

    @cached_property
    def laps(self) -> Laps | None:
        """The laps, if the mix is at most shuffled, cycled and skipped, in that order."""
        assert self.plan.mix is not None
        stages, shuffle = self.plan.mix.positional, None
        if stages and is_shuffle(first := stages[0]) and first.is_done_by_mix(self.run):
            shuffle, stages = first, stages[1:]
        elif self.mix_lanes.count > 1:
            return None
        if stages and isinstance(stages[0], Cycle) and len(self.plan.mix.stage.phases) == 1:
            stages = stages[1:]
        if not all(is_skip(stage) or Behaviour.KEEPS_POSITIONS in stage.traits for stage in stages):
            return None
        return Laps(sum(stage.start for stage in stages if is_skip(stage)), shuffle)

    def _order_on_lap(self, lap: int) -> Phased:
        """The order in which one of `laps` takes from the mix's inputs."""
        assert self.plan.mix is not None
        assert self.laps is not None
        run, shuffle = self.run.on_lap(lap), self.laps.shuffle
        if shuffle:
            run = replace(run, mix_shuffle=shuffle.key(run))
        return self.plan.mix.stage.order(run)[1] if lap or shuffle else self.mix[1]

    @cached_property
    def mix_lanes(self) -> Lanes:
        """The lanes that the named mix's order is cut into before it is delivered."""
        lanes = common_arrangement(self.mix[0]).lanes
        return Lanes() if lanes is None else lanes_for(lanes, self.run)

    @property
    def is_in_order(self) -> bool:
        """Whether there is a named mix, and its samples are delivered in its own order."""
        mix = self.plan.mix
        return mix is not None and mix.keeps_positions and self.mix_lanes.count == 1

    def identities(self, world: World) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """A state's `header`, and its `mix_identity`."""
        if world not in self._identities:
            plan, batches, texts = self.plan, not self.plan.elastic, Texts()
            mix = mix_identity(plan, batches=batches, sampled=is_sampled(plan, world), texts=texts)
            self._identities[world] = header(plan, world, batches=batches, texts=texts), mix
        return self._identities[world]

    def __reduce__(self) -> tuple[Any, ...]:
        """Views can't be pickled, so a copy of a loader has None here, and begins a new pass."""
        return _nothing, ()


def _nothing() -> None:
    return None
