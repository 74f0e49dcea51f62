"""Access to the private parts of torch's loader and process groups."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data._utils import worker as torch_worker

from shardpipes.callstack import CallSite, Library, is_calling, own_frames

T = TypeVar("T")

_locks: "dict[int, threading.RLock]" = {}  # by process id

TORCH = Library("torch", "2.6 to 2.16", ("torch.utils.data",))
TORCHDATA = Library("torchdata", "0.11", ("torchdata.stateful_dataloader",))

_FETCH = CallSite(TORCH, "_utils.fetch", "_IterableDatasetFetcher.fetch", ("collate_fn",))
_WORKER_LOOPS = (
    CallSite(TORCH, "_utils.worker", "_worker_loop", ("init_fn",)),
    CallSite(TORCHDATA, "worker", "_worker_loop", ("init_fn",)),
)


def in_worker_init() -> bool:
    """Whether the caller runs under a loader's `worker_init_fn`."""
    frames = (site.frame(own_frames()) for site in _WORKER_LOOPS)
    return any(frame is not None and is_calling(frame, "init_fn") for frame in frames)


def in_collate() -> bool:
    """Whether the caller runs under the `collate_fn` of a loader over an iterable data set."""
    frame = _FETCH.frame(own_frames())
    return frame is not None and is_calling(frame, "collate_fn")


@contextmanager
def as_worker(worker: int, workers: int, dataset: Any) -> Iterator[None]:
    """Make `get_worker_info()` answer in this process as it would in that worker."""
    real = torch_worker._worker_info
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=worker, num_workers=workers, seed=real.seed if real else worker, dataset=dataset
    )
    try:
        yield
    finally:
        torch_worker._worker_info = real


def call_as_worker(
    worker: int, workers: int, dataset: Any, function: Callable[..., T], *arguments: Any
) -> T:
    """Call `function` under `as_worker`. It takes a lock, because threads share the worker info."""
    with _lock_of(os.getpid()), as_worker(worker, workers, dataset):
        return function(*arguments)


def _lock_of(process: int) -> "threading.RLock":
    return _locks.setdefault(process, threading.RLock())  # a fork may copy a held lock


def force_attributes(loader: Any, **attributes: Any) -> None:
    """Set attributes that torch does not allow to be set once a loader is built."""
    vars(loader).update(attributes)


def copy_as(cls: type[T], loader: Any) -> T:
    """A shallow copy of `loader` whose class is `cls`.

    It copies the attributes, as the constructor of a user's subclass may take any arguments.
    """
    TORCH.require(loader, "_iterator")  # the persistent workers, which a copy must not share
    copy = object.__new__(cls)
    vars(copy).update(vars(loader), _iterator=None)
    return copy


def is_resuming_by_replay(loader: Any) -> bool:
    """Whether this is a `StatefulDataLoader` that has been given a state."""
    if not any(cls.__name__ == "StatefulDataLoader" for cls in type(loader).__mro__):
        return False
    TORCHDATA.require(loader, "next_iter_state")
    return loader.next_iter_state is not None


def default_store() -> Any:
    """The key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def group_timeout_seconds() -> float:
    """How long a collective of the default process group waits. Its store may wait less."""
    group: Any = dist.group.WORLD
    timeouts = [default_store().timeout]
    for device in group._device_types:
        with suppress(RuntimeError, AttributeError):
            timeouts.append(group._get_backend(device).options._timeout)
    return float(max(timeouts).total_seconds())


def collectives_begun() -> dict[str, int]:
    """How many collectives this process has begun, by the name of each group that counts them."""
    counts = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError, AttributeError):
            counts[str(name)] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts
