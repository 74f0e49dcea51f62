"""Setting up a worker, collating and pinning as torch's loader does, with its private code."""

import random
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import get_worker_info
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils import worker as torch_worker

from shardpipes.core import buffers
from shardpipes.torch_compat import batch_tensors

__all__ = ["ExceptionWrapper"]

_stack_as_torch_does = torch_collate.collate_tensor_fn
_in_own_worker = False  # whether this process is a worker of `sp.DataLoader`, and not of torch's
is_worker_thread = ContextVar("is worker thread", default=False)


def become_worker(worker: int, workers: int, base_seed: int, dataset: Any) -> None:
    """Set this process up as torch sets up a worker, with the same random seeds."""
    global _in_own_worker
    signal_handling._set_worker_signal_handlers()  # type: ignore[attr-defined]
    torch.set_num_threads(1)
    random.seed(seed := base_seed + worker)
    torch.manual_seed(seed)
    np.random.seed(torch_worker._generate_state(base_seed, worker))
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=worker, num_workers=workers, seed=seed, dataset=dataset
    )
    # A user's collate_fn may call torch's, which would make a shared-memory file for each tensor.
    _in_own_worker = True
    torch_collate.default_collate_fn_map.update(_collate_fns())


def stand_in_for_process_group(rank: int, size: int) -> None:
    """Make `torch.distributed` report this rank, as it does in a forked worker. It can't send."""
    import torch.testing._internal.distributed.fake_pg  # It registers the backend.

    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group("fake", rank=rank, world_size=size, store=store)


def default_collate(batch: Any) -> Any:
    """torch's `default_collate`, except that it stacks large tensors into reusable buffers."""
    return torch_collate.collate(batch, collate_fn_map=_collate_fns())


def customised_types() -> tuple[Any, ...]:
    """The types for which a user or a library has put a function into torch's table."""
    fns, ours = torch_collate.default_collate_fn_map, (torch_collate.__name__, __name__)
    return tuple(kind for kind, fn in fns.items() if getattr(fn, "__module__", None) not in ours)


def _collate_fns() -> dict[Any, Callable[..., Any]]:
    """torch's collate functions by type, with `_stack` for tensors unless a user has set one."""
    fns = torch_collate.default_collate_fn_map
    return fns | {torch.Tensor: _stack} if fns[torch.Tensor] is _stack_as_torch_does else fns


def _stack(rows: Any, *, collate_fn_map: Any = None) -> Any:
    """Stack tensors as torch does, but into a buffer from `core.buffers` where that is safe."""
    first = rows[0]
    if not is_plain(first) or (torch_worker._worker_info is not None and not _in_own_worker):
        return _stack_as_torch_does(rows, collate_fn_map=collate_fn_map)
    size, shape = len(rows) * first.nbytes, (len(rows), *first.shape)
    # Outside a worker, torch promotes types, keeps gradients and may keep the order of strides.
    in_worker, out = _in_own_worker or is_worker_thread.get(), None
    if in_worker or (size >= buffers.LARGE and all(_is_like(first, row) for row in rows)):
        out = buffers.empty(shape, first.dtype, size)
    if out is None and in_worker:
        out = torch.empty(shape, dtype=first.dtype)
    return torch.stack(rows, out=out)


def _is_like(first: torch.Tensor, row: Any) -> bool:
    """Whether `row` is an ordinary contiguous tensor with the dtype of `first`."""
    usual = type(row) is torch.Tensor and not row.requires_grad
    return usual and row.dtype is first.dtype and row.is_contiguous()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether this is a dense CPU tensor: no subclass, not quantized or nested, no gradient."""
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return dense and tensor.is_cpu and not special


def pinned(item: Any, device: Any = None) -> Any:
    """Pin `item` as torch's loader pins a batch. Without an accelerator, return it unchanged."""
    if not torch.accelerator.is_available():
        return item
    if get_worker_info() is not None:
        raise RuntimeError("a worker can't pin memory; give the loader pin_memory=True instead")
    return batch_tensors.pinned(item)
