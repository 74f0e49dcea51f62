"""The collectives with which `sp.fullsync` gives equal steps, and a loader gathers states."""

import pickle
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardpipes.order.levelling import WHOLE, batches_to_give, closing_step
from shardpipes.workers import portable

T = TypeVar("T")


def fetched_for_all(batches: Iterator[T], step: int, group: Any) -> tuple[list[T], list[int]]:
    """Fetch until the ranks hold one batch for each of them, or all have run out.

    Returns this rank's batches, and how many each rank holds. No rank fetches a batch that this
    step does not deliver, so a loader's state never has to hold one.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    held: list[T] = []
    asked = [1] * ranks
    while True:
        held += islice(batches, asked[rank] - len(held))
        counts = from_each_rank(len(held), group)
        # A rank that had all that it was asked for may have any number more.
        most = [ranks if own == wanted else own for own, wanted in zip(counts, asked, strict=True)]
        if (given := batches_to_give(most, step)) == counts:
            return held, counts
        asked = list(map(max, asked, given))


def exchanged(held: list[T], counts: list[int], group: Any) -> T:
    """Give each rank that has no batch a spare one, or else a copy, and return this rank's."""
    rank, device = dist.get_rank(group), _device(group)
    plan = closing_step([[WHOLE] * count for count in counts], 0, None, "pad")
    own = held[:1]
    for taker, [piece] in enumerate(plan.batches):
        if rank == piece.owner != taker:
            sent = [portable.dumps(held[piece.batch])]
            dist.send_object_list(sent, _global(taker, group), group, device)
        elif rank == taker != piece.owner:
            received = [b""]
            dist.recv_object_list(received, _global(piece.owner, group), group, device)
            own = [pickle.loads(received[0])]
    return own[0]


def from_each_rank(value: int, group: Any) -> list[int]:
    """The `value` of each rank of `group`, by one all-reduce."""
    values = torch.zeros(dist.get_world_size(group), dtype=torch.int64, device=_device(group))
    values[dist.get_rank(group)] = value
    dist.all_reduce(values, group=group)
    return values.tolist()


def gathered(value: Any, group: Any) -> list[Any]:
    """The `value` of each rank of `group`, which may be any object that can be pickled."""
    values: list[Any] = [None] * dist.get_world_size(group)
    device = _device(group)
    # This collective takes no device, and uses the current one.
    selected = (
        nullcontext() if device.index is None else torch.get_device_module(device).device(device)
    )
    with selected:
        dist.all_gather_object(values, value, group)
    return values


def _global(rank: int, group: Any) -> int:
    return rank if group is None else dist.get_global_rank(group, rank)


def _device(group: Any) -> torch.device:
    """The device for the tensors of a collective: the CPU, the group's own, or the current one."""
    # As in "cpu:gloo,cuda:nccl". The CPU is preferred, as reading from a GPU waits for its queue.
    types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in types:
        return torch.device("cpu")
    # `init_process_group(device_id=)` binds the group to a device, but does not select it.
    chosen: Any = dist.group.WORLD if group is None else group
    return chosen.bound_device_id or torch.device(types[0])
