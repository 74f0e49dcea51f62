"""Working out what the data set of torch's `DataLoader` does with a pipe inside it.

If the data set yields the pipe's items, the workers must split the pipe, or each item would be
delivered once per worker. If it only reads the pipe, say as a lookup table of class names, every
worker needs all of it.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from types import FunctionType
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes.core.graph import splits_itself
from shardpipes.core.ranks import World
from shardpipes.core.user_code import mentions
from shardpipes.errors import PipeOrderError
from shardpipes.plan.switching import is_meant_whole
from shardpipes.runtime.held import held_by
from shardpipes.runtime.pipe_runtime import PipeRuntime, runtime_of
from shardpipes.torch_compat import torch_datapipe, torch_internals, torch_iterators
from shardpipes.torch_compat.torch_datapipe import WrappedPipe, Wrapping

SHARDING_UNSPECIFIED = (
    "a pipe inside another data set has neither .sharding_filter() nor .unsharded(), so the "
    "workers can't tell whether to split it. Add .sharding_filter() if the data set yields its "
    "items, or .unsharded() if every worker needs all of them, as for a table of classes."
)
_ITEMS_REPEATED = (
    "each worker gets all of an .unsharded() pipe inside a data set, and nothing else splits that "
    "data set, so its samples would be repeated. If it yields the pipe's items, write "
    ".unsharded().sharding_filter(rank=0, world_size=1) to split them over the workers. If the "
    "pipe is a lookup table, read it once in __init__, as in self.table = list(pipe)."
)
_SHARE_REPEATED = (
    "a sharded pipe that is read in worker_init_fn gives every worker its rank's whole share, so "
    "the data set might repeat those samples. If it yields them, read the pipe in its __iter__. If "
    "they are a lookup table, read pipe.unsharded(), or write self.table = list(pipe) in __init__."
)


class Use(Enum):
    """What a loader's data set does with a pipe."""

    YIELDS = auto()  # It yields the pipe's items, so the workers split the pipe.
    # It is the user's code, and the pipe is neither sharded nor `unsharded`. That is an error
    # unless one worker reads it.
    MAY_YIELD = auto()
    READS_WHOLE = auto()  # It is the user's code, and the pipe is `unsharded`, so it is not split.
    SPLITS_IT = auto()  # It splits the pipe itself, with torch's own `sharding_filter`.
    NOTHING = auto()  # Other code under the loader reads the pipe, such as a `collate_fn`.


def in_graph(runtime: PipeRuntime, graph: Wrapping) -> WrappedPipe | None:
    """The place of a pipe, or of the pipe that it is a deep copy of, in a graph of DataPipes."""
    same = (pipe for pipe in graph.pipes if pipe.listener.runtime.lineage == runtime.lineage)
    return next(same, None)


def use_by(dataset: Any, runtime: PipeRuntime, wrapping: Callable[[Any], Wrapping]) -> Use:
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
    wrapped = in_graph(runtime, graph := wrapping(dataset))
    if graph.has_torch_shard if wrapped is None else wrapped.before_torch_shard:
        return Use.SPLITS_IT
    if wrapped is not None and not wrapped.before_users_code:
        return Use.YIELDS
    return Use.READS_WHOLE if is_meant_whole(runtime.graph) else Use.MAY_YIELD


def use_by_caller(dataset: Any, runtime: PipeRuntime, wrapping: Callable[[Any], Wrapping]) -> Use:
    """What the loader's `dataset` does with a pipe that the caller is starting to iterate."""
    if torch_internals.in_collate():
        return Use.NOTHING
    if (info := get_worker_info()) is not None and torch_internals.in_worker_init():
        is_users = isinstance(dataset, IterableDataset) and not all(
            map(runtime_of, torch_datapipe.inner_datasets(dataset))
        )
        may_repeat = is_users and runtime.graph.sharded and info.num_workers > 1
        if may_repeat and "num_workers" not in _names_in_worker(id(dataset)):
            raise PipeOrderError(_SHARE_REPEATED)
        return Use.NOTHING
    return use_by(dataset, runtime, wrapping)


def check_for_workers(use: Use, dataset: Any) -> None:
    """Raise if several workers might lose or repeat the items of a pipe that has this use."""
    if use is Use.MAY_YIELD:
        raise PipeOrderError(SHARDING_UNSPECIFIED)
    if use is Use.READS_WHOLE and not _may_split_workers(id(dataset)):
        raise PipeOrderError(_ITEMS_REPEATED)


def needs_shard(use: Use, dataset: Any, world: World) -> bool:
    """Whether the ranks repeat samples unless a pipe with this use is split over them."""
    if use is Use.MAY_YIELD and (world.size > 1 or world.unknown_rank_hint):
        return not holds_shard(dataset)  # Beside data that is split, it is a lookup table.
    return use is Use.YIELDS


def holds_shard(dataset: Any) -> bool:
    """Whether `dataset` holds a pipe with a `sharding_filter`, ours or torch's."""
    runtimes = filter(None, map(runtime_of, held_by(dataset)))
    return (
        any(runtime.graph.sharded for runtime in runtimes)
        or torch_datapipe.wrapping(dataset).has_torch_shard
    )


@lru_cache(1)
def _may_split_workers(dataset_id: int) -> bool:
    """Whether this worker's data set, or its `worker_init_fn`, shows any sign of a split."""
    names, info = _names_in_worker(dataset_id), get_worker_info()
    return bool({"get_worker_info", "sharding_filter"} & names) or holds_shard(
        info and info.dataset
    )


@lru_cache(1)
def _names_in_worker(dataset_id: int) -> set[str]:
    """The names that the code of this worker's data set, and of its `worker_init_fn`, uses."""
    info = get_worker_info()
    held = held_by(info and info.dataset, torch_iterators.worker_init_fn())
    code = {value if type(value) is FunctionType else type(value) for value in held}
    return set[str]().union(*map(mentions, code))
