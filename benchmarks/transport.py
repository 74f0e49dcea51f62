"""The cost of getting ready-made batches from workers, of stacking, and of slow samples."""

import mmap
import multiprocessing
import random
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import shardpipes as sp
from benchmarks.harness import one_core, race, rates, total

WORKERS, SLOTS = 2, 4
# A batch, and how many of them make a round.
BATCHES = {
    "3 tensors of 8 x 2,048 int64": ([torch.ones(8, 2048, dtype=torch.int64)] * 3, 8000),
    "40 columns of 8,192 float32": ([torch.ones(8192)] * 40, 1200),
    "64 x 3 x 224 x 224 uint8": ([torch.ones(64, 3, 224, 224, dtype=torch.uint8)], 400),
}
# torch's loader is so slow that it runs only one in this many of a round's batches.
TORCHS_SHARE = 4


class Repeated:
    """A data set whose every item is a copy of the same batch."""

    def __init__(self, batch: list[torch.Tensor], count: int) -> None:
        self.batch, self.count = batch, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        return [tensor.clone() for tensor in self.batch]


def ring(data: Repeated) -> Iterator[list[torch.Tensor]]:
    """The ideal case: fixed shapes, a shared ring for each worker, and one copy out of it."""

    def slot() -> list[torch.Tensor]:
        return [
            torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype).view(tensor.shape)
            for tensor in data.batch
        ]

    def work(slots: list[list[torch.Tensor]], pipe: Any) -> None:
        torch.set_num_threads(1)
        for index, targets in zip(range(len(data) // WORKERS), cycle(slots)):
            if index >= SLOTS:
                pipe.recv_bytes()
            for target, tensor in zip(targets, data[index], strict=True):
                target.copy_(tensor)
            pipe.send_bytes(b"")

    context = multiprocessing.get_context("fork")
    rings = [([slot() for _ in range(SLOTS)], *context.Pipe()) for _ in range(WORKERS)]
    workers = [context.Process(target=work, args=(slots, end)) for slots, _, end in rings]
    for worker in workers:
        worker.start()
    for index in range(len(data)):
        slots, pipe, _ = rings[index % WORKERS]
        pipe.recv_bytes()
        yield [tensor.clone() for tensor in slots[index // WORKERS % SLOTS]]
        if index + SLOTS * WORKERS < len(data):
            pipe.send_bytes(b"")
    for worker in workers:
        worker.join()


def same(batch: Any) -> Any:
    return batch


def counted(make: Any, data: Any, factor: int = 1) -> int:
    return sum(1 for _ in make(data)) * factor


def hand_over(title: str, batch: list[torch.Tensor], count: int) -> None:
    options = {"batch_size": None, "num_workers": WORKERS, "collate_fn": same}
    data, few = Repeated(batch, count), Repeated(batch, count // TORCHS_SHARE)
    contenders = {
        "torch": partial(counted, partial(DataLoader, **options), few, TORCHS_SHARE),
        "sp.DataLoader": partial(counted, partial(sp.DataLoader, **options), data),
        "a bare ring": partial(counted, ring, data),
    }
    seconds = race(contenders, count, 3)
    seconds["torch"] *= TORCHS_SHARE
    rates(f"{title}, batches per second from 2 workers", seconds, count)


def stacking() -> None:
    images = list(torch.ones(256, 3, 224, 224, dtype=torch.uint8)) * 40
    contenders = {
        "torch": partial(counted, partial(DataLoader, batch_size=256), images, 256),
        "sp.DataLoader": partial(counted, partial(sp.DataLoader, batch_size=256), images, 256),
    }
    with one_core():
        seconds = race(contenders, len(images), 3)
    rates("Stacking 256 x 3 x 224 x 224 uint8, images per second", seconds, len(images))


class Sleeping:
    """A data set whose samples take 1 ms each, except a random 2% that take 100 times as long."""

    def __init__(self, count: int) -> None:
        slow = set(random.Random(0).sample(range(count), count // 50))
        self.seconds = [0.1 if index in slow else 0.001 for index in range(count)]

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> int:
        time.sleep(self.seconds[index])
        return index


def slow_samples() -> None:
    data, workers = Sleeping(6000), 4
    options = {"batch_size": 4, "num_workers": workers}
    loaders = {
        "torch": DataLoader(data, **options),
        "sp.DataLoader": sp.DataLoader(data, **options),
        "the same, with prefetch_factor=2": sp.DataLoader(data, prefetch_factor=2, **options),
    }
    seconds = race({name: partial(total, one) for name, one in loaders.items()}, len(data), 3)
    limit = {"no idle worker": sum(data.seconds) / workers}
    rates("2% slow samples, 4 workers, samples per second", limit | seconds, len(data))


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    for title, (batch, count) in BATCHES.items():
        hand_over(title, batch, count)
    stacking()
    slow_samples()
