"""A small training job that is killed and resized, as each trainer would run it.

Every optimizer step takes six batches. A run saves at one step, and its ranks are killed with
SIGKILL two steps later. Each rank logs its steps, as a killed process returns nothing.
"""

import json
import os
import signal
import warnings
from collections import defaultdict
from contextlib import nullcontext
from itertools import count, islice
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

import shardpipes as sp
from file_helpers import write_shards

GLOBAL_BATCHES = 6
KEPT = [number for number in range(140) if number % 2 or number < 12]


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


def make_uneven_loader(workers):
    """A finite pipe, of which one of two ranks has 6 samples and the other 70.

    The first leg saves in the middle of the hand-over, and the second within the epoch's last two
    steps, which are cut anew.
    """
    numbers = sp.source(range(140)).sharding_filter().filter(KEPT.__contains__).local_shuffle(8)
    warnings.filterwarnings("error", "shardpipes")
    return sp.DataLoader(numbers.map(lambda n: torch.full((5,), n / 100)), 2, num_workers=workers)


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.02)


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch[:, :4]), batch[:, 4:])


def log(folder, leg, step, loss, epoch, batch):
    with open(folder / f"steps-{leg.first}-{dist.get_rank()}.jsonl", "a") as file:
        numbers = (batch[:, 0] * 100).round().int().tolist()
        print(json.dumps([step, loss.item(), epoch, numbers]), file=file)


def die_if_due(leg, steps_done):
    if steps_done == leg.saves_at + 2:
        dist.barrier()
        for process in (*psutil.Process().children(), psutil.Process()):
            os.kill(process.pid, signal.SIGKILL)


def save(path, model, loader):
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, path)


def load(path, model, loader):
    saved = torch.load(path, weights_only=True)
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])


def train(folder, leg, model, optimizer, loader, save, wrapper=None, accelerator=None):
    """`model` is wrapped in DDP. An `accelerator` accumulates the gradients in its own way."""
    iterated = loader if wrapper is None else wrapper
    batches = ((epoch, batch) for epoch in count(loader.epoch) for batch in iterated)
    for number, (epoch, batch) in enumerate(batches, leg.first * leg.accumulated):
        step, last = number // leg.accumulated, (number + 1) % leg.accumulated == 0
        usual = nullcontext() if last else model.no_sync()
        with accelerator.accumulate(model) if accelerator else usual:
            log(folder, leg, step, loss := loss_of(model, batch), epoch, batch)
            if accelerator:
                accelerator.backward(loss)
            else:
                (loss / leg.accumulated).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()
            if step + 1 == leg.saves_at:
                save()
            die_if_due(leg, step + 1)


def _logged(folder):
    """The loss, the epoch and the samples of each batch, by the leg and the optimizer step."""
    logged = defaultdict(list)
    for leg in LEGS:
        for path in folder.glob(f"steps-{leg.first}-*"):
            for step, *fields in map(json.loads, path.read_text().splitlines()):
                logged[leg, step].append(fields)
    steps = [(leg, step) for leg in LEGS for step in range(leg.first, leg.saves_at + 2)]
    assert {step: len(one) for step, one in logged.items()} == dict.fromkeys(steps, GLOBAL_BATCHES)
    return logged


def assert_the_uneven_epoch_has_each_sample_once(folder):
    by_leg = defaultdict(list)
    for (leg, step), batches in _logged(folder).items():
        if step < leg.saves_at:
            by_leg[leg] += [one for _, epoch, numbers in batches if not epoch for one in numbers]
    assert sorted(number for numbers in by_leg.values() for number in numbers) == KEPT
    assert 0 < len(by_leg[LEGS[-1]]) <= 2 * LEGS[1].ranks


def assert_losses_are_an_unbroken_runs(folder, lanes):
    unbroken = _unbroken(folder, lanes, LEGS[-1].saves_at + 2)
    for (_, step), batches in _logged(folder).items():
        losses = sorted(loss for loss, _, _ in batches)
        torch.testing.assert_close(torch.tensor(losses), unbroken[step])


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
