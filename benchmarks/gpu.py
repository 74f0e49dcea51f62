"""Feeding a GPU. Without one, nothing is measured."""

import os
import shutil
import statistics
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import shardpipes as sp
from benchmarks import data
from benchmarks.harness import race, rates, table

DEVICE = torch.device("cuda")
BATCH, SHAPE = 256, (224, 224, 3)
STEPS = 100
WORKERS = (1, 2, 4, 8, 14)


def finished(batches: Iterable[Any]) -> int:
    steps = sum(1 for _ in islice(batches, STEPS))
    torch.get_device_module(DEVICE).synchronize()
    return steps


def steady(feeds: dict[str, Iterator[Any]], rounds: int) -> dict[str, float]:
    """The median seconds for `STEPS`, after using up what workers made while others ran."""
    times: dict[str, list[float]] = {name: [] for name in feeds}
    for _ in range(rounds):
        for name, feed in feeds.items():
            finished(islice(feed, 2 * WORKERS[-1] + 2))
            start = time.perf_counter()
            finished(feed)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken) for name, taken in times.items()}


def moved(batches: Iterable[torch.Tensor]) -> Iterable[torch.Tensor]:
    return (batch.to(DEVICE, non_blocking=True) for batch in batches)


def usable(workers: int) -> int:
    return min(workers, len(os.sched_getaffinity(0)))


def to_the_device() -> None:
    images = list(torch.ones(BATCH, *SHAPE, dtype=torch.uint8)) * STEPS
    pinned = torch.empty(BATCH, *SHAPE, dtype=torch.uint8, pin_memory=DEVICE.type == "cuda")
    options = {"num_workers": usable(WORKERS[-1]), "persistent_workers": True}
    stock = DataLoader(images, BATCH, pin_memory=True, **options)
    contenders = {
        "a bare pinned copy": lambda: finished(moved(repeat(pinned))),
        "sp.DataLoader": partial(finished, sp.DataLoader(images, BATCH, device=DEVICE, **options)),
    }
    if shutil.disk_usage("/dev/shm").free > 4 * WORKERS[-1] * pinned.nbytes:
        contenders["torch"] = lambda: finished(moved(stock))
    rates("Ready-made images to the GPU, batches per second", race(contenders, STEPS, 3), STEPS)


def from_tars(folder: Path, workers: int) -> Iterator[torch.Tensor]:
    """One endless pass, so that no round includes the workers' start."""
    pipe = sp.read_tar(data.jpegs(folder)).shuffle().sharding_filter().cycle()
    pipe = pipe.map(lambda sample: data.crop(sample["jpg"]))
    return iter(sp.DataLoader(pipe, BATCH, num_workers=workers, device=DEVICE))


def scaling(folder: Path) -> None:
    seconds = {}
    for workers in sorted(set(map(usable, WORKERS))):
        seconds |= steady({f"{workers} workers": from_tars(folder, workers)}, 1)
    rates("JPEGs to the GPU, images per second", seconds, STEPS * BATCH)


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    """A residual block of ResNet-50."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *(convolution(inputs, width, 1), nn.ReLU(True)),
            *(convolution(width, width, 3, stride), nn.ReLU(True)),
            convolution(width, 4 * width, 1),
        )
        self.skip = (
            nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (self.path(images) + self.skip(images)).relu_()


def resnet50() -> nn.Module:
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 1 if block else stride))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def training(folder: Path) -> None:
    loader = from_tars(folder, usable(WORKERS[-1]))
    model = resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    labels = torch.randint(1000, (BATCH,), device=DEVICE)

    def step(images: torch.Tensor) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2) / 255), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    feeds = {"already on the GPU": repeat(next(iter(loader))), "from JPEG tars": loader}
    seconds = steady({name: map(step, feed) for name, feed in feeds.items()}, 3)
    rows = [
        [name, f"{taken / STEPS * 1e3:.1f} ms", f"{taken / seconds['already on the GPU']:.3f}"]
        for name, taken in seconds.items()
    ]
    table(f"ResNet-50, batches of {BATCH}", ["", "a step", "ratio"], rows)


def run(folder: Path) -> None:
    if not torch.cuda.is_available():
        print("\nThe gpu suite is skipped, as there is no GPU.")
        return
    to_the_device()
    scaling(folder)
    training(folder)
