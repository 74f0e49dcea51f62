"""The collectives with which `sp.fullsync` gives the ranks of other loaders equal steps."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# It is called on all ranks if any has batches left, with the number that this rank has fetched and
# will not deliver.
Report = Callable[[int], None]


def until_first_ends(batches: Iterator[T], group: Any, report: Report) -> Iterator[T]:
    """Yield batches for as long as every rank has one."""
    while True:
        held = list(islice(batches, 1))
        [total] = summed([len(held)], group)
        if total < dist.get_world_size(group):
            break
        yield held[0]
    if total:
        report(len(held))


def handing_over(
    batches: Iterator[T], group: Any, on_padding: Callable[[int], None]
) -> Iterator[T]:
    """Yield batches, sending spare ones to ranks that have run out, until none are left.

    A step fetches only the batches that it delivers, so a loader's state never has to hold one. If
    too few are left for the last step, `on_padding` gets the number that are repeated.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    for step in count():
        held = list(islice(batches, 1))
        if (total := summed([len(held)], group)[0]) == ranks:
            yield held[0]
            continue
        if not total:
            return
        counts = _fetched_for_all(batches, held, step, group)
        if lacking := ranks - sum(counts):
            on_padding(lacking)
            giver = counts.index(max(counts))
            counts[giver] += lacking
            held += held[:1] * lacking * (rank == giver)
        yield _exchanged(held, counts, rank, group)


def _fetched_for_all(batches: Iterator[T], held: list[T], step: int, group: Any) -> list[int]:
    """Fetch into `held` until there is a batch for every rank, or all ranks have run out.

    Returns how many batches each rank holds.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    asked = [1] * ranks
    while True:
        counts = summed([len(held) * (other == rank) for other in range(ranks)], group)
        givers = [other for other in range(ranks) if counts[other] == asked[other]]
        lacking = ranks - sum(counts)
        if not (lacking and givers):
            return counts
        # The givers take turns, so that none runs out earlier than it must.
        for number in range(step * lacking, (step + 1) * lacking):
            asked[givers[number % len(givers)]] += 1
        held += islice(batches, asked[rank] - len(held))


def _exchanged(batches: list[Any], counts: list[int], rank: int, group: Any) -> Any:
    """Send each spare batch to a rank that has none, and return this rank's batch."""
    givers = [other for other, held in enumerate(counts) for _ in range(held - 1)]
    takers = [other for other, held in enumerate(counts) if not held]
    device = torch.device(_device(group))
    for giver, taker in zip(givers, takers, strict=True):
        if rank == giver:
            dist.send_object_list([batches.pop()], _global(taker, group), group, device)
        elif rank == taker:
            batches.append(None)
            dist.recv_object_list(batches, _global(giver, group), group, device)
    return batches[0]


def _global(rank: int, group: Any) -> int:
    return rank if group is None else dist.get_global_rank(group, rank)


def summed(values: list[int], group: Any) -> list[int]:
    """Sum each of `values` over the ranks of `group`, with an all-reduce."""
    sums = torch.tensor(values, dtype=torch.int64, device=_device(group))
    dist.all_reduce(sums, group=group)
    return sums.tolist()


def _device(group: Any) -> str:
    # As in "cpu:gloo,cuda:nccl". The CPU is preferred, as reading from a GPU waits for its queue.
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in devices else devices[0]
