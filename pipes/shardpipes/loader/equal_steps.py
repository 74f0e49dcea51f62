"""The collectives with which `sp.fullsync` gives the ranks of other loaders equal steps."""

import pickle
from collections.abc import Iterator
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
    rank, device = dist.get_rank(group), torch.device(_device(group))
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


def _global(rank: int, group: Any) -> int:
    return rank if group is None else dist.get_global_rank(group, rank)


def _device(group: Any) -> str:
    # As in "cpu:gloo,cuda:nccl". The CPU is preferred, as reading from a GPU waits for its queue.
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in devices else devices[0]
