"""The mutable state of a pipe: its current stages, its epoch, and the warnings it has given."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch.utils.data import get_worker_info

from shardpipes import settings
from shardpipes.core.graph import written
from shardpipes.core.ranks import World, has_process_group
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.errors import warn
from shardpipes.plan import advice
from shardpipes.plan.plan import Plan
from shardpipes.plan.switching import is_meant_whole, with_shuffle
from shardpipes.runtime import loader_pass, pickling
from shardpipes.runtime.epoch_channel import EpochChannel
from shardpipes.runtime.held import attributes_of
from shardpipes.runtime.loader_pass import LoaderPass, PassCounter
from shardpipes.runtime.rank_check import EpochCheck, channel
from shardpipes.stages.batch import Batch
from shardpipes.state.clock import EpochClock
from shardpipes.torch_compat import hooks
from shardpipes.torch_compat.torch_iterators import Batching


class PipeRuntime:
    """Holds a pipe's stages, which are immutable, and everything about the pipe that changes.

    This class must not be a collection, or torch would pickle the user's data each time it walks
    the graph of DataPipes.
    """

    def __init__(self, graph: Stage, epoch: int | None = None) -> None:
        self.graph = graph
        # Direct iteration and torch's DataLoader count their epochs separately.
        self.clock, self.torch_loader_clock = EpochClock(epoch), EpochClock(epoch)
        self.epoch_channel = EpochChannel()
        self.passes = PassCounter()  # It counts the passes that torch's loader does not announce.
        self._epoch_check = EpochCheck()
        self.epoch_of_indices: int | None = None  # That in which torch's `Subset` first used it.
        # Identifies this pipe even in the deep copy that torch's IterableWrapper makes per pass.
        self.lineage = os.urandom(8)
        self._plans: dict[tuple[bool | None, Batching | None], Plan] = {}
        self._warned: set[str] = set()
        self._senders_world: World | None = None  # That of the process which pickled this.

    @property
    def plan(self) -> Plan:
        return self._plans.get((None, None)) or self.plan_with()

    def plan_with(self, shuffle: bool | None = None, batching: Batching | None = None) -> Plan:
        """The plan of the pipe with a loader's `shuffle=` applied, and then its batches."""
        if (shuffle, batching) not in self._plans:
            graph = self.graph if shuffle is None else with_shuffle(self.graph, shuffle)
            batched = graph if batching is None else Batch((graph,), *batching)
            self._plans[shuffle, batching] = Plan(batched)
        return self._plans[shuffle, batching]

    def set_shuffle(self, enabled: bool) -> None:
        self.replace(with_shuffle(self.graph, enabled))

    def replace(self, graph: Stage) -> None:
        self._plans = {(None, None): Plan(graph)}
        self.graph = graph

    def set_epoch(self, epoch: int) -> None:
        self.clock.set_epoch(epoch)
        self.torch_loader_clock.set_epoch(epoch)
        self.epoch_channel.set_epoch(epoch)

    def count_pass(self, loader_pass: LoaderPass) -> None:
        """In the main process, make the epoch of `loader_pass` the next one for torch's loader."""
        clock, is_new = self.torch_loader_clock, loader_pass is not self.passes.latest
        self.catch_up(loader_pass.number or 0)
        has_state = clock is self.clock  # That is so for `as_dataset()`.
        loaded = self.epoch_channel.newly_loaded_epoch() if has_state and is_new else None
        if loaded is not None and clock.last_set is None:
            self.passes.note_resume(loaded)
        self.passes.begin(loader_pass, clock)
        if is_new and self._splits_a_varying_order():
            # The main process does not see the steps, so each pass checks the one before.
            loader_pass.error = self._epoch_check.error() or loader_pass.error
            name = channel(written(self.graph), self.plan.options.ranks.group)
            self._epoch_check.begin(name, f"epoch {clock.upcoming}")
        if loader_pass.persistent or has_state:
            self.epoch_channel.connect()

    def _splits_a_varying_order(self) -> bool:
        """Whether the ranks of a process group would lose samples by being in different epochs."""
        if not (has_process_group() and self.graph.sharded and self.plan.varies):
            return False
        return self.plan.options.ranks.resolve(self.world())[1] > 1

    def catch_up(self, passes: int) -> None:
        """Start a new pipe at the epoch of a data set that has had this many passes without it.

        A data set that builds its pipe in `__iter__` thus gets new orders. If it gives that pipe a
        seed or an epoch, those alone decide.
        """
        clock = self.torch_loader_clock
        if passes and self.passes.latest is None and clock.last_set is None:
            clock.upcoming = max(clock.upcoming, passes if self.plan.seed is None else 0)

    def world(self) -> World:
        # A spawned worker has neither the process group nor the settings of its parent.
        if self._senders_world is not None and get_worker_info() is not None:
            return self._senders_world
        return World.current()

    def length(self) -> int:
        return self.plan.length(self.plan.run(self.world(), epoch=self.clock.upcoming))

    def warn(self, message: str) -> None:
        """Warn, unless this pipe has given the same warning before."""
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def advise(self, run: Run, *, on_ranks: bool = True, plan: Plan | None = None) -> None:
        """Load the sources' indexes, and give the errors and warnings that apply to `run`.

        The main process calls this first, so that its workers don't each do the same. `on_ranks`
        says that a loader delivers the pipe's items, so that the ranks must not all get the same.
        """
        plan = plan or self.plan
        self._refuse_second_split()
        about_ranks = list(advice.on_ranks(plan, self.world())) if on_ranks else []
        plan.load(run)
        for message in chain(
            about_ranks,
            advice.on_stages(
                plan, run.of_lane(0) if run.lanes_differ_from_workers and not plan.counted else run
            ),
        ):
            self.warn(message)

    def advise_on_steps(self, plan: Plan, run: Run) -> None:
        """Warn of uneven ranks under torch's loader, which can't level an uncounted pipe."""
        for message in advice.on_steps(plan, run):
            self.warn(message)

    def _refuse_second_split(self) -> None:
        """Raise if a trainer is splitting over the ranks a pipe that it must not split."""
        # Accelerate may split a pipe that is deliberately unsplit, as after `unsharded`.
        unspecified = not (self.graph.sharded or is_meant_whole(self.graph))
        if unspecified or self.plan.options.ranks.resolve(self.world())[1] > 1:
            hooks.refuse_split()

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_second_split()  # A spawned worker can't see which trainer started it.
        state: dict[str, Any] = self.__dict__ | {"_plans": {}}
        if get_spawning_popen() is not None:
            if (new_pass := loader_pass.for_new_worker()) is not None:
                self.count_pass(new_pass)
            state["parent"] = settings.current, new_pass
        return state | {"graph": pickling.dumps(self.graph), "_senders_world": self.world()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (parent := state.pop("parent", None)) is not None:
            settings.adopt(parent[0])
            loader_pass.adopt(parent[1])
        self.__dict__.update(state, graph=pickling.loads(state["graph"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PipeRuntime":
        clone = PipeRuntime(self.graph)
        clone.lineage, clone.passes = self.lineage, copy.copy(self.passes)
        clone.clock, clone.torch_loader_clock = copy.deepcopy(
            (self.clock, self.torch_loader_clock), memo
        )
        if loader_pass.calling_loader() is not None:
            clone.epoch_channel = self.epoch_channel.for_copy()
        return clone


@contextmanager
def replacing(
    runtimes: list[PipeRuntime], change: Callable[[list[Stage]], list[Stage]]
) -> Iterator[bool]:
    """Change the stages of pipes, and yield whether any differ. An error in the block undoes it."""
    before = [runtime.graph for runtime in runtimes]
    if (after := change(before)) == before:
        yield False
        return
    try:
        for runtime, graph in zip(runtimes, after, strict=True):
            runtime.replace(graph)
        yield True
    except BaseException:
        for runtime, graph in zip(runtimes, before, strict=True):
            runtime.replace(graph)
        raise


def runtime_of(dataset: Any) -> PipeRuntime | None:
    """The runtime of a pipe or of a `pipe.as_dataset()`, or None for any other data set."""
    runtime = attributes_of(dataset).get("_runtime")
    return runtime if isinstance(runtime, PipeRuntime) else None
