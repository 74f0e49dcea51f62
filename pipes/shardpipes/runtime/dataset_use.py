"""Working out what the data set of torch's `DataLoader` does with a pipe inside it.

If the data set yields the pipe's items, the workers must split the pipe, or each item would be
delivered once per worker. If it only reads the pipe, say as a lookup table of class names, every
worker needs all of it.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes.core.graph import splits_itself
from shardpipes.core.user_code import mentions
from shardpipes.plan.switching import is_meant_whole
from shardpipes.runtime.pipe_runtime import PipeRuntime, runtime_of
from shardpipes.torch_compat import torch_datapipe, torch_internals

SHARDING_UNSPECIFIED = (
    "a pipe inside another data set has neither .sharding_filter() nor .unsharded(), so each "
    "worker gets a part of it. Add .sharding_filter() if the data set yields its items, or "
    ".unsharded() if every worker needs all of them, as for a table of classes."
)
_ITEMS_REPEATED = (
    "each worker gets all of an .unsharded() pipe inside a data set. If the data set yields those "
    "items, they are repeated; write .unsharded().sharding_filter(rank=0, world_size=1) to split "
    "them. If the pipe is a lookup table, and the data is split in some other way, ignore this "
    "warning."
)


class Use(Enum):
    """What a loader's data set does with a pipe."""

    YIELDS = auto()  # It yields the pipe's items, so the workers split the pipe.
    # It is the user's code, and the pipe is neither sharded nor `unsharded`. The workers split the
    # pipe, with a warning.
    MAY_YIELD = auto()
    READS_WHOLE = auto()  # It is the user's code, and the pipe is `unsharded`, so it is not split.
    SPLITS_IT = auto()  # It splits the pipe itself, with torch's own `sharding_filter`.
    NOTHING = auto()  # Other code in the worker reads the pipe, such as a `collate_fn`.


def use_by(dataset: Any, runtime: PipeRuntime, wrapping: Callable[[Any], Any]) -> Use:
    """What `dataset` does with the pipe of `runtime`, given that `dataset` iterates it."""
    yielded = [runtime_of(inner) for inner in torch_datapipe.inner_datasets(dataset)]
    if runtime in yielded:
        return Use.YIELDS
    if all(yielded):
        # The data set consists of other pipes. One of their streams that splits itself may still
        # be reading this pipe, from a thread in which the call stack does not show that.
        if not any(splits_itself(other.graph) for other in yielded if other):
            return Use.NOTHING
    elif not isinstance(dataset, IterableDataset):
        return Use.NOTHING
    if runtime.graph.sharded:
        return Use.YIELDS
    graph = wrapping(dataset)
    wrapped = next(
        (pipe for pipe in graph.pipes if pipe.listener.runtime.lineage == runtime.lineage), None
    )
    if graph.has_torch_shard if wrapped is None else wrapped.before_torch_shard:
        return Use.SPLITS_IT
    if wrapped is not None and not wrapped.before_users_code:
        return Use.YIELDS
    return Use.READS_WHOLE if is_meant_whole(runtime.graph) else Use.MAY_YIELD


def use_in_worker(runtime: PipeRuntime, dataset: Any) -> Use:
    """What the loader's `dataset` does with a pipe that this worker is starting to iterate."""
    if torch_internals.in_collate():
        return Use.NOTHING
    if torch_internals.in_worker_init():
        is_users = isinstance(dataset, IterableDataset) and not all(
            map(runtime_of, torch_datapipe.inner_datasets(dataset))
        )
        if is_users and runtime.graph.sharded and is_second_worker():
            runtime.warn(
                "a sharded pipe that is read in worker_init_fn gives every worker its rank's whole "
                "share. If the data set yields those items, read the pipe in its __iter__ instead."
            )
        return Use.NOTHING
    return use_by(dataset, runtime, lambda dataset: _wrapping_in_worker(id(dataset)))


@lru_cache(1)
def _wrapping_in_worker(dataset_id: int) -> torch_datapipe.Wrapping:
    """Walk the data set's graph once. That is slow, and a worker may start a pipe per item."""
    info = get_worker_info()
    return torch_datapipe.wrapping(info and info.dataset)


def is_second_worker() -> bool:
    """Whether this is worker 1. It warns for all workers, and exists only if there are several."""
    info = get_worker_info()
    return info is not None and info.id == 1


def warning_if_yielded(runtime: PipeRuntime, items: Iterator[Any]) -> Iterator[Any]:
    """Pass on the items of an `unsharded` pipe, and warn if the data set seems to yield them.

    A lookup table is read within one batch, by a data set that has other data to split. So this
    warns if the reading spans batches, or if the data set has no other data.
    """
    info, first_fetch = get_worker_info(), None

    def check() -> None:
        nonlocal first_fetch
        fetch = torch_internals.current_fetch()
        if (first_fetch := first_fetch or fetch) is not fetch:
            runtime.warn(_ITEMS_REPEATED)

    if info is not None and _has_nothing_else(info.dataset, runtime):
        runtime.warn(_ITEMS_REPEATED)
    for number, item in enumerate(items, 1):
        if number & (number - 1) == 0:
            check()
        yield item
    check()


def _has_nothing_else(dataset: Any, runtime: PipeRuntime) -> bool:
    """Whether this is the data set's only pipe, and the data set shows no sign of splitting."""
    dataset = torch_datapipe.unwrapped(dataset)
    attributes = getattr(dataset, "__dict__", {}).values()
    if [runtime_of(value) for value in attributes if isinstance(value, IterableDataset)] != [
        runtime
    ]:
        return False
    return not {"get_worker_info", "sharding_filter"} & mentions(type(dataset))
