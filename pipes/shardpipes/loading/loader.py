"""`sp.DataLoader`."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, repeat
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import default_collate, default_convert

from shardpipes import checks
from shardpipes.loading.agreement import Agreement
from shardpipes.loading.checkpoint import Checkpoints, Progress
from shardpipes.loading.device import on_device
from shardpipes.loading.driver import Driver, guarded
from shardpipes.loading.hooks import TorchPipe
from shardpipes.loading.workers import Workers
from shardpipes.plan.switching import with_shuffle
from shardpipes.sources.recognise import recognise
from shardpipes.stages.base import Stage
from shardpipes.stages.batch import Batch, Collate
from shardpipes.stages.ranks import has_process_group
from shardpipes.stages.run import Run
from shardpipes.stages.shard import Shard, Sharding

T_co = TypeVar("T_co", covariant=True)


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

    sampler: "_EpochSetter"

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
        vars(self).update(dataset=pipe, sampler=_EpochSetter(self))  # torch forbids setting these

        self._driver = Driver(_batched(graph, batch_size, drop_last, collate_fn))
        self._plan = self._driver.plan
        self._workers = Workers(self._driver, options)
        self._agreement = Agreement()
        self._pipe_epochs = {one._driver.epochs: one._driver.epochs.names for one in (given, pipe)}
        self._progress = Progress(given._driver.epochs.named or 0)
        self._pass: weakref.ref[_Pass] | None = None
        self._following_epoch: int | None = None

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
            self._following_epoch = epoch
            return
        spent = running is None and self._pass is not None
        if epoch != self._progress.epoch or spent:
            if not spent and self._progress.steps and self._steps_left(self._progress):
                self._driver.warn(
                    f"set_epoch({epoch}) gives up the rest of the loaded epoch "
                    f"{self._progress.epoch}. To finish it, start your loop at loader.epoch."
                )
            self._progress = Progress(epoch)
        if running is None:
            self._pass = self._following_epoch = None
        else:
            running.progress = self._progress

    def state_dict(self, *, gather: bool = False) -> dict[str, Any]:
        """The place after the last delivered batch, as plain values.

        A counted pipe's state is the same on every rank. For other pipes, `gather=True` (a
        collective) collects the states of all ranks, for trainers that save only rank 0's.
        """
        self._follow_pipes()
        state = self._checkpoints().save(self._progress)
        if gather and not self._plan.counted and has_process_group():
            states: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(states, state)
            state = {name: value for one in [*states, state] for name, value in one.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on where `state` was saved, or raise `sp.StateError`."""
        self._follow_pipes()
        self._progress = self._checkpoints().load(state)
        self._pass = self._following_epoch = None

    def __len__(self) -> int:
        """The steps of this epoch on this rank: those delivered and those left."""
        progress = self._progress
        return progress.steps_before + self._plan.length(progress.aim(self._run()))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._follow_pipes()
        if self._pass is not None:
            self._advance()
        running = _Pass(self, self._progress)
        self._pass = weakref.ref(running)
        return running

    def _running(self) -> "_Pass | None":
        return None if self._pass is None else self._pass()

    def _advance(self) -> None:
        following = self._following_epoch
        self._progress = Progress(self._progress.epoch + 1 if following is None else following)
        self._pass = self._following_epoch = None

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

    def _batches(self, progress: Progress) -> Iterator[Any]:
        run = progress.aim(self._run())
        self._driver.advise(run)
        self._agreement.begin(self._plan, self._driver.world(), run)
        deliveries = self._workers.deliveries(run, dict(progress.workers), progress.turn)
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
        for delivered, (batch, place) in enumerate(moved, 1):
            self._agreement.step(delivered)
            record(*place)
            progress.steps += 1
            yield batch
        self._agreement.confirm()
        if self._progress is progress:
            self._advance()


class _Pass:
    """One epoch. Nothing starts before the first batch, so that `set_epoch` can re-aim it."""

    def __init__(self, loader: DataLoader[Any], progress: Progress) -> None:
        self.progress = progress
        self._loader = loader
        self._batches: Iterator[Any] | None = None

    @property
    def begun(self) -> bool:
        return self._batches is not None

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = guarded(self._loader._batches(self.progress))
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


class _EpochSetter:
    """Stands where trainers look for a `DistributedSampler`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        # Weak, so that dropping the loader stops its persistent workers at once.
        self._loader = weakref.proxy(loader)

    def set_epoch(self, epoch: int) -> None:
        running = self._loader._running()
        # Lightning names the epoch after iter(), and may have fetched a batch by then.
        if running is None or running.progress.epoch != epoch:
            self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[None]:
        return repeat(None)


def _as_pipe(dataset: Any) -> TorchPipe[Any]:
    return TorchPipe(Shard((recognise(dataset),), Sharding()))


def _batched(graph: Stage, batch_size: int | None, drop_last: bool, collate_fn: Any) -> Stage:
    if batch_size is not None:
        graph = Batch((graph,), checks.integer("batch_size", batch_size), drop_last)
    if collate_fn is None:
        collate_fn = default_convert if batch_size is None else default_collate
    return Collate((graph,), checks.function("collate_fn", collate_fn))
