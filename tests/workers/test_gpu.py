"""What only a real GPU can show."""

import sys

import pytest
import torch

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
    moved = device._moved
    monkeypatch.setattr(device, "_moved", lambda *given: torch.cuda._sleep(10**7) or moved(*given))
    pipe = sp.source(range(800)).map(lambda number: torch.full((size,), number))
    work, ends = torch.eye(4096, device="cuda"), []
    for batch in sp.DataLoader(pipe, 2, device="cuda", **options):
        work = work @ work
        ends.append(torch.stack(batch.aminmax(dim=1), 1))
    assert torch.cat(ends).tolist() == [[number, number] for number in range(800)]


_UNDER_NCCL = """
import os, torch, torch.distributed as dist, shardpipes as sp
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
pipe = sp.source(range(60)).sharding_filter().filter(lambda n: n % 2 or n < 20)
ours = sp.DataLoader(pipe, 2, num_workers=1, device="cuda")
other = sp.fullsync(pipe.batch(2).collate().map(torch.Tensor.cuda))
totals = torch.stack([sum(batch.sum() for batch in loader) for loader in (ours, other)])
dist.all_reduce(totals)
if dist.get_rank() == 0:
    print(*totals.tolist())
dist.destroy_process_group()
"""


def test_ranks_are_levelled_under_nccl():
    """Batches change ranks only where there are two GPUs."""
    ranks = min(torch.cuda.device_count(), 2)
    printed = run(torchrun_command(ranks, "--no-python", sys.executable, "-c", _UNDER_NCCL))
    assert printed.split()[-2:] == [str(sum(n for n in range(60) if n % 2 or n < 20))] * 2
