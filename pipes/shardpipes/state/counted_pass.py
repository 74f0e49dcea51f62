"""What stays the same during one pass over a counted pipe, and is slow to work out again."""

from functools import cached_property
from typing import Any

from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.core.view import View, lanes_for
from shardpipes.order.lanes import Lanes
from shardpipes.order.mixing import Phased
from shardpipes.order.steps import Steps
from shardpipes.plan.plan import Plan
from shardpipes.stages.joins import common_arrangement
from shardpipes.state.header import header, is_sampled
from shardpipes.state.identity import Texts, mix_identity


class CountedPass:
    """The steps and the mix's order of one pass, and the texts that identify its pipe.

    Each is worked out when it is first needed. A list may change between two passes, so every pass
    gets a new object.
    """

    def __init__(self, plan: Plan, run: Run) -> None:
        self.plan, self.run = plan, run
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
