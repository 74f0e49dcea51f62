"""What each shuffle buys: mixing against parts open, and training on label-sorted data."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch

import shardpipes as sp
from benchmarks.harness import PLOTS, table
from shardpipes.demo.model import DigitClassifier

PART = 500
RANKS, BATCH, EPOCHS, SEEDS = 2, 32, 3, 8


def parts_open_and_mixed(**shuffle: Any) -> tuple[int, float]:
    pipe = sp.source(range(200 * PART), part_sizes=[PART] * 200).shuffle(**shuffle)
    parts = np.fromiter(pipe, int) // PART
    changes = np.zeros(parts.size + 1, int)
    changes[np.unique(parts, return_index=True)[1]] += 1
    changes[parts.size - np.unique(parts[::-1], return_index=True)[1]] -= 1
    mixed = statistics.mean(
        len(set(batch)) for batch in parts[: parts.size // 64 * 64].reshape(-1, 64)
    )
    return changes.cumsum().max(), mixed


def mixing() -> None:
    figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
    sizes = [PART * parts for parts in (1, 2, 4, 8, 16, 32, 64)]
    for algo in ("py1b", "py1br", "py1e", "buffer"):
        argument = "buffer_size" if algo == "buffer" else "block_size"
        points = [parts_open_and_mixed(algo=algo, **{argument: size}) for size in sizes]
        axes.plot(*zip(*points, strict=True), "o-", markersize=4, label=algo)
    for algo, label in (("py1s", "py1s, py2s"), ("naive", "naive")):
        axes.plot(*parts_open_and_mixed(algo=algo), "s", label=label)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="most parts open at once",
        ylabel="distinct parts in a batch of 64",
    )
    axes.legend()
    figure.savefig(PLOTS / "mixing.png", dpi=100)


def train(
    of_rank: Callable[[int, int], Any], seed: int, images: torch.Tensor, labels: torch.Tensor
) -> tuple[float, float]:
    """Test accuracy, and the mean number of labels in one rank's batch."""
    torch.manual_seed(seed)
    model = DigitClassifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    pipes, variety = [of_rank(rank, seed).batch(BATCH) for rank in range(RANKS)], []
    for epoch in range(EPOCHS):
        for pipe in pipes:
            pipe.set_epoch(epoch)
        for step in zip(*pipes, strict=True):
            variety += [len(labels[batch].unique()) for batch in step]
            chosen = [index for batch in step for index in batch]  # what DDP's average comes to
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[chosen]), labels[chosen]).backward()
            optimizer.step()
    [(test_images, test_labels)] = sp.datasets.Digits("test").batch(1000).collate()
    return (model(test_images).argmax(1) == test_labels).float().mean().item(), statistics.mean(
        variety
    )


def training() -> None:
    [(images, labels)] = sp.datasets.Digits("train").batch(2000).collate()
    labels, order = labels.sort(stable=True)
    images, size = images[order], len(labels)
    source = sp.source(range(size), part_sizes=[36] * 39 + [34])

    def shuffled(**options: Any) -> Callable[[int, int], Any]:
        return lambda rank, seed: source.shuffle(seed=seed, **options).sharding_filter(
            rank=rank, world_size=RANKS
        )

    orders = {
        "naive": shuffled(algo="naive"),
        **{algo: shuffled(algo=algo, block_size=288) for algo in ("py1b", "py1br", "py1e")},
        "buffer": shuffled(buffer_size=288),
        **{algo: shuffled(algo=algo) for algo in ("py1s", "py2s")},
        "shard, then shuffle": lambda rank, seed: sp.source(
            range(rank * size // RANKS, (rank + 1) * size // RANKS)
        ).shuffle(seed=seed),
        "no shuffle": lambda rank, seed: source.sharding_filter(rank=rank, world_size=RANKS),
    }
    results = {
        name: np.array([train(order, seed, images, labels) for seed in range(SEEDS)])
        for name, order in orders.items()
    }
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.6), sharey=True, layout="constrained")
    for column, (axes, title) in enumerate(
        zip(panels, ("test accuracy", "labels in a rank's batch"), strict=True)
    ):
        for name, runs in results.items():
            axes.plot(runs[:, column], [name] * SEEDS, "o", color="C0", alpha=0.5)
        axes.set_xlabel(title)
    panels[0].invert_yaxis()
    figure.savefig(PLOTS / "training.png", dpi=100)
    rows = (
        [name, f"{runs[:, 0].mean():.1%} ± {runs[:, 0].std():.1%}", f"{runs[:, 1].mean():.1f}"]
        for name, runs in results.items()
    )
    table(
        "Training on label-sorted digits", ["", "test accuracy", "labels in a rank's batch"], rows
    )


def run(folder: Path) -> None:
    PLOTS.mkdir(exist_ok=True)
    mixing()
    training()
