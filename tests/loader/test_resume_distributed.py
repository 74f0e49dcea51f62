"""sp.DataLoader on real gloo ranks."""

from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardpipes as sp
from helpers import flat, run_ranks


def numbers(size=60, seed=0, parts=None, **options):
    return sp.source(range(size), part_sizes=parts).shuffle(seed=seed, **options).sharding_filter()


def uneven():
    return numbers().filter(lambda x: x % 5).local_shuffle(4)


@pytest.mark.parametrize("make", [numbers, uneven])
def test_distributed_checkpoint(make, tmp_path):
    def body(rank):
        loader, fresh = (sp.DataLoader(make(), 4, num_workers=2) for _ in range(2))
        batches = iter(loader)
        seen = list(islice(batches, 3))
        dcp.save({"loader": loader}, checkpoint_id=tmp_path)
        dcp.load({"loader": fresh}, checkpoint_id=tmp_path)
        rest = flat(list(fresh))
        assert rest == flat(list(batches))
        return flat(seen) + rest

    assert sorted(flat(run_ranks(2, body))) == sorted(make())


def test_a_gathered_state_serves_every_rank():
    def save(rank):
        loader = sp.DataLoader(uneven(), 4)
        batches = iter(loader)
        next(batches)
        return loader.state_dict(gather=True), flat(list(batches))

    def load(rank):
        loader = sp.DataLoader(uneven(), 4)
        loader.load_state_dict(saved[0][0])
        return flat(list(loader))

    saved = run_ranks(2, save)
    assert run_ranks(2, load) == [rest for _, rest in saved]


def at_epoch(loader, epoch):
    loader.set_epoch(epoch)
    return loader


def after_peeks(loader, peeks):
    for _ in range(peeks):
        next(iter(loader))
    return loader


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rank: sp.DataLoader(numbers(seed=rank), 2), "seed is"),
        (lambda rank: sp.DataLoader(numbers(60 + 2 * rank), 2), "data is"),
        (lambda rank: sp.DataLoader(["a", "b"][:: 1 - 2 * rank] * 20, 2), "data is"),
        (lambda rank: sp.DataLoader(numbers(), 2 + rank), "batch size"),
        (lambda rank: sp.DataLoader(numbers(), 4, drop_last=bool(rank)), "remainder"),
        (lambda rank: at_epoch(sp.DataLoader(numbers(), 2), rank), "epoch 0"),
        (lambda rank: after_peeks(sp.DataLoader(numbers(), 2), 2 * rank), "epoch 1"),
        (
            lambda rank: sp.DataLoader(
                numbers(parts=[6] * 10, algo="py1s"), 2, num_workers=1 + rank
            ),
            "number of workers",
        ),
    ],
)
def test_ranks_that_disagree_raise(make, message):
    def body(rank):
        steps = 0
        try:
            for steps, _ in enumerate(make(rank), 1):
                if steps <= 3:
                    dist.barrier()
        except sp.StateError as error:
            for _ in range(steps, 3):
                dist.barrier()
            return str(error)

    assert all(message in error for error in run_ranks(2, body))


def test_harmless_differences_do_not_raise_or_block():
    def body(rank):
        if rank == 0:
            assert len(list(sp.DataLoader(numbers(24, seed=9), 3))) == 4
        loader = sp.DataLoader(numbers(), 4, num_workers=rank)
        if rank == 0:
            assert len(list(loader)) == 8
        dist.barrier()
        epochs = []
        for epoch in range(3):
            loader.set_epoch(epoch)
            epochs.append([])
            for batch in loader:
                dist.all_reduce(torch.ones(1))
                epochs[-1].append(batch)
        return [flat(batches) for batches in epochs]

    for first, second in zip(*run_ranks(2, body), strict=True):
        assert sorted(first + second) == list(range(60))
