"""Moving batches to a device."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from shardpipes.torch_compat.torch_internals import tree_leaves, tree_map

T = TypeVar("T")


def on_device(batches: Iterable[tuple[Any, T]], device: torch.device) -> Iterator[tuple[Any, T]]:
    """Move the first of each pair. On a GPU, the next batch is copied while this one is used."""
    if device.type != "cuda":
        yield from ((_moved(batch, device, False), tag) for batch, tag in batches)
        return
    side, owner = torch.cuda.Stream(device), os.getpid()

    def handed_over(batch: Any, tag: T, copied: torch.cuda.Event) -> tuple[Any, T]:
        compute = torch.cuda.current_stream(device)
        compute.wait_event(copied)
        for tensor in _tensors(batch):
            tensor.record_stream(compute)  # or the allocator could reuse it while it is read
        return batch, tag

    waiting = None
    # A worker may overwrite a batch as soon as it is dropped, so it is kept until it is copied.
    copying: deque[tuple[torch.cuda.Event, Any]] = deque()
    try:
        for batch, tag in batches:
            while copying and copying[0][0].query():
                copying.popleft()
            with torch.cuda.stream(side):
                started = _moved(batch, device, True), tag, side.record_event()
            copying.append((started[2], batch))
            if waiting is not None:
                yield handed_over(*waiting)
            waiting = started
        if waiting is not None:
            yield handed_over(*waiting)
    finally:
        if os.getpid() == owner:
            side.synchronize()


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
