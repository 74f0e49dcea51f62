"""What seeding the global generators costs pipes that draw no random numbers, and ones that do."""

import json
import random
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils.data import TensorDataset

import shardpipes as sp
from benchmarks.harness import one_core, table, timed_rounds, total
from shardpipes.core.draws import Draws

SAMPLES, BATCH, ROUNDS = 200_000, 64, 45
FEW = SAMPLES // 10  # for the slower pipes


class Text:
    """Items whose method the search for draws can't see, so that the stage has to try it."""

    text = json.dumps({"id": 1, "words": ["a", "few", "words"]})

    def parsed(self) -> int:
        return json.loads(self.text)["id"]


def numbers() -> Iterator[int]:
    yield from range(SAMPLES)


def shuffled() -> Iterator[int]:
    yield from random.sample(range(FEW), FEW)


def sharded(data: Any) -> sp.Pipe[Any]:
    return sp.source(data).sharding_filter()


# Each pipe, with its number of samples.
WITHOUT_DRAWS = {
    "trivial map": (sharded(range(SAMPLES)).map(lambda x: x + 1), SAMPLES),
    "trivial map and filter": (sharded(range(SAMPLES)).map(lambda x: x + 1).filter(bool), SAMPLES),
    "stream, trivial map": (sharded(numbers).map(lambda x: x + 1), SAMPLES),
    "TensorDataset": (sharded(TensorDataset(torch.ones(FEW))).map(len), FEW),
    "filter, unknown method": (
        sharded([Text()] * SAMPLES).filter(bool).map(lambda x: x.parsed()),
        SAMPLES,
    ),
}
WITH_DRAWS = {
    "counted map": (sharded(range(FEW)).map(lambda x: random.random()), FEW),
    "filter, map": (sharded(range(1, FEW + 1)).filter(bool).map(lambda x: random.random()), FEW),
    "shuffling stream": (sharded(shuffled), FEW),
}


def cpu_seconds() -> float:
    """The CPU time of this process, and of its workers that have ended."""
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + workers.ru_utime + workers.ru_stime


def epoch(loader: Any, *, seeded: bool) -> Callable[[], int]:
    def one() -> int:
        with nullcontext() if seeded else mock.patch.object(Draws, "of", return_value=None):
            return total(loader)

    return one


def with_and_without(
    pipe: sp.Pipe[Any], samples: int, workers: int, *, seeded: bool = True
) -> Iterator[tuple[float, float]]:
    """The CPU seconds of a pass with seeding and of one without, for each round."""
    contender = partial(epoch, sp.DataLoader(pipe, BATCH, num_workers=workers, collate_fn=list))
    contenders = {"with": contender(seeded=seeded), "without": contender(seeded=False)}
    return zip(*timed_rounds(contenders, samples, ROUNDS, cpu_seconds).values(), strict=True)


def ratios(pipe: sp.Pipe[Any], samples: int, *, seeded: bool = True) -> Iterator[str]:
    """The median ratio within a round, which is steadier than the ratio of the medians."""
    for workers in (0, 2):
        rounds = with_and_without(pipe, samples, workers, seeded=seeded)
        yield f"{statistics.median(first / second for first, second in rounds):.3f}"


def run(folder: Path) -> None:
    with one_core():
        rows = [[name, *ratios(*case)] for name, case in WITHOUT_DRAWS.items()]
        rows.append(
            ["control: neither is seeded", *ratios(*WITHOUT_DRAWS["trivial map"], seeded=False)]
        )
        title = "Pipes that draw nothing: CPU time with seeding, of that without"
        table(title, ["", "no workers", "2 workers"], rows)
        rows = []
        for name, (pipe, samples) in WITH_DRAWS.items():
            added = (seeded - plain for seeded, plain in with_and_without(pipe, samples, 0))
            rows.append([name, f"{statistics.median(added) / samples * 1e6:.1f}"])
        table(f"Pipes that draw, in batches of {BATCH}", ["", "added microseconds a sample"], rows)
