"""Indexes: the first epoch without one, files that are not in memory, and very many files."""

import io
import multiprocessing
import os
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from itertools import islice
from pathlib import Path

import orjson
import webdataset

import shardpipes as sp
from benchmarks import data, peers
from benchmarks.files import CONSUMERS, in_file_order
from benchmarks.harness import BATCH, batches, one_core, race, rates, table, total
from shardpipes.cli import main

RANKS = 2
COLD_FILES, COLD_COPIES = 64, 19  # 2 GB
MANY_FILES = 200_000


def indexed(paths: str, folder: Path) -> Path:
    with redirect_stdout(io.StringIO()):
        if main(["index", paths, "-o", str(folder)]):
            raise AssertionError(f"{paths} could not be indexed")
    return folder


def in_processes(count: int, work: Callable[[int], float]) -> float:
    """The sum of what forked processes return."""
    context = multiprocessing.get_context("fork")
    results = context.Array("d", count)
    processes = [
        context.Process(target=lambda at=at: results.__setitem__(at, work(at)))
        for at in range(count)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return sum(results)


def first_epoch(folder: Path) -> None:
    lines, tars = data.jsonl(folder), data.blobs(folder)
    rows = peers.hugging_face("json", lines)

    def ours(reader: Callable[..., sp.Pipe], files: list[str]) -> Callable[[], float]:
        def epoch(cache: str, rank: int) -> int:
            os.environ["SHARDPIPES_CACHE"] = cache
            pipe = reader(files).shuffle().sharding_filter(rank=rank, world_size=RANKS)
            return total(pipe.batch(BATCH))

        return lambda: in_processes(RANKS, partial(epoch, peers.scratch(folder)))

    def hugging_face(rank: int) -> int:
        share = rows.shard(RANKS, rank).shuffle(0, buffer_size=10_000, max_buffer_input_shards=1)
        return total(share.iter(BATCH), lambda batch: len(batch["id"]))

    def with_webdataset(rank: int) -> int:
        share = webdataset.WebDataset(tars[rank::RANKS], shardshuffle=100)
        return total(batches(share.shuffle(1000)))

    for title, name, peer, reader, files, samples in (
        ("JSONL", "Hugging Face datasets", hugging_face, sp.read_jsonl, lines, 320_000),
        ("tar", "WebDataset", with_webdataset, sp.read_tar, tars, 32_000),
    ):
        contenders = {name: partial(in_processes, RANKS, peer), "shardpipes": ours(reader, files)}
        seconds = race(contenders, samples, 3)
        rates(f"The first epoch over {title}, with no index, on 2 ranks", seconds, samples)


def cold(folder: Path) -> None:
    small = data.jsonl(folder)
    files = data.shards(
        folder / "cold",
        ".jsonl",
        COLD_FILES,
        lambda path, n: path.write_bytes(Path(small[n]).read_bytes() * COLD_COPIES),
    )
    index = indexed(str(folder / "cold"), folder / "cold-index")
    os.sync()

    def uncached(epoch: Callable[[], int]) -> int:
        for path in (*files, *index.iterdir()):
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return epoch()

    def ours(algo: str) -> int:
        pipe = sp.read_jsonl(files, index=index).shuffle(algo=algo)
        return total(pipe.sharding_filter(rank=0, world_size=CONSUMERS).batch(BATCH))

    epochs = {"file order": partial(in_file_order, files)}
    epochs |= {algo: partial(ours, algo) for algo in ("runs", "naive")}
    samples = COLD_FILES * COLD_COPIES * 5000 // CONSUMERS
    with one_core():
        seconds = race({name: partial(uncached, run) for name, run in epochs.items()}, samples, 3)
    rates("2 GB of JSONL that is not in the page cache", seconds, samples)


def many(folder: Path) -> None:
    text = b"".join(orjson.dumps(row) + b"\n" for row in data.rows(0, 10))
    data.shards(folder / "many_files", ".jsonl", MANY_FILES, lambda path, _: path.write_bytes(text))
    start = time.perf_counter()
    index = indexed(str(folder / "many_files"), folder / "many-index")
    building = time.perf_counter() - start

    def to_first_batch(_: int) -> float:
        start = time.process_time()
        pipe = sp.read_jsonl(folder / "many_files", index=index).shuffle()
        [_] = islice(pipe.sharding_filter(rank=0, world_size=CONSUMERS).batch(BATCH), 1)
        return time.process_time() - start

    seconds = sorted(in_processes(1, to_first_batch) for _ in range(3))[1]
    row = [f"{building:.0f} s", f"{seconds:.1f} s"]
    table(f"{MANY_FILES:,} files", ["building the index", "CPU time to the first batch"], [row])


def run(folder: Path) -> None:
    first_epoch(folder)
    cold(folder)
    many(folder)
