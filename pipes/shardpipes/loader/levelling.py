"""Giving all ranks of a group equally many steps, by collectives."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import torch
import torch.distributed as dist

from shardpipes.loader.deliveries import Delivery
from shardpipes.state.lanes import HandOver

# Told how many batches this rank has taken and will not deliver, if any rank has some.
Report = Callable[[int], None]


def until_first_ends(batches: Iterator[Delivery], group: Any, report: Report) -> Iterator[Delivery]:
    while True:
        held = list(islice(batches, 1))
        [total] = summed([len(held)], group)
        if total < dist.get_world_size(group):
            break
        yield held[0]
    if total:
        report(len(held))


def handing_over(
    batches: Iterator[Delivery], first_step: int, group: Any, report: Report
) -> Iterator[Delivery]:
    """Ranks that have run out get batches from the others, until too few are left for a step.

    A step takes only what it delivers, and depends only on its number and on what is left. So a
    state holds no batch, and a resume makes the same steps.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    for step in count(first_step):
        held = list(islice(batches, 1))
        [total] = summed([len(held)], group)
        if total == ranks:
            yield held[0]
            continue
        counts = _fetched_for_all(batches, held, step, group) if total else [0]
        if sum(counts) < ranks:
            if total:
                report(len(held))
            return
        changes = [change for _, some in held for change in some]
        changes.append(HandOver([max(one - 1, 0) for one in counts]))
        yield _exchanged([batch for batch, _ in held], counts, rank, group), changes


def _fetched_for_all(
    batches: Iterator[Delivery], held: list[Delivery], step: int, group: Any
) -> list[int]:
    """Add to `held` until the ranks have a batch for each, or no more. Returns what each holds."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    asked = [1] * ranks
    while True:
        counts = summed([len(held) * (one == rank) for one in range(ranks)], group)
        givers = [one for one in range(ranks) if counts[one] == asked[one]]
        lacking = ranks - sum(counts)
        if not (lacking and givers):
            return counts
        # Taking turns keeps the givers alive for longest.
        for number in range(step * lacking, (step + 1) * lacking):
            asked[givers[number % len(givers)]] += 1
        held += islice(batches, asked[rank] - len(held))


def _exchanged(batches: list[Any], counts: list[int], rank: int, group: Any) -> Any:
    """This rank's batch, after each spare one has gone to a rank that has none."""
    givers = [one for one, held in enumerate(counts) for _ in range(held - 1)]
    takers = [one for one, held in enumerate(counts) if not held]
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
    sums = torch.tensor(values, dtype=torch.int64, device=_device(group))
    dist.all_reduce(sums, group=group)
    return sums.tolist()


def _device(group: Any) -> str:
    # As in "cpu:gloo,cuda:nccl". The CPU is preferred, as reading from a GPU waits for its queue.
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in devices else devices[0]
