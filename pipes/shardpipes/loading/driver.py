"""Starting passes over a graph of stages."""

import copy
import pickle
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import cloudpickle
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from shardpipes.errors import PipeOrderError
from shardpipes.loading.callers import refuse_accelerate_split
from shardpipes.loading.epochs import Epochs, Pass
from shardpipes.plan.plan import Plan
from shardpipes.plan.switching import is_meant_whole, with_shuffle
from shardpipes.stages.base import Stage
from shardpipes.stages.calling import inside_a_pipe
from shardpipes.stages.ranks import World, has_process_group
from shardpipes.stages.run import Run


class Driver:
    """All that is mutable about a pipe: its shuffle switch, its epochs and its warnings.

    It must not be a collection, or torch would pickle the user's data on every graph walk.
    """

    def __init__(self, graph: Stage, epoch: int | None = None) -> None:
        self.graph = graph
        self.epochs = Epochs(epoch)
        self._warned: set[str] = set()
        self._senders_world: World | None = None
        self._seed_is_shared = False

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.graph)

    def set_shuffle(self, enabled: bool) -> None:
        self.plan = Plan(with_shuffle(self.graph, enabled))
        self.graph = self.plan.graph

    def world(self) -> World:
        # A spawned worker has neither the process group nor the settings of its parent.
        if self._senders_world is not None and get_worker_info() is not None:
            return self._senders_world
        return World.current()

    def length(self) -> int:
        return self.plan.length(self.plan.run(self.world(), epoch=self.epochs.direct))

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"shardpipes: {message}", stacklevel=4)

    def advise(self, run: Run) -> None:
        """Raise and warn in the main process, before workers would each do so."""
        if inside_a_pipe():
            if run.ranks > 1:
                raise PipeOrderError(
                    "a sharded pipe is iterated inside another pipe, which would split it a "
                    "second time. Chain on it directly, call .unsharded() on it, or say "
                    "sp.source(..., presharded='all')."
                )
            return
        self._refuse_second_split()
        for message in self.plan.advice(self.world(), run):
            self.warn(message)

    def _refuse_second_split(self) -> None:
        # A pipe that is whole on purpose, as after `unsharded`, is Accelerate's to split.
        unsaid = not (self.graph.sharded or is_meant_whole(self.graph))
        if unsaid or self.plan.options.ranks.resolve(self.world())[1] > 1:
            refuse_accelerate_split()

    def next_run(self, **settings: Any) -> tuple[Run, Callable[[], None]]:
        """The next pass of this process, and what to call if it reaches its end."""
        info = get_worker_info()
        if info is not None and (inside_a_pipe() or not _splits_over_workers(info.dataset)):
            info = None
        place = (info.id, info.num_workers) if info else (0, 1)
        if (announced := self.epochs.take_loader_pass()) is not None:
            settings |= {"epoch": announced.epoch, "loader_seed": self._usable_seed(announced)}
            return self.plan.run(self.world(), *place, **settings), _nothing
        epoch = self.epochs.take_worker_epoch() if info else self.epochs.direct
        run = self.plan.run(self.world(), *place, epoch=epoch, **settings)
        if run.worker == 0:
            self.advise(run)
        if info is None:
            return run, lambda: self._finish(epoch)
        if self.plan.varies and self.epochs.named is None and run.worker == 0:
            self.warn(
                "the loader's hooks don't reach this pipe, so new workers repeat the same order "
                "in every epoch. Give the pipe straight to the loader, or call set_epoch(n) on "
                "it before each epoch."
            )
        return run, _nothing

    def _finish(self, epoch: int) -> None:
        if self.epochs.direct == epoch:
            self.epochs.direct += 1

    def _usable_seed(self, announced: Pass) -> int | None:
        return announced.loader_seed if self._seed_is_shared and not announced.named else None

    def announce(self, loader_seed: int) -> None:
        world = self.world()
        ranks = self.plan.options.ranks.resolve(world)[1]
        # torch broadcasts the seed over the default group, and not otherwise.
        self._seed_is_shared = ranks <= (dist.get_world_size() if has_process_group() else 1)
        self.advise(self.plan.run(world))
        self.epochs.announce(loader_seed)

    def __iter__(self) -> Iterator[Any]:
        run, finish = self.next_run()
        return guarded(self.plan.open(run).items, finish)

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_second_split()  # a spawned worker can't see who started it
        state = {name: value for name, value in self.__dict__.items() if name != "plan"}
        return state | {"graph": cloudpickle.dumps(self.graph), "_senders_world": self.world()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, graph=pickle.loads(state["graph"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Driver":
        twin = Driver(self.graph)
        twin.epochs = copy.deepcopy(self.epochs)
        return twin


def _splits_over_workers(dataset: Any) -> bool:
    """A map-style data set that reads a pipe in its `__getitem__` wants all of that pipe."""
    return isinstance(dataset, IterableDataset) or hasattr(dataset, "pipe_driver")


def _nothing() -> None:
    pass


def guarded(items: Iterator[Any], finish: Callable[[], None] = _nothing) -> Iterator[Any]:
    """`items`, made so that going on after an error does not look like the end of the epoch."""
    ended = False

    def body() -> Iterator[Any]:
        nonlocal ended
        yield from items
        ended = True
        finish()

    def epilogue() -> Iterator[Any]:
        if not ended:
            raise RuntimeError(
                "this pass stopped at an earlier error, and the rest of its samples were not "
                "delivered. To skip bad samples, pass on_error='skip' to the stage."
            )
        yield from ()

    return chain(body(), epilogue())
