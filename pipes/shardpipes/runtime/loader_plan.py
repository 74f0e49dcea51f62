"""Applying the options of torch's `DataLoader` to a pipe: `shuffle`, `batch_size` and `drop_last`.

A counted pipe that is the loader's data set makes the batches itself, as under `sp.DataLoader`.
All ranks then have equally many, and `len(loader)` is their number. Inside another data set a pipe
can't know how its items will be batched, so it ends as with a batch size of None.
"""

from collections.abc import Callable
from typing import Any

from shardpipes.plan.switching import is_meant_whole
from shardpipes.runtime.dataset_use import Use, in_graph, use_by
from shardpipes.runtime.pipe_runtime import PipeRuntime, runtime_of
from shardpipes.torch_compat import torch_datapipe, torch_iterators
from shardpipes.torch_compat.torch_datapipe import Wrapping
from shardpipes.torch_compat.torch_iterators import Batching


def is_dataset(runtime: PipeRuntime, dataset: Any) -> bool:
    """Whether a loader's `dataset` is the pipe of `runtime` itself."""
    return runtime_of(torch_datapipe.unwrapped(dataset)) is runtime


def may_be_a_table(runtime: PipeRuntime, graph: Wrapping) -> bool:
    """Whether a user's DataPipe may read this pipe as a lookup table, whose order must stay."""
    found = in_graph(runtime, graph)
    return found is not None and found.before_users_code and is_meant_whole(runtime.graph)


def shuffle_for(
    runtime: PipeRuntime,
    dataset: Any,
    wrapping: Callable[[Any], Wrapping] = torch_datapipe.wrapping,
) -> bool | None:
    """The `shuffle=` of the loader over `dataset`, if it applies to this pipe."""
    flag = torch_datapipe.shuffle_flag(dataset)
    if flag is None or runtime in map(runtime_of, torch_datapipe.inner_datasets(dataset)):
        return flag
    graph = wrapping(dataset)
    return flag if in_graph(runtime, graph) and not may_be_a_table(runtime, graph) else None


def length(runtime: PipeRuntime) -> int:
    """The implementation of `len(pipe)`.

    It is this rank's count of items. But torch's `len(loader)` divides the length by the batch
    size, and so gets the number for which that gives its steps.
    """
    loader = torch_iterators.measuring_loader()
    if loader is None or use_by(loader.dataset, runtime, torch_datapipe.wrapping) is not Use.YIELDS:
        return runtime.length()
    batching = Batching.of(loader) if is_dataset(runtime, loader.dataset) else None
    plan = runtime.plan_with(shuffle_for(runtime, loader.dataset), batching)
    run = plan.run(runtime.world(), 0, max(loader.num_workers, 1), epoch=runtime.clock.upcoming)
    return plan.length(plan.padding(run)) * (batching.size if batching else 1)
