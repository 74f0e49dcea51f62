"""All that is mutable about a pipe: its shuffle switch, its epochs and its warnings."""

import copy
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch.utils.data import get_worker_info

from shardpipes import settings
from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.errors import warn
from shardpipes.plan import advice
from shardpipes.plan.plan import Plan
from shardpipes.plan.switching import is_meant_whole, with_shuffle
from shardpipes.runtime import pickling
from shardpipes.runtime.epoch_channel import EpochChannel
from shardpipes.state.clock import EpochClock
from shardpipes.torch_compat import hooks


class PipeRuntime:
    """It must not be a collection, or torch would pickle the user's data on every graph walk."""

    def __init__(self, graph: Stage, epoch: int | None = None) -> None:
        self.graph = graph
        # Direct iteration and stock loaders count apart.
        self.clock, self.torch_loader_clock = EpochClock(epoch), EpochClock(epoch)
        self.epoch_channel = EpochChannel()
        self.in_fullsync = False
        # Survives the copy that torch's IterableWrapper makes for each pass.
        self.lineage = os.urandom(8)
        self._warned: set[str] = set()
        self._senders_world: World | None = None

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.graph)

    def set_shuffle(self, enabled: bool) -> None:
        self.replace(with_shuffle(self.graph, enabled))

    def replace(self, graph: Stage) -> None:
        self.plan = Plan(graph)
        self.graph = graph

    def set_epoch(self, epoch: int) -> None:
        self.clock.name(epoch)
        self.torch_loader_clock.name(epoch)
        self.epoch_channel.name(epoch)

    def world(self) -> World:
        # A spawned worker has neither the process group nor the settings of its parent.
        if self._senders_world is not None and get_worker_info() is not None:
            return self._senders_world
        return World.current()

    def length(self) -> int:
        return self.plan.length(self.plan.run(self.world(), epoch=self.clock.upcoming))

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def advise(self, run: Run, *, on_ranks: bool = True, lanes: int | None = None) -> None:
        """Raise and warn in the main process, before workers would each do so."""
        plan = self.plan
        self._refuse_second_split()
        plan.load(run)
        for message in chain(
            advice.on_ranks(plan, self.world()) if on_ranks else (),
            () if self.in_fullsync else advice.on_steps(plan, run),
            advice.on_stages(plan, run.of_lane(0) if run.hosts_lanes and not plan.counted else run),
            advice.on_lanes(plan, run) if lanes else (),
        ):
            self.warn(message)

    def _refuse_second_split(self) -> None:
        # A pipe that is whole on purpose, as after `unsharded`, is Accelerate's to split.
        unsaid = not (self.graph.sharded or is_meant_whole(self.graph))
        if unsaid or self.plan.options.ranks.resolve(self.world())[1] > 1:
            hooks.refuse_split()

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_second_split()  # a spawned worker can't see who started it
        state = {name: value for name, value in self.__dict__.items() if name != "plan"}
        state["settings"] = settings.current if get_spawning_popen() else None
        return state | {"graph": pickling.dumps(self.graph), "_senders_world": self.world()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (of_parent := state.pop("settings", None)) is not None:
            settings.adopt(of_parent)
        self.__dict__.update(state, graph=pickling.loads(state["graph"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PipeRuntime":
        twin = PipeRuntime(self.graph)
        twin.lineage = self.lineage
        twin.clock, twin.torch_loader_clock = copy.deepcopy(
            (self.clock, self.torch_loader_clock), memo
        )
        return twin


def runtime_of(dataset: Any) -> PipeRuntime | None:
    """The driver of a pipe, or of one of our own data sets over a pipe."""
    runtime = getattr(dataset, "__dict__", {}).get("_runtime")
    return runtime if isinstance(runtime, PipeRuntime) else None


def guarded(items: Iterator[Any], finish: Callable[[], None] | None = None) -> Iterator[Any]:
    """`items`, made so that going on after an error does not look like the end of the epoch."""
    ended = False

    def body() -> Iterator[Any]:
        nonlocal ended
        yield from items
        ended = True
        if finish is not None:
            finish()

    def epilogue() -> Iterator[Any]:
        if not ended:
            raise RuntimeError(
                "this pass stopped at an earlier error, and the rest of its samples were not "
                "delivered. To skip bad samples, pass on_error='skip' to the stage."
            )
        yield from ()

    return chain(body(), epilogue())
