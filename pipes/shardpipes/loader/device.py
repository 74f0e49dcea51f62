"""Moving batches to a device."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

import torch

from shardpipes.torch_compat.batch_tensors import moved, record_stream

T = TypeVar("T")


def on_device(batches: Iterable[tuple[Any, T]], device: torch.device) -> Iterator[tuple[Any, T]]:
    """Move the batch of each `(batch, tag)` pair to `device`.

    On a GPU, the next batch is copied while the caller uses the current one.
    """
    if device.type != "cuda":
        yield from ((moved(batch, device), tag) for batch, tag in batches)
        return
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    copy_stream, owner_pid = _copy_stream(device), os.getpid()

    def ready_for_compute(batch: Any, tag: T, copied: torch.cuda.Event) -> tuple[Any, T]:
        compute = torch.cuda.current_stream(device)
        compute.wait_event(copied)
        record_stream(batch, compute)
        return batch, tag

    waiting = None
    # A worker may overwrite a tensor as soon as it is dropped, so it is kept until it is copied.
    copying: deque[tuple[torch.cuda.Event, list[torch.Tensor]]] = deque()
    try:
        for batch, tag in batches:
            while copying and copying[0][0].query():
                copying.popleft()
            sources: list[torch.Tensor] = []
            with torch.cuda.stream(copy_stream):
                started = moved(batch, device, sources), tag, copy_stream.record_event()
            copying.append((started[2], sources))
            if waiting is not None:
                yield ready_for_compute(*waiting)
            waiting = started
        if waiting is not None:
            yield ready_for_compute(*waiting)
    finally:
        if os.getpid() == owner_pid:  # A forked child must not use CUDA.
            copy_stream.synchronize()


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """The one stream that copies to a GPU. torch reserves memory separately for every stream."""
    return torch.cuda.Stream(device)
