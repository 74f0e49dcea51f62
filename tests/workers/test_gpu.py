"""What only a real GPU can show."""

import sys
from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import shardpipes as sp
from helpers import consumer, flat, run, torchrun_command
from shardpipes.core.buffers import LARGE
from shardpipes.loader import device

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


def test_batches_copied_ahead_are_not_counted():
    pipe = sp.source(range(40)).shuffle().sharding_filter()
    first, second = (sp.DataLoader(pipe, 4, device="cuda", num_workers=2) for _ in range(2))
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    rest = list(second)
    assert rest[0].is_cuda
    assert flat(rest) == consumer(pipe)[8:]


@pytest.mark.parametrize("size", [4096, LARGE * 8])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 4}, {"num_workers": 4, "worker_type": "thread"}]
)
def test_no_batch_is_overwritten_while_the_gpu_is_behind(size, options, monkeypatch):
    moved = device.moved
    monkeypatch.setattr(device, "moved", lambda *given: torch.cuda._sleep(10**7) or moved(*given))
    pipe = sp.source(range(800)).map(lambda number: torch.full((size,), number))
    work, ends = torch.eye(4096, device="cuda"), []
    for batch in sp.DataLoader(pipe, 2, device="cuda", **options):
        work = work @ work
        ends.append(torch.stack(batch.aminmax(dim=1), 1))
    assert torch.cat(ends).tolist() == [[number, number] for number in range(800)]


@dataclass
class Fields:
    x: torch.Tensor


class Own:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Own(self.x.to(device))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("make", "values_of"),
    [
        (Own, lambda batch: batch.x),
        (Fields, lambda batch: batch.x),
        (lambda x: UserDict(x=x), lambda batch: batch["x"]),
        (lambda x: pack_sequence([x.view(1, -1)]), lambda batch: batch.data),
        (torch.Tensor.to_sparse, lambda batch: batch._values()),
    ],
)
def test_no_kind_of_batch_is_overwritten_before_it_is_read(make, values_of, workers):
    pipe = sp.source(range(1, 101)).map(lambda number: make(torch.full((4096,), number)))
    ends = []
    for batch in sp.DataLoader(
        pipe, None, collate_fn=lambda one: one, device="cuda", num_workers=workers
    ):
        torch.cuda._sleep(10**7)
        ends.append(torch.stack(values_of(batch).aminmax()))
    assert all(end.is_cuda for end in ends)
    assert torch.stack(ends).tolist() == [[number, number] for number in range(1, 101)]


def test_reserved_memory_does_not_grow_with_the_passes():
    loader = sp.DataLoader(torch.zeros(8, 1 << 22), 1, device="cuda")

    def reserved_after(passes):
        for _ in range(passes):
            for _ in loader:
                torch.cuda.synchronize()
        return torch.cuda.memory_reserved()

    assert reserved_after(3) == reserved_after(20)


_UNDER_NCCL = """
import os, torch, torch.distributed as dist, shardpipes as sp
gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl", device_id=gpu)
pipe = sp.source(range(60)).sharding_filter().filter(lambda n: n % 2 or n < 20)
ours = sp.DataLoader(pipe, 2, num_workers=1, device=gpu)
other = sp.fullsync(pipe.batch(2).collate().map(lambda batch: batch.to(gpu)))
totals = torch.stack([sum(batch.sum() for batch in loader) for loader in (ours, other)])
dist.all_reduce(totals)
ours.state_dict(gather=True)
if dist.get_rank() == 0:
    print(*totals.tolist())
dist.destroy_process_group()
"""


def test_ranks_are_levelled_under_nccl():
    """Batches change ranks only where there are two GPUs."""
    ranks = min(torch.cuda.device_count(), 2)
    printed = run(torchrun_command(ranks, "--no-python", sys.executable, "-c", _UNDER_NCCL))
    assert printed.split()[-2:] == [str(sum(n for n in range(60) if n % 2 or n < 20))] * 2
