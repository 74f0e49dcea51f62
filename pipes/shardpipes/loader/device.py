"""Moving batches to a device."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from shardpipes.torch_compat.torch_internals import tree_leaves, tree_map

T = TypeVar("T")


def on_device(batches: Iterable[tuple[Any, T]], device: torch.device) -> Iterator[tuple[Any, T]]:
    """Move the batch of each `(batch, tag)` pair to `device`.

    On a GPU, the next batch is copied while the caller uses the current one.
    """
    if device.type != "cuda":
        yield from ((_moved(batch, device, False), tag) for batch, tag in batches)
        return
    copy_stream, owner_pid = torch.cuda.Stream(device), os.getpid()

    def ready_for_compute(batch: Any, tag: T, copied: torch.cuda.Event) -> tuple[Any, T]:
        compute = torch.cuda.current_stream(device)
        compute.wait_event(copied)
        for tensor in _tensors(batch):
            tensor.record_stream(compute)  # Or the allocator could reuse it while it is read.
        return batch, tag

    waiting = None
    # A worker may overwrite a batch as soon as it is dropped, so it is kept until it is copied.
    copying: deque[tuple[torch.cuda.Event, Any]] = deque()
    try:
        for batch, tag in batches:
            while copying and copying[0][0].query():
                copying.popleft()
            with torch.cuda.stream(copy_stream):
                started = _moved(batch, device, True), tag, copy_stream.record_event()
            copying.append((started[2], batch))
            if waiting is not None:
                yield ready_for_compute(*waiting)
            waiting = started
        if waiting is not None:
            yield ready_for_compute(*waiting)
    finally:
        if os.getpid() == owner_pid:  # A forked child must not use CUDA.
            copy_stream.synchronize()


def _moved(batch: Any, device: torch.device, overlap: bool) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=overlap)
        return leaf.to(device) if hasattr(leaf, "to") else leaf  # such as a tokenizer's output

    return tree_map(move, batch)


def _tensors(batch: Any) -> Iterator[torch.Tensor]:
    for leaf in tree_leaves(batch):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif hasattr(leaf, "to") and hasattr(leaf, "values"):
            yield from _tensors(list(leaf.values()))
