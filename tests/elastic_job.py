"""A small training job that is killed and resized, as each trainer would run it.

Every optimizer step takes six batches. A run saves at one step, and its ranks are killed with
SIGKILL two steps later. Each rank logs its losses, as a killed process returns nothing.
"""

import json
import os
import signal
import warnings
from collections import defaultdict
from contextlib import nullcontext
from itertools import islice
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

import shardpipes as sp
from file_helpers import write_shards

GLOBAL_BATCHES = 6


class Leg(NamedTuple):
    ranks: int
    workers: int
    first: int  # the optimizer steps done before it
    saves_at: int

    @property
    def accumulated(self):
        return GLOBAL_BATCHES // self.ranks


LEGS = [Leg(2, 2, 0, 3), Leg(3, 0, 3, 6), Leg(2, 1, 6, 8)]


def write_data(folder):
    write_shards(folder / "web", [90, 40, 75, 60], "jsonl", ".gz")
    write_shards(folder / "code", [70, 55], "jsonl", ".gz")


def tokens(row):
    return torch.full((1 + row["id"] % 5,), row["id"] / 100)


def make_loader(folder, lanes, workers, **ranks):
    web = sp.read_jsonl(folder / "web").filter(lambda row: row["id"] % 7).shuffle()
    mixed = sp.mix([web, sp.read_jsonl(folder / "code").shuffle()], [3, 1], stop="never")
    packs = mixed.map(tokens).sharding_filter(**ranks).pack(5)
    warnings.filterwarnings("error", "shardpipes")  # such as that of a replay
    return sp.DataLoader(packs, 2, num_workers=workers, lanes=lanes)


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.02)


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch[:, :4]), batch[:, 4:])


def log(folder, leg, step, loss):
    with open(folder / f"losses-{leg.first}-{dist.get_rank()}.jsonl", "a") as file:
        print(json.dumps([step, loss.item()]), file=file)


def die_if_due(leg, steps_done):
    if steps_done == leg.saves_at + 2:
        dist.barrier()
        for process in (*psutil.Process().children(), psutil.Process()):
            os.kill(process.pid, signal.SIGKILL)


def save_gathered(path, model, loader):
    state = {"model": model.state_dict(), "loader": loader.state_dict(gather=True)}
    if dist.get_rank() == 0:
        torch.save(state, path)


def load_gathered(path, model, loader):
    saved = torch.load(path, weights_only=True)
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])


def train(folder, leg, model, optimizer, batches, save, backward=torch.Tensor.backward):
    """`model` is wrapped in DDP."""
    for number, batch in enumerate(batches, leg.first * leg.accumulated):
        step, last = number // leg.accumulated, (number + 1) % leg.accumulated == 0
        with nullcontext() if last else model.no_sync():
            log(folder, leg, step, loss := loss_of(model, batch))
            backward(loss / leg.accumulated)
        if last:
            optimizer.step()
            optimizer.zero_grad()
            if step + 1 == leg.saves_at:
                save()
            die_if_due(leg, step + 1)


def assert_losses_are_an_unbroken_runs(folder, lanes):
    logged = defaultdict(list)
    for leg in LEGS:
        for path in folder.glob(f"losses-{leg.first}-*"):
            for step, loss in map(json.loads, path.read_text().splitlines()):
                logged[leg.first, step].append(loss)
    steps = [(leg.first, step) for leg in LEGS for step in range(leg.first, leg.saves_at + 2)]
    assert {step: len(one) for step, one in logged.items()} == dict.fromkeys(steps, GLOBAL_BATCHES)
    unbroken = _unbroken(folder, lanes, LEGS[-1].saves_at + 2)
    for (_, step), losses in logged.items():
        torch.testing.assert_close(torch.tensor(sorted(losses)), unbroken[step])


def _unbroken(folder, lanes, steps):
    first, model, losses = LEGS[0], make_model(), []
    team = [
        make_loader(folder, lanes, first.workers, rank=rank, world_size=first.ranks)
        for rank in range(first.ranks)
    ]
    batches = (batch for step in zip(*team, strict=True) for batch in step)
    optimizer = make_optimizer(model)
    for _ in range(steps):
        step = torch.stack([loss_of(model, batch) for batch in islice(batches, GLOBAL_BATCHES)])
        losses.append(step.detach().sort().values)
        optimizer.zero_grad()
        step.mean().backward()
        optimizer.step()
    return losses
