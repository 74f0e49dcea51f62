"""What levelling and posting cost a rank, and whether one store keeps up with many ranks."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

import shardpipes as sp
from benchmarks.harness import race, table
from shardpipes.loader.ranks.exchange import Exchange
from shardpipes.loader.ranks.peers import Activity, Member, Peers
from shardpipes.loader.ranks.positions import Positions, Window
from shardpipes.loader.ranks.store import Store
from shardpipes.loader.ranks.waiting import Grace
from shardpipes.state.progress import Progress

STEPS, ROUNDS, BATCH = 2000, 7, 8
MANY_RANKS, MANY_STEPS, PLAYERS = 1024, 200, 2
LONG_RUN = 100_000
CONTEXT = multiprocessing.get_context("fork")


@contextmanager
def store_process() -> Iterator[tuple[int, psutil.Process]]:
    """A TCPStore in a process of its own, as torchrun's is. Yields its port and the process."""
    ports = CONTEXT.SimpleQueue()

    def serve() -> None:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ports.put(store.port)
        time.sleep(1e6)

    process = CONTEXT.Process(target=serve)
    process.start()
    try:
        yield ports.get(), psutil.Process(process.pid)
    finally:
        process.kill()


def connected(port: int) -> Any:
    return dist.TCPStore("127.0.0.1", port, timeout=timedelta(minutes=5))


def on_two_ranks(port: int, body: Callable[[], Any]) -> Any:
    """Run `body` on two gloo ranks, and return what rank 0 got."""
    results = CONTEXT.SimpleQueue()

    def main(rank: int) -> None:
        dist.init_process_group("gloo", store=connected(port), rank=rank, world_size=2)
        result = body()
        dist.barrier()
        if rank == 0:
            results.put(result)

    processes = [CONTEXT.Process(target=main, args=(rank,)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    return results.get()


def numbers(steps: int) -> Any:
    return sp.source(range(2 * BATCH * steps)).shuffle().sharding_filter()


def loaders(steps: int) -> dict[str, Callable[[], Any]]:
    def loader(pipe: Any, **options: Any) -> Callable[[], Any]:
        return lambda: sp.DataLoader(pipe, BATCH, collate_fn=list, **options)

    filtered = numbers(steps).filter(lambda x: True)
    inputs = {name: sp.source(range(1000)).shuffle() for name in "abc"}
    mixed = sp.mix(inputs, dict.fromkeys(inputs, 1), stop="never").sharding_filter()
    return {
        "counted": loader(numbers(steps)),
        "filtered": loader(filtered),
        "filtered, 48 lanes a rank": loader(filtered, lanes=96),
        "an endless mix of 3, filtered": loader(mixed.filter(lambda x: True)),
    }


def cpu_per_step(make: Callable[[], Any], *, levelled: bool) -> float:
    """The CPU seconds that this rank's thread spends in `next()`, with a barrier in each step."""
    loader, spent = make(), 0.0
    if not levelled:
        loader._epoch_loop.levelled = "never"
    batches = iter(loader)
    for _ in range(STEPS):
        start = time.thread_time()
        next(batches)
        spent += time.thread_time() - start
        dist.barrier()
    return spent / STEPS


def cost_for_a_rank() -> None:
    def body() -> list[list[str]]:
        rows = []
        for name, make in loaders(STEPS).items():
            pairs = [
                [cpu_per_step(make, levelled=levelled) for levelled in (False, True)]
                for _ in range(ROUNDS)
            ]
            without, whole = map(statistics.median, zip(*pairs, strict=True))
            rows.append([name, *(f"{ms * 1e3:.3f}" for ms in (without, whole, whole - without))])
        return rows

    with store_process() as (port, _):
        header = ["pipe", "without levelling and posting", "with", "difference"]
        table("CPU milliseconds a step, on one of 2 ranks", header, on_two_ranks(port, body))


def play(port: int, ranks: range, progress: Progress, together: Any, readings: Any) -> None:
    """Make the steps of several ranks in turn, with the loader's own code and a connection each."""
    members = [Member(rank, MANY_RANKS, rank, None, (), "site", 0) for rank in ranks]
    team = [Peers.join(Store(repeat(connected(port)).__next__), own, "pass") for own in members]
    parts = [(peers, Exchange(peers), Positions(peers)) for peers in team]
    for _, exchange, _ in parts:
        exchange.vote(0, is_short=False)
    together.wait()
    for step in range(MANY_STEPS):
        for peers, exchange, positions in parts:
            peers.update(activity=Activity.LOADING)
            exchange.vote(step + 1, is_short=False)
            assert not exchange.is_any_short(step)
            assert not exchange.goes_without_some
            positions.post(step + 1, Window(step, step), progress, {}, Activity.OUTSIDE)
    together.wait()
    if 0 in ranks:
        read = partial(parts[0][2].of_others, MANY_STEPS, 0, None, Grace(1, 1), has_stopped=False)
        [seconds] = race({"reading": lambda: len(read())}, MANY_RANKS - 1).values()
        readings.put(seconds)
    together.wait()


def many_ranks() -> None:
    loader = loaders(MANY_STEPS)["an endless mix of 3, filtered"]()
    list(islice(loader, 5))
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    together, readings = CONTEXT.Barrier(PLAYERS + 1, timeout=600), CONTEXT.SimpleQueue()
    with store_process() as (port, server):
        for first in range(PLAYERS):
            arguments = (
                port,
                range(first, MANY_RANKS, PLAYERS),
                loader._epoch_loop.progress,
                together,
                readings,
            )
            CONTEXT.Process(target=play, args=arguments, daemon=True).start()
        times = []
        for _ in range(3):
            together.wait()
            times.append((time.perf_counter(), sum(server.cpu_times()[:2])))
        (start, cpu_before), (end, cpu_after), _ = times
        rows = [
            ["steps a second", f"{MANY_STEPS / (end - start):.1f}"],
            [
                "the store's share of one core, at 5 steps a second",
                f"{5 * (cpu_after - cpu_before) / MANY_STEPS:.0%}",
            ],
            ["the store's own memory", f"{server.memory_full_info().uss >> 20} MiB"],
            ["reading all positions for a state", f"{readings.get() * 1e3:.0f} ms"],
        ]
    table(f"One store and {MANY_RANKS:,} ranks, played by {PLAYERS} processes", ["", ""], rows)


def long_run() -> None:
    def body() -> list[list[Any]]:
        rows, store = [], connected(port)
        for step, _ in enumerate(loaders(LONG_RUN + 100)["filtered"](), 1):
            if step in (1000, 10_000, LONG_RUN):
                rows.append([f"{step:,}", store.num_keys(), server.memory_info().rss >> 10])
        return rows

    with store_process() as (port, server):
        header = ["step", "keys", "resident KiB"]
        table("The store in a long pass of 2 ranks", header, on_two_ranks(port, body))


def run(folder: Path) -> None:
    cost_for_a_rank()
    many_ranks()
    long_run()
