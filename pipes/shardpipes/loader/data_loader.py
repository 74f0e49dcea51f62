"""`sp.DataLoader`: its arguments and public methods. `epoch_loop.py` does the work."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, overload

import numpy as np
import torch

from shardpipes import checks
from shardpipes.callstack import calling_module
from shardpipes.core.stage import Stage
from shardpipes.errors import warn
from shardpipes.loader import worker_count
from shardpipes.loader.deliveries import Delivery
from shardpipes.loader.device import on_device
from shardpipes.loader.epoch_iterator import PassSetup
from shardpipes.loader.epoch_loop import EpochLoop
from shardpipes.loader.epoch_sampler import EpochSampler
from shardpipes.loader.hub_commits import HubCommits
from shardpipes.plan.rules import check_batches_of_one
from shardpipes.plan.switching import with_own_sources, with_shuffle
from shardpipes.runtime.job import job
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.runtime.torch_loader import BasePipe
from shardpipes.sources.recognise import recognise
from shardpipes.stages.batch import Batch
from shardpipes.stages.columns.collate import Collate, collate_rows, convert_item
from shardpipes.stages.shard import Shard, Sharding
from shardpipes.state.clock import EpochClock
from shardpipes.torch_compat import hooks
from shardpipes.torch_compat.torch_internals import force_attributes
from shardpipes.workers.pool import OPTIONS, Workers

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)


class _Options(TypedDict, total=False):
    """The arguments that don't affect the type of a batch."""

    num_workers: int | Literal["auto"]
    pin_memory: bool
    drop_last: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    generator: torch.Generator | None
    prefetch_factor: int | None
    persistent_workers: bool
    device: torch.device | str | int | None
    lanes: int | None
    worker_type: Literal["process", "thread", "ray"]


class DataLoader(torch.utils.data.DataLoader[Any], Generic[T_co]):
    """torch's `DataLoader` with equal steps, an exact `len`, and `state_dict()`.

    Under a process group all ranks make equally many steps, and every sample comes once. Each
    `iter()` is a new epoch, except the first after `load_state_dict` or `skip`. A first pass that
    takes only one batch, such as `next(iter(loader))`, does not count.

    Args:
        dataset: A pipe, of which the loader takes its own copy. Any other data set is wrapped as
            `sp.source(dataset).sharding_filter()`.
        batch_size: The samples in a batch on one rank, or None if the pipe makes the batches.
        shuffle: Switch the pipe's shuffles on or off. None leaves them as they are.
        sampler: Must be None. To keep a sampler, use `sp.prepare`.
        batch_sampler: Must be None too.
        num_workers: The workers of this rank. With 0, batches are made in this process. "auto"
            takes the number from this rank's share of the cores.
        collate_fn: Turns a list of samples into a batch. With `batch_size=None`, it gets each item.
        pin_memory: Put tensors in pinned memory. A CUDA `device` implies it.
        drop_last: Leave out a last step that is not full.
        timeout: The most seconds to wait for a batch, with or without workers; 0 is no limit.
        worker_init_fn: Is called in each new worker, with its number.
        multiprocessing_context: How workers start, such as "spawn".
        generator: Its seed counts in place of `torch.manual_seed`'s. See docs/reference/workers.md.
        prefetch_factor: The batches that each worker makes ahead. By default that is as many as
            fit into 64 MiB, from 2 to 64.
        persistent_workers: Keep the workers from epoch to epoch.
        pin_memory_device: As in torch.
        in_order: False is ignored with a warning, to keep resumes exact.
        device: Move each batch there.
        lanes: Split the pipe into this many streams, so that it gives the same batches on any
            number of ranks and workers. See docs/reference/lanes.md.
        worker_type: "process", "thread", or "ray" for actors anywhere in a Ray cluster (see
            docs/reference/ray.md). The batches and states are the same.

    Examples:
        >>> loader = sp.DataLoader(sp.source(range(6)).sharding_filter(), batch_size=2)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> loader.load_state_dict(loader.state_dict())
        >>> list(loader)
        [tensor([2, 3]), tensor([4, 5])]
    """

    sampler: EpochSampler

    @overload
    def __init__(
        self: "DataLoader[U]",
        dataset: BasePipe[T],
        batch_size: int = 1,
        shuffle: bool | None = None,
        *,
        collate_fn: Callable[[list[T]], U],
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "DataLoader[U]",
        dataset: BasePipe[T],
        batch_size: None,
        shuffle: bool | None = None,
        *,
        collate_fn: Callable[[T], U],
        **options: Unpack[_Options],
    ) -> None: ...

    @overload  # torch turns arrays into tensors.
    def __init__(
        self: "DataLoader[Any]",
        dataset: BasePipe[np.ndarray[Any, Any]],
        batch_size: None,
        shuffle: bool | None = None,
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "DataLoader[T]",
        dataset: BasePipe[T],
        batch_size: None,
        shuffle: bool | None = None,
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "DataLoader[Any]",
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: None = None,
        batch_sampler: None = None,
        num_workers: int | Literal["auto"] = 0,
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
        lanes: int | None = None,
        worker_type: Literal["process", "thread", "ray"] = "process",
    ) -> None: ...

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: None = None,
        batch_sampler: None = None,
        num_workers: int | Literal["auto"] = 0,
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
        lanes: int | None = None,
        worker_type: Literal["process", "thread", "ray"] = "process",
    ) -> None:
        if sampler is not None or batch_sampler is not None:
            raise ValueError(
                "sp.DataLoader takes its order from the pipe. To keep a sampler, build torch's "
                "DataLoader and pass it to sp.prepare."
            )
        if not in_order:
            warn("in_order=False is ignored, to keep resumes exact")
        self.device = None if device is None else torch.device(device)
        options: dict[str, Any] = {
            "num_workers": worker_count.checked(num_workers),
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
        original = dataset if isinstance(dataset, BasePipe) else _as_pipe(dataset)
        graph, epoch = original._runtime.graph, original._runtime.clock.last_set
        if shuffle is not None:
            graph = with_shuffle(graph, checks.flag("shuffle", shuffle))
        pipe = type(original)(graph, epoch)
        if collate_fn is None:
            collate_fn = convert_item if batch_size is None else collate_rows
        super().__init__(pipe, batch_size, collate_fn=collate_fn, drop_last=drop_last, **options)
        # torch has put 2 in place of None.
        self.prefetch_factor = prefetch_factor

        # `set_epoch` on the user's pipe, or on `loader.dataset`, applies to this loader too.
        clock = EpochClock(epoch)
        for followed in (original, pipe):
            clock.follow(followed._runtime.clock)
        runtime = PipeRuntime(_batched(graph, batch_size, drop_last, collate_fn))
        if (lanes := checks.optional_integer("lanes", lanes)) is not None:
            runtime.plan.check_lanes()
        self.worker_type = checks.choice("worker_type", worker_type, ("process", "thread", "ray"))
        self._refuse_auto_on_ray(num_workers)
        if worker_type == "thread" and num_workers:
            runtime.plan.check_threads()
        self._epoch_loop = EpochLoop(
            runtime, clock, self.num_workers, lanes, splits_unasked=original is not dataset
        )
        self._workers: Workers | None = None
        self._commits = HubCommits(runtime, pipe)
        force_attributes(self, dataset=pipe, sampler=EpochSampler(self, self._epoch_loop))
        hooks.mark_prepared(self)
        self._has_auto_workers = self._may_recount = num_workers == "auto"
        self._recount_workers()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "collate_fn" and "_epoch_loop" in vars(self):
            raise ValueError(
                "collate_fn can't be set once an sp.DataLoader is made; pass it to the constructor"
            )
        if name == "num_workers" and "_epoch_loop" in vars(self):
            if self._epoch_loop.progress.steps:
                raise ValueError(
                    "num_workers can't be set mid-epoch; load the state into a new sp.DataLoader"
                )
            self._refuse_auto_on_ray(value)
            self._has_auto_workers = self._may_recount = value == "auto"
            self._epoch_loop.workers = worker_count.checked(value)
            super().__setattr__(name, self._epoch_loop.workers)
            self._recount_workers()
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts its own workers, and begins where this loader's next iterator would."""
        return vars(self) | {
            "_epoch_loop": copy.copy(self._epoch_loop),
            "_workers": None,
            "sampler": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        force_attributes(self, **state | {"sampler": EpochSampler(self, state["_epoch_loop"])})

    @property
    def lanes(self) -> int | None:
        """The `lanes=` that the loader was made with.

        Examples:
            >>> sp.DataLoader(sp.source(range(8)).filter(bool), lanes=4).lanes
            4
        """
        return self._epoch_loop.lanes

    @property
    def epoch(self) -> int:
        """The epoch that is being delivered, or else the one that comes next.

        Examples:
            >>> loader = sp.DataLoader(range(4))
            >>> _ = list(loader)
            >>> loader.epoch
            1
        """
        return self._updated_epoch_loop().progress.epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the next epoch. Setting the epoch of a loaded state keeps its position.

        Args:
            epoch: Its number, from 0. With the seed, it decides the order.

        Examples:
            >>> loader = sp.DataLoader(range(4), shuffle=True)
            >>> loader.set_epoch(3)
            >>> loader.epoch
            3
        """
        epoch_loop = self._epoch_loop
        # Some trainers count from epoch 0 again when they resume a loader that has no length.
        misnumbered = epoch_loop.resumed and hooks.resumes_in_epoch_zero(calling_module())
        if misnumbered and not epoch_loop.plan.sized:
            return
        epoch_loop.set_epoch(checks.integer("epoch", epoch, 0))

    def state_dict(self, *, gather: bool = False) -> dict[str, Any]:
        """Return the position after the last delivered batch, as a dict of plain values.

        The state of any one rank is complete, and resumes on any number of ranks and workers. It is
        no collective, so one rank may call this alone.

        Args:
            gather: Take each rank's position as it is now, and not at this rank's step. This is a
                collective, and is needed only if the ranks stand at different steps.

        Examples:
            >>> import json
            >>> state = sp.DataLoader(range(4)).state_dict()
            >>> json.loads(json.dumps(state)) == state
            True
        """
        return self._updated_epoch_loop().save(gather=gather)

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], allow_changes: bool = False
    ) -> None:
        """Make the next iterator continue where `state` was saved, or raise `sp.StateError`.

        Data on the Hugging Face Hub is then read at the commit that `state` was saved at.

        Args:
            state: From `state_dict`. Without a process group, a list of the states of all ranks.
            allow_changes: Continue although a mix with names has other weights or inputs, or, at
                the end of an epoch, although the data or the stages differ. A warning says what
                changed.

        Examples:
            >>> loader, resumed = (sp.DataLoader(range(4), batch_size=2) for _ in range(2))
            >>> _ = next(iter(loader))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> list(resumed)
            [tensor([2, 3])]
        """
        allow_changes = checks.flag("allow_changes", allow_changes)
        epoch_loop = self._updated_epoch_loop()
        with self._commits.loading(state, allow_changes=allow_changes):
            epoch_loop.load(state, allow_changes=allow_changes)

    def skip(self, n: int) -> None:
        """Skip the next `n` batches, into later epochs if necessary.

        A running iterator continues from there, or else the next one does, and `state_dict` gives
        that position. A counted pipe seeks; any other makes the batches and drops them.

        Args:
            n: The number of batches to skip. Call this on every rank.

        Examples:
            >>> loader = sp.DataLoader(range(8), batch_size=2)
            >>> loader.skip(3)
            >>> list(loader)
            [tensor([6, 7])]
        """
        self._updated_epoch_loop().skip(checks.integer("n", n, 0), self._current_workers())

    def batch_at(self, step: int) -> T_co:
        """This rank's batch at a step of `self.epoch`. The loader does not move.

        A counted pipe seeks; any other makes the batches before it too.

        Args:
            step: Counted from 0, at the start of the epoch.

        Examples:
            >>> sp.DataLoader(range(8), batch_size=2).batch_at(2)
            tensor([4, 5])
        """
        step = checks.integer("step", step, 0)
        batch: T_co = self._updated_epoch_loop().batch_at(step, self._spare_workers())
        if self.device is not None:
            batch = next(on_device([(batch, ())], self.device))[0]
        return batch

    def stats(self) -> dict[str, Any]:
        """Return this rank's statistics, as plain values.

        `"sources"` has the `"items"`, `"size"` and `"laps"` that were delivered from each named
        input of a mix, over all epochs and resumes. `"wait_seconds"` is how long this loader has
        kept its caller waiting for batches. `"repeated"` counts the items that it has delivered a
        second time, so that this rank had a last step; see `remainder=` of `sharding_filter`.
        `"too_long"` has the `"documents"` that `pack(too_long=)` cut or dropped for this loader's
        batches, and the `"tokens"` that they lost.

        Examples:
            >>> loader = sp.DataLoader(sp.mix({"a": sp.source(["xyz"])}, {"a": 1}, size=len))
            >>> _ = list(loader)
            >>> loader.stats()["sources"]
            {'a': {'items': 1, 'size': 3, 'laps': 0}}
        """
        return {
            "sources": self._epoch_loop.sources(),
            "wait_seconds": self._epoch_loop.stopwatch.waited,
            "repeated": self._epoch_loop.repeated,
            "too_long": dict(self._epoch_loop.too_long),
        }

    def __len__(self) -> int:
        """The steps of this epoch on this rank: those delivered and those left."""
        return self._updated_epoch_loop().length()

    def __iter__(self) -> Iterator[T_co]:  # type: ignore[override]
        def moved(batches: Iterator[Delivery]) -> Iterator[Delivery]:
            return batches if self.device is None else on_device(batches, self.device)

        hooks.iterator_begins(self.sampler)
        setup = PassSetup(partial(hooks.pass_begins, self.sampler), self._current_workers, moved)
        iterator = self._updated_epoch_loop().new_pass(setup)
        self._updated_epoch_loop()  # After a peek, "auto" can only count the workers again here.
        return iterator

    def _options(self) -> dict[str, Any]:
        # Users may set attributes such as worker_init_fn on a finished loader.
        return {name: getattr(self, name) for name in (*OPTIONS, "worker_type", "device")}

    def _current_workers(self) -> Workers:
        """The loader's workers, which are replaced if their options or the pipe have changed."""
        runtime, workers = self._epoch_loop.runtime, self._workers
        if not workers or workers.options != self._options() or workers.graph is not runtime.graph:
            workers = self._workers = Workers(runtime, self._options())
        return workers

    def _spare_workers(self) -> Workers:
        """Extra workers that can run beside a running iterator without disturbing it."""
        runtime = self._epoch_loop.runtime
        if not self.num_workers:  # Workers would have their own copies of the sources.
            runtime = PipeRuntime(with_own_sources(runtime.graph))
        return Workers(runtime, self._options() | {"persistent_workers": False, "generator": None})

    def _refuse_auto_on_ray(self, num_workers: Any) -> None:
        if num_workers == "auto" and self.worker_type == "ray":
            raise ValueError(
                'num_workers="auto" counts the cores of this machine, but with worker_type="ray" '
                "the workers share a cluster's. Give the number of CPUs that this rank may take."
            )

    def _recount_workers(self) -> None:
        """Apply `num_workers="auto"`, which is done once more when the ranks can meet."""
        if self._may_recount and not self._epoch_loop.progress.steps:
            self._may_recount = not job.is_shared()
            self._epoch_loop.workers = worker_count.job_count(self._epoch_loop)
            force_attributes(self, num_workers=self._epoch_loop.workers)

    def _go_to_commits_of(self, state: Any) -> bool:
        self._updated_epoch_loop()
        return self._commits.go_to(state)

    def _updated_epoch_loop(self) -> EpochLoop:
        """The epoch loop, with what the job agrees on, and any `set_epoch` that the pipe got."""
        self._commits.agree()
        if self._may_recount and job.is_shared():
            self._recount_workers()
        for epoch in self._epoch_loop.clock.poll_followed():
            self.set_epoch(epoch)
        return self._epoch_loop


def _as_pipe(dataset: Any) -> BasePipe[Any]:
    return BasePipe(Shard((recognise(dataset),), Sharding()))


def _batched(graph: Stage, batch_size: int | None, drop_last: bool, collate_fn: Any) -> Stage:
    """Append the loader's batching and collation to the pipe, as stages."""
    if batch_size == 1:
        check_batches_of_one(graph)
    if batch_size is not None:
        graph = Batch((graph,), checks.integer("batch_size", batch_size), drop_last)
    return Collate.checked(graph, collate_fn)
