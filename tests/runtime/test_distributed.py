"""Real gloo ranks under torch's own DataLoader."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import shardpipes as sp
from helpers import flat, run_ranks


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_ranks_agree_on_a_fresh_order_each_epoch(workers, persistent):
    pipe = sp.source(range(100)).sharding_filter()  # built before the group exists

    def body(rank):
        torch.manual_seed(rank)
        loader = DataLoader(
            pipe, batch_size=5, shuffle=True, num_workers=workers, persistent_workers=persistent
        )
        return [flat(list(loader)) for _ in range(3)]

    first, second = run_ranks(2, body)
    assert all(sorted(a + b) == list(range(100)) for a, b in zip(first, second, strict=True))
    assert len({frozenset(epoch) for epoch in first}) == 3


@pytest.mark.parametrize(("context", "ranks"), [("fork", 4), ("spawn", 2), ("forkserver", 2)])
def test_workers_keep_their_rank(context, ranks):
    def body(rank):
        import multiprocessing.forkserver

        # A fork server that the test process started is not this rank's child.
        multiprocessing.forkserver._forkserver.__init__()
        pipe = sp.source(range(100)).shuffle().sharding_filter()
        return flat(list(DataLoader(pipe, num_workers=2, multiprocessing_context=context)))

    by_rank = run_ranks(ranks, body)
    assert list(map(len, by_rank)) == [100 // ranks] * ranks
    assert sorted(flat(by_rank)) == list(range(100))


def test_the_last_step_does_not_hang():
    def body(rank):
        pipe = sp.source(range(5)).shuffle().sharding_filter().batch(2)
        steps = []
        for batch in DataLoader(pipe, batch_size=None):
            dist.all_reduce(torch.ones(1))
            steps.append(batch)
        return steps

    by_rank = run_ranks(2, body)
    assert list(map(len, by_rank)) == [2, 2]
    assert sorted(flat(by_rank)) == list(range(5))


@pytest.mark.parametrize("as_mesh", [False, True])
def test_model_parallel_peers_get_the_same_batches(as_mesh):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        with pytest.raises(ValueError, match="2 dimensions"):
            sp.source([]).sharding_filter(group=mesh)
        group = mesh["data"] if as_mesh else mesh.get_group("data")
        pipe = sp.source(range(40)).shuffle().sharding_filter(group=group).batch(4)
        context = "spawn" if as_mesh else "fork"
        return list(
            DataLoader(pipe, batch_size=None, num_workers=1, multiprocessing_context=context)
        )

    by_rank = run_ranks(4, body)
    assert by_rank[0] == by_rank[1]
    assert by_rank[2] == by_rank[3]
    assert sorted(flat(by_rank[::2])) == list(range(40))


def test_processes_with_different_hash_seeds_cover_the_data():
    script = (
        "import os, torch, shardpipes as sp\n"
        "torch.manual_seed(int(os.environ['RANK']))\n"
        "pipe = sp.source(range(80), part_sizes=[10] * 8).shuffle(algo='py1b').sharding_filter()\n"
        "loader = torch.utils.data.DataLoader(pipe, batch_size=None)\n"
        "print([list(loader) for _ in range(3)])\n"
    )
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "4", "PYTHONHASHSEED": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(4)
    ]
    by_rank = [json.loads(process.communicate()[0]) for process in processes]
    for epoch in zip(*by_rank, strict=True):
        assert sorted(flat(list(epoch))) == list(range(80))
