"""Timing contenders in turn, so that a noisy machine slows them all alike."""

import gc
import operator
import os
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

BATCH = 256
PLOTS = Path(__file__).parent.parent / "docs" / "plots"
printed: list[tuple[str, list[list[str]]]] = []  # Each table so far: its title and its rows.


@contextmanager
def one_core() -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def race(
    contenders: Mapping[str, Callable[[], int]],
    expected: int,
    rounds: int = 7,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """The seconds of each contender, after a warm-up. Each must deliver `expected`.

    A shared machine changes its speed within a run. Each contender is therefore compared with the
    first one in the same round, and the median of those ratios scales the first one's median.
    """
    times = timed_rounds(contenders, expected, rounds, clock)
    first = next(iter(times.values()))
    return {
        name: statistics.median(first) * statistics.median(map(operator.truediv, taken, first))
        for name, taken in times.items()
    }


def timed_rounds(
    contenders: Mapping[str, Callable[[], int]],
    expected: int,
    rounds: int,
    clock: Callable[[], float],
) -> dict[str, list[float]]:
    """The seconds of each contender in each round, after a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        # The order changes, as some contenders leave threads that slow the next one down. Every
        # second round is reversed, so that a drift in the machine's speed favours none of them.
        order = random.Random(number // 2).sample(list(contenders.items()), len(times))
        for name, contender in reversed(order) if number % 2 else order:
            gc.collect()
            gc.freeze()  # or one contender's collections would walk the modules of all
            start = clock()
            delivered = contender()
            times[name].append(clock() - start)
            if delivered != expected:
                raise AssertionError(f"{name} delivered {delivered}, not {expected}")
    return {name: taken[1:] for name, taken in times.items()}


def batches(items: Iterable[Any], size: int = BATCH) -> Iterator[list[Any]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])


def total(batched: Iterable[Any], size: Callable[[Any], int] = len) -> int:
    return sum(map(size, batched))


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [list(map(str, row)) for row in rows]
    printed.append((title, [list(header), *cells]))
    lines = [header, ["---"] * len(header), *cells]
    print(
        f"\n### {title}\n",
        *(f"| {' | '.join(line)} |" for line in lines),
        sep="\n",
        flush=True,
    )


def rates(title: str, seconds: Mapping[str, float], count: int) -> None:
    """Print each contender's rate, also relative to the first contender's."""
    first, reference = next(iter(seconds.items()))
    rows = (
        [name, f"{count / taken:,.0f}", f"{reference / taken:.3f}"]
        for name, taken in seconds.items()
    )
    table(title, ["", "per second", f"of {first}"], rows)
