"""What one rank's batches, `stats()` and `state_dict()` cost as the ranks become more."""

import operator
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

import shardpipes as sp
from benchmarks.harness import one_core, table

SAMPLES, BATCH, STEPS = 100_000_000, 8, 1024
ROWS = 4_000_000  # for stages that need a value of each row
Shard = Callable[[Any], Any]


class Costs(NamedTuple):
    """One rank's CPU seconds."""

    first: float  # from `iter` to the first batch
    batch: float  # for each later batch
    first_state: float
    state: float
    stats: float


def numbers(count: int = SAMPLES) -> Any:
    return sp.source(range(count))


def in_parts(algo: str) -> Any:
    return sp.source(range(SAMPLES), part_sizes=[SAMPLES // 10_000] * 10_000).shuffle(algo=algo)


@cache
def lengths() -> np.ndarray:
    return np.random.default_rng(0).integers(1, 100, ROWS)


def mix(inputs: int, *, named: bool = True, stop: Any = "never", make: Any = None) -> Any:
    pipes = [make() if make else numbers(SAMPLES + n).shuffle() for n in range(inputs)]
    weights = [1 + n % 7 for n in range(inputs)]
    return sp.mix({f"s{n}": p for n, p in enumerate(pipes)} if named else pipes, weights, stop=stop)


def batched(make: Callable[[], Any]) -> Shard:
    return lambda shard: shard(make()).batch(BATCH)


PIPES: dict[str, Shard] = {
    "concat": batched(lambda: numbers().concat(numbers()).shuffle()),
    "zip": batched(lambda: numbers().zip(numbers()).shuffle()),
    "cycle": batched(lambda: numbers().shuffle().cycle()),
    "cycle of 50,000": batched(lambda: numbers(50_000).shuffle().cycle()),
    "batch_by": lambda shard: shard(numbers(ROWS).shuffle()).batch_by(lengths(), 400),
    "bucketbatch": lambda shard: shard(numbers().shuffle()).bucketbatch(BATCH, sort_key=sorted),
    "expand": batched(lambda: numbers(ROWS).expand(lengths(), max).shuffle()),
    "windows": batched(lambda: sp.from_arrays(x=lengths()).windows({"x": [0, 1]}).shuffle()),
    "sample": batched(lambda: numbers(ROWS).sample(lengths(), ROWS)),
    "random_split": batched(lambda: numbers().random_split([0.9, 0.1], 0)[0].shuffle()),
    "header and skip": batched(lambda: numbers().skip(9).shuffle().header(SAMPLES - 99)),
    "local_shuffle": lambda shard: shard(numbers()).local_shuffle(1000).batch(BATCH),
    "buffer, without parts": batched(lambda: numbers().shuffle(algo="buffer")),
    **{
        algo: batched(partial(in_parts, algo))
        for algo in ("naive", "buffer", "py1s", "py2s", "py1b", "py1br", "py1e", "runs")
    },
    "mix by step": lambda shard: sp.mix(
        [shard(numbers().shuffle()).batch(BATCH) for _ in range(20)], [1] * 20, per="step"
    ),
    "mix, to its end": batched(partial(mix, 20, stop="all")),
    "mix of py1b": batched(partial(mix, 20, stop="first", make=partial(in_parts, "py1b"))),
    "endless mix of py1b": batched(partial(mix, 20, make=partial(in_parts, "py1b"))),
    "endless mix of 50,000": batched(partial(mix, 20, make=lambda: numbers(50_000).shuffle())),
    "shuffled mix": batched(lambda: mix(20, stop="first").shuffle()),
    "cycled mix": batched(lambda: mix(20, stop="first").cycle()),
    "skipped mix": batched(lambda: mix(20).skip(1000)),
}


def seconds(function: Callable[[], Any]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def costs(make: Shard, ranks: int, rounds: int = 3, steps: int = STEPS) -> Costs:
    """The least of each cost over some rounds, in each of which the pipe is built anew."""

    def once() -> Costs:
        pipe = make(lambda pipe: pipe.sharding_filter(rank=3, world_size=ranks))
        loader = sp.DataLoader(pipe, batch_size=None)
        batches, made = iter(loader), []
        first = seconds(lambda: next(batches))
        first_state = seconds(loader.state_dict)
        later = min(steps, operator.length_hint(loader, steps + 2) - 2)
        batch = seconds(lambda: made.extend(islice(batches, later))) / len(made)
        return Costs(first, batch, first_state, seconds(loader.state_dict), seconds(loader.stats))

    return Costs(*np.min([once() for _ in range(rounds)], axis=0))


def row(name: str, few: Costs, many: Costs) -> list[str]:
    units = (1e3, 1e6, 1e3, 1e3, 1e3)
    cells = (f"{a * unit:.1f}, {b * unit:.1f}" for a, b, unit in zip(few, many, units, strict=True))
    return [name, *cells, f"{many.batch / few.batch:.1f}"]


def compare(title: str, pipes: dict[str, Shard], many: int) -> None:
    header = ["", "first batch, ms", "batch, µs", "first state, ms", "state, ms", "stats, ms"]
    rows = (row(name, costs(make, 64), costs(make, many)) for name, make in pipes.items())
    table(f"{title}: one rank of 64, and of {many:,}", [*header, "ratio of a batch"], rows)


def run() -> None:
    mixes = {
        f"{inputs} inputs in a {kind}": batched(partial(mix, inputs, named=kind == "dict"))
        for inputs in (20, 200)
        for kind in ("list", "dict")
    }
    with one_core():
        compare("Counted mixes", mixes, 1024)
        compare("Counted pipes", PIPES, 4096)
