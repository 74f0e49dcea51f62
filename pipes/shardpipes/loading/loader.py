"""`sp.DataLoader`."""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import default_collate, default_convert

from shardpipes import checks
from shardpipes.loading.agreement import Agreement
from shardpipes.loading.callers import caller_fetches_ahead
from shardpipes.loading.checkpoint import Checkpoints, Progress
from shardpipes.loading.device import on_device
from shardpipes.loading.driver import Driver, guarded
from shardpipes.loading.epoch_setter import EpochSetter
from shardpipes.loading.hooks import TorchPipe
from shardpipes.loading.lightning import FitLoop
from shardpipes.loading.workers import OPTIONS, Workers
from shardpipes.plan.plan import Plan
from shardpipes.plan.switching import with_shuffle
from shardpipes.sources.recognise import recognise
from shardpipes.stages.base import Stage
from shardpipes.stages.batch import Batch, Collate
from shardpipes.stages.ranks import has_process_group
from shardpipes.stages.run import Run
from shardpipes.stages.shard import Shard, Sharding

T_co = TypeVar("T_co", covariant=True)
# Stands between the fetched batches and their delivery, and may end the epoch early.
Gate: TypeAlias = Callable[[Iterator[Any]], Iterator[Any]]


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's `DataLoader` with equal steps, an exact `len`, and `state_dict()`.

    It takes torch's arguments, and `device=` to move each batch there. It works on its own copy
    of the pipe; any other data set is wrapped as `sp.source(dataset).sharding_filter()`. Each
    `iter()` is a new epoch, except the first after `load_state_dict`.

    >>> loader = sp.DataLoader(sp.source(range(6)).sharding_filter(), batch_size=2)
    >>> next(iter(loader))
    tensor([0, 1])
    >>> loader.load_state_dict(loader.state_dict())
    >>> list(loader)
    [tensor([2, 3]), tensor([4, 5])]
    """

    sampler: EpochSetter
    # Makes `accelerator.prepare` return the loader as it is, rather than split it again.
    _is_accelerate_prepared = True

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: None = None,
        batch_sampler: None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
    ) -> None:
        if sampler is not None or batch_sampler is not None:
            raise ValueError(
                "sp.DataLoader takes its order from the pipe. To keep a sampler, build torch's "
                "DataLoader and pass it to sp.prepare."
            )
        if not in_order:
            warnings.warn(
                "shardpipes: in_order=False is ignored, to keep resumes exact", stacklevel=2
            )
        self.device = None if device is None else torch.device(device)
        options: dict[str, Any] = {
            "num_workers": checks.integer("num_workers", num_workers, 0),
            # Only a copy from pinned memory can overlap compute.
            "pin_memory": pin_memory or (self.device is not None and self.device.type == "cuda"),
            "timeout": timeout,
            "worker_init_fn": worker_init_fn,
            "multiprocessing_context": multiprocessing_context,
            "generator": generator,
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
            "pin_memory_device": pin_memory_device,
        }
        given = dataset if isinstance(dataset, TorchPipe) else _as_pipe(dataset)
        graph = given._driver.graph
        if shuffle is not None:
            graph = with_shuffle(graph, checks.flag("shuffle", shuffle))
        pipe = type(given)(graph, given._driver.epochs.named)
        super().__init__(pipe, batch_size, collate_fn=collate_fn, drop_last=drop_last, **options)
        vars(self).update(dataset=pipe, sampler=EpochSetter(self))  # torch forbids setting these

        self._driver = Driver(_batched(graph, batch_size, drop_last, collate_fn))
        self._workers: Workers | None = None
        self._agreement = Agreement()
        self._pipe_epochs = {one._driver.epochs: one._driver.epochs.names for one in (given, pipe)}
        self._progress = Progress(given._driver.epochs.named or 0)
        self._pass: weakref.ref[_Pass] | None = None
        self._following_epoch: int | None = None
        # Whether the running pass's own epoch was named, and no batch was asked for since. A
        # new iter() then takes the place of that pass.
        self._named = False
        # Whether `_progress` comes from a state.
        self._loaded = False
        # The progress before the last batch, while a trainer holds that batch in reserve.
        self._before_reserve: Progress | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "collate_fn" and "_driver" in vars(self):
            raise ValueError("collate_fn can't be set once an sp.DataLoader is made; pass it in")
        if name == "num_workers" and "_progress" in vars(self) and self._progress.steps:
            raise ValueError(
                "num_workers can't be set mid-epoch, as the state depends on it; "
                "load the state into a new sp.DataLoader"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts its own workers, and goes on with the next pass."""
        progress = copy.deepcopy(self._upcoming())
        fresh = {"_pass": None, "_following_epoch": None, "_before_reserve": None, "_named": False}
        return vars(self) | fresh | {"_progress": progress, "_workers": None, "sampler": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, sampler=EpochSetter(self))

    @property
    def _plan(self) -> Plan:
        return self._driver.plan

    @property
    def epoch(self) -> int:
        """The epoch that is being delivered, or else the one that comes next."""
        self._follow_pipes()
        return self._progress.epoch

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass. Naming the epoch of a loaded state keeps its position."""
        epoch = checks.integer("epoch", epoch, 0)
        running = self._running()
        if running is not None and running.begun:
            self._following_epoch, self._named = epoch, False
            return
        spent = running is None and self._pass is not None and not self._named
        if epoch != self._progress.epoch or spent:
            unfinished = self._progress.steps and self._steps_left(self._progress)
            if self._loaded and not spent and unfinished:
                self._driver.warn(
                    f"set_epoch({epoch}) gives up the rest of the loaded epoch "
                    f"{self._progress.epoch}. To finish it, start your loop at loader.epoch."
                )
            self._move_to(Progress(epoch))
        if running is not None:
            self._pass, self._named = weakref.ref(running), True
            running.progress = self._progress

    def state_dict(self, *, gather: bool = False) -> dict[str, Any]:
        """The place after the last delivered batch, as plain values.

        A counted pipe's state is the same on every rank. For other pipes, `gather=True` (a
        collective) collects the states of all ranks, for trainers that save only rank 0's.
        """
        self._follow_pipes()
        state = self._checkpoints().save(self._before_reserve or self._progress)
        if gather and not self._plan.counted and has_process_group():
            states: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(states, state)
            state = {name: value for one in [*states, state] for name, value in one.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on where `state` was saved, or raise `sp.StateError`."""
        self._follow_pipes()
        self._move_to(self._checkpoints().load(state))
        self._loaded = True

    def __len__(self) -> int:
        """The steps of this epoch on this rank: those delivered and those left."""
        self._follow_pipes()
        over = self._running() is None or self._following_epoch is not None
        return self._length(self._upcoming() if over else self._progress)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._new_pass(iter)

    def _new_pass(self, gate: Gate) -> Iterator[Any]:
        self._follow_pipes()
        if self._pass is not None:
            self._move_to(self._upcoming())
        running = _Pass(self, self._progress, gate)
        self._pass = weakref.ref(running)
        return running

    def _running(self) -> "_Pass | None":
        return None if self._pass is None else self._pass()

    def _upcoming(self) -> Progress:
        """Where the next `iter()` would begin."""
        if self._pass is None:
            return self._progress
        following = self._following_epoch
        if self._named and following is None:
            return copy.deepcopy(self._progress)
        return Progress(self._progress.epoch + 1 if following is None else following)

    def _move_to(self, progress: Progress) -> None:
        self._progress = progress
        self._pass = self._following_epoch = self._before_reserve = None
        self._named = self._loaded = False

    def _length(self, progress: Progress) -> int:
        return progress.steps_before + self._plan.length(progress.aim(self._run()))

    @property
    def _sized(self) -> bool:
        return self._plan.counted and not self._plan.root.endless

    def _started_workers(self) -> Workers:
        # Trainers and users set attributes such as worker_init_fn on a finished loader.
        options = {name: getattr(self, name) for name in OPTIONS}
        if self._workers is None or self._workers.given != options:
            self._workers = Workers(self._driver, options)
        return self._workers

    def _follow_pipes(self) -> None:
        """Act on a `set_epoch` that was called on the pipe rather than on the loader."""
        for epochs, names in self._pipe_epochs.items():
            if epochs.names != names and epochs.named is not None:
                self._pipe_epochs[epochs] = epochs.names
                self.set_epoch(epochs.named)

    def _run(self) -> Run:
        workers = max(self.num_workers, 1)
        return self._plan.run(self._driver.world(), 0, workers, tracked=not self._plan.counted)

    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self._plan, self._driver.world(), self._run())

    def _steps_left(self, progress: Progress) -> bool:
        return not self._plan.counted or self._plan.steps(progress.aim(self._run())).count > 0

    def _batches(self, progress: Progress, gate: Gate) -> Iterator[Any]:
        run = progress.aim(self._run())
        self._driver.advise(run)
        self._agreement.begin(self._plan, self._driver.world(), run)
        if self._sized and (fit := FitLoop.training_on(self.sampler)):
            fit.end_epoch_at(fit.fetched + self._plan.length(run))
        one_in_reserve = caller_fetches_ahead()
        deliveries = self._started_workers().deliveries(run, dict(progress.workers), progress.turn)
        if self._plan.counted:
            deliveries = islice(deliveries, self._plan.steps(run).of_rank(run.rank))
        batches = ((batch, (worker, state)) for worker, batch, state in deliveries)

        def record(worker: int, state: Any) -> None:
            progress.workers[worker], progress.turn = state, (worker + 1) % run.workers

        if progress.replay:
            for _, place in islice(batches, progress.steps):
                record(*place)
            progress.replay = False
        moved = batches if self.device is None else on_device(batches, self.device)
        for delivered, (batch, place) in enumerate(gate(moved), 1):
            self._agreement.step(delivered)
            if one_in_reserve and self._progress is progress:
                self._before_reserve = replace(progress, workers=dict(progress.workers))
            record(*place)
            progress.steps += 1
            yield batch
        self._agreement.confirm()
        if self._progress is progress:
            self._move_to(self._upcoming())


class _Pass:
    """One epoch. Nothing starts before the first batch, so that `set_epoch` can re-aim it."""

    def __init__(self, loader: DataLoader[Any], progress: Progress, gate: Gate) -> None:
        self.progress = progress
        self._loader, self._gate = loader, gate
        self._batches: Iterator[Any] | None = None

    @property
    def begun(self) -> bool:
        return self._batches is not None

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        loader = self._loader
        if loader._named and loader._progress is self.progress:
            loader._named, loader._following_epoch = False, None
        if self._batches is None:
            self._batches = guarded(loader._batches(self.progress, self._gate))
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def _as_pipe(dataset: Any) -> TorchPipe[Any]:
    return TorchPipe(Shard((recognise(dataset),), Sharding()))


def _batched(graph: Stage, batch_size: int | None, drop_last: bool, collate_fn: Any) -> Stage:
    if batch_size is not None:
        graph = Batch((graph,), checks.integer("batch_size", batch_size), drop_last)
    if collate_fn is None:
        collate_fn = default_convert if batch_size is None else default_collate
    return Collate((graph,), checks.function("collate_fn", collate_fn))
