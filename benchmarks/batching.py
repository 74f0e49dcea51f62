"""Batching by length: the padding that is left, how alike the ranks' work is, and what it costs."""

import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from lhotse import MonoCut
from lhotse.dataset.sampling import DynamicBucketingSampler
from matplotlib.patches import Patch
from numpy.typing import NDArray

import shardpipes as sp
from benchmarks.harness import PLOTS, table

SAMPLES, RANKS, LONGEST, BUDGET = 30_000, 4, 40, 200  # The last two are in seconds.
MANY_SAMPLES, MANY_RANKS = 10_000_000, 256
TOKENS, PADDING = "#2a78d6", "#f2b8a0"

Seconds = NDArray[np.float64]
# It takes the lengths, the rank, the number of ranks and the epoch, and gives batches of indices.
Contender = Callable[[Seconds, int, int, int], Iterable[list[int]]]


def durations(count: int) -> Seconds:
    return np.random.default_rng(0).lognormal(np.log(6), 0.7, count).clip(0.5, LONGEST)


def piped(batching: Callable[[Any, Seconds], Any]) -> Contender:
    def batches(seconds: Seconds, rank: int, ranks: int, epoch: int) -> Any:
        shuffled = sp.source(range(seconds.size)).shuffle()
        pipe = batching(shuffled.sharding_filter(rank=rank, world_size=ranks), seconds)
        pipe.set_epoch(epoch)
        return pipe

    return batches


class Cuts:
    """The samples as Lhotse's cuts, which are made as they are read, in an order for each epoch."""

    def __init__(self, seconds: Seconds, epoch: int) -> None:
        self.seconds = seconds
        self.order = np.random.default_rng(epoch).permutation(seconds.size)

    def __iter__(self) -> Iterator[MonoCut]:
        return (MonoCut(str(n), 0, float(self.seconds[n]), 0) for n in self.order)


def sampled(cuts: Cuts, rank: int, ranks: int, epoch: int, buckets: int) -> Iterator[list[int]]:
    sampler = DynamicBucketingSampler(
        cuts, max_duration=BUDGET, num_buckets=buckets, shuffle=True, rank=rank, world_size=ranks
    )
    sampler.set_epoch(epoch)
    return ([int(cut.id) for cut in batch] for batch in sampler)


def lhotse(buckets: int, seconds: Seconds, rank: int, ranks: int, epoch: int) -> Any:
    return sampled(Cuts(seconds, epoch), rank, ranks, epoch, buckets)


# A fixed batch size must leave room for the longest samples.
SIZE = BUDGET // LONGEST
CONTENDERS: dict[str, Contender] = {
    "batch_by": piped(lambda pipe, seconds: pipe.batch_by(seconds, BUDGET)),
    "Lhotse, 10 buckets": partial(lhotse, 10),
    "Lhotse, 30 buckets": partial(lhotse, 30),
    "max_token_bucketize": piped(
        lambda pipe, seconds: pipe.max_token_bucketize(BUDGET, seconds.item)
    ),
    "bucketbatch": piped(
        lambda pipe, seconds: pipe.bucketbatch(SIZE, sort_key=partial(sorted, key=seconds.item))
    ),
    "batch": piped(lambda pipe, seconds: pipe.batch(SIZE)),
}


def epoch_of(contender: Contender, seconds: Seconds, epoch: int) -> list[list[list[int]]]:
    """Each rank's batches. Together they must hold every sample."""
    ranks = [list(contender(seconds, rank, RANKS, epoch)) for rank in range(RANKS)]
    if len(set(chain(*chain(*ranks)))) != seconds.size:
        raise AssertionError("some samples were not delivered")
    return ranks


def kept_together(first: list[list[int]], second: list[list[int]]) -> tuple[float, float]:
    """The mean share of a sample's batch that is with it again, and the share of equal batches."""
    batch_of = {sample: number for number, batch in enumerate(second) for sample in batch}
    again = 0.0
    for batch in first:
        _, counts = np.unique([batch_of[sample] for sample in batch], return_counts=True)
        again += (counts * (counts - 1)).sum() / max(len(batch) - 1, 1)
    equal = set(map(frozenset, first)) & set(map(frozenset, second))
    return again / len(batch_of), len(equal) / len(first)


def quality() -> None:
    seconds, rows = durations(SAMPLES), [["target", "≥ 95%", "≥ 90%", "≤ 1.1", *[""] * 5]]
    for name, contender in CONTENDERS.items():
        epoch_of(contender, seconds[:1000], 0)  # a warm-up
        start = time.process_time()
        ranks, later = (epoch_of(contender, seconds, epoch) for epoch in range(2))
        taken = (time.process_time() - start) / 2 / RANKS
        batches = list(chain(*ranks))
        padded = np.array([len(batch) * seconds[batch].max() for batch in batches])
        steps = np.array(
            [[seconds[batch].max() for batch in step] for step in zip(*ranks, strict=False)]
        )
        imbalance = steps.max(1) / steps.mean(1)
        fewest, most = min(map(len, ranks)), max(map(len, ranks))
        rows.append(
            [
                name,
                f"{sum(seconds[batch].sum() for batch in batches) / padded.sum():.1%}",
                f"{padded.mean() / BUDGET:.1%}",
                f"{imbalance.mean():.3f}",
                f"{imbalance.max():.2f}",
                *(f"{share:.1%}" for share in kept_together(batches, list(chain(*later)))),
                f"{most}" if fewest == most else f"{fewest} to {most}",
                f"{taken:.3f}",
            ]
        )
    header = ["", "not padding", "of the budget", "longest / mean of a step", "in the worst step"]
    header += ["same neighbours", "same batches", "steps", "CPU s of a rank's epoch"]
    table(f"Batches on {RANKS} ranks", header, rows)


def short_epochs() -> None:
    rows = []
    for count, ranks in ((300_000, 64), (30_000, 16), (30_000, 64), (3_000, 16)):
        seconds = durations(count)
        shares = [list(CONTENDERS["batch_by"](seconds, rank, ranks, 0)) for rank in range(ranks)]
        longest = np.array([[seconds[batch].max() for batch in share] for share in shares])
        padded = longest * [list(map(len, share)) for share in shares]
        used = (f"{seconds.sum() / padded.sum():.1%}", f"{padded.mean() / BUDGET:.1%}")
        worst = (longest.max(0) / longest.mean(0)).max()
        rows.append([f"{count:,}", ranks, len(shares[0]), *used, f"{worst:.2f}"])
    header = ["samples", "ranks", "steps", "not padding", "of the budget", "in the worst step"]
    table("batch_by on more ranks, in fewer steps", header, rows)


def mean_places(contender: Contender, seconds: Seconds, ranks: int, epochs: int) -> Seconds:
    """Each sample's mean step over the epochs, from 0 at an epoch's start to 1 at its end."""
    places = np.zeros(seconds.size)
    for epoch in range(epochs):
        for rank in range(ranks):
            batches = list(contender(seconds, rank, ranks, epoch))
            steps = (np.arange(len(batches)) + 0.5) / len(batches)
            places[list(chain(*batches))] += steps.repeat(list(map(len, batches)))
    return places / epochs


def fairness() -> None:
    seconds, rows = durations(SAMPLES), []
    tenths = np.array_split(np.argsort(seconds), 10)
    for name, ranks, epochs in (
        ("batch_by", RANKS, 100),
        ("batch", RANKS, 100),
        ("Lhotse, 10 buckets", 1, 10),
    ):
        places = mean_places(CONTENDERS[name], seconds, ranks, epochs)
        by_length = (f"{places[tenth].mean():.2f}" for tenth in (tenths[0], tenths[-1]))
        # The mean of n uniform places has a variance of 1 / 12n.
        rows.append([name, ranks, epochs, *by_length, f"{places.std() * np.sqrt(12 * epochs):.2f}"])
    header = ["", "ranks", "epochs", "shortest tenth", "longest tenth", "spread / a fair draw's"]
    table("A sample's mean place in the epoch", header, rows)


def first_batch() -> None:
    seconds, rows = durations(MANY_SAMPLES), [["target", "< 2", "a few", ""]]
    cuts = Cuts(seconds, 0)
    starts: dict[str, Callable[[], Iterable[list[int]]]] = {
        "batch_by": lambda: CONTENDERS["batch_by"](seconds, 3, MANY_RANKS, 0),
        "Lhotse, 10 buckets": lambda: sampled(cuts, 3, MANY_RANKS, 0, 10),
    }
    for name, start in starts.items():
        times = []
        for _ in range(3):
            began = time.process_time()
            next(iter(start()))
            times.append(time.process_time() - began)
        tracemalloc.start()
        next(_running := iter(start()))
        sizes = [f"{size / MANY_SAMPLES:.1f}" for size in tracemalloc.get_traced_memory()]
        tracemalloc.stop()
        rows.append([name, f"{np.median(times):.2f}", *sizes])
    header = ["", "CPU s", "bytes a sample, held", "at the peak"]
    table(f"The first batch of {MANY_SAMPLES:,} lengths, on one rank of {MANY_RANKS}", header, rows)


def picture() -> None:
    """Draw the first batches of each way of batching, and say how much of its epoch is padding."""
    lengths = np.random.default_rng(0).lognormal(np.log(200), 0.8, 10_000).clip(8, 1024).astype(int)
    documents = sp.source(lengths).map(np.ones).shuffle(seed=1).sharding_filter()
    ways = {
        "batch(8)": documents.batch(8),
        "bucketbatch(8)": documents.bucketbatch(8),
        "max_token_bucketize(4096)": documents.max_token_bucketize(4096),
        "batch_by(lengths, 4096)": documents.batch_by(lengths, 4096),
        "pack(1024, split=False)": documents.pack(1024, split=False).batch(4),
    }
    figure, panels = plt.subplots(1, 5, figsize=(11, 4.4), sharey=True, layout="constrained")
    for axes, (name, pipe) in zip(panels, ways.items(), strict=True):
        batches = [([row.sum() for row in batch], max(map(len, batch))) for batch in pipe]
        padding = 1 - lengths.sum() / sum(len(rows) * width for rows, width in batches)
        top = 0
        for rows, width in batches:
            if top > 100:
                break
            edges = np.arange(top, top + len(rows) + 1)
            for values, colour in (([width] * len(rows), PADDING), (rows, TOKENS)):
                axes.stairs(values, edges, orientation="horizontal", fill=True, color=colour)
            top += len(rows) + 2
        axes.set_title(f"{name}\n{padding:.1%} padding", fontsize=10.5)
        axes.set(xlim=(0, 1024), ylim=(100, 0), xticks=[0, 512, 1024], yticks=[], xlabel="tokens")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("the rows of the first batches")
    keys = [Patch(color=TOKENS, label="tokens"), Patch(color=PADDING, label="padding")]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(PLOTS / "padding.png", dpi=100)


def run(folder: Path) -> None:
    quality()
    short_epochs()
    fairness()
    first_batch()
    picture()
