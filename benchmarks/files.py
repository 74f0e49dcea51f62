"""Local files: one consumer of 8, shuffled, in batches of 256, on one core."""

import os
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset

import shardpipes as sp
from benchmarks import data, peers
from benchmarks.harness import BATCH, batches, one_core, race, rates, total

CONSUMERS = 8


def ours(reader: Callable[..., Any], files: list[str]) -> dict[str, Callable[[], int]]:
    """The pipe is built in each round, as reusing one would hide its start and its page faults."""

    def epoch() -> int:
        pipe = reader(files).shuffle().sharding_filter(rank=0, world_size=CONSUMERS)
        return total(pipe.batch(BATCH))

    return {"shardpipes": epoch}


def hugging_face(builder: str, files: list[str]) -> dict[str, Callable[[], int]]:
    def contender(shards: int) -> Callable[[], int]:
        dataset = peers.hugging_face(builder, files).shard(CONSUMERS, 0)
        dataset = dataset.shuffle(seed=0, buffer_size=10_000, max_buffer_input_shards=shards)
        return lambda: total(dataset.iter(BATCH), lambda batch: len(batch["id"]))

    return {f"Hugging Face datasets, {n} input shard{'s' * (n > 1)}": contender(n) for n in (1, 10)}


def in_file_order(files: list[str]) -> int:
    """One consumer's JSONL, with no shuffle."""
    count = 0
    for path in files[::CONSUMERS]:
        with open(path, "rb") as lines:
            count += total(batches(map(orjson.loads, lines)))
    return count


def jsonl(folder: Path) -> None:
    files = data.jsonl(folder)

    baseline = partial(in_file_order, files)
    contenders = {"the baseline": baseline} | ours(sp.read_jsonl, files)
    rates("JSONL to dicts", race(contenders | hugging_face("json", files), 40_000), 40_000)


def parquet(folder: Path) -> None:
    files = data.parquet(folder)

    def baseline() -> int:
        readers = map(pq.ParquetFile, files[::CONSUMERS])
        return sum(
            len(batch.to_pylist())
            for reader in readers
            for batch in reader.iter_batches(BATCH, use_threads=False)
        )

    contenders = {"the baseline": baseline} | ours(sp.read_parquet, files)
    rates("Parquet to dicts", race(contenders | hugging_face("parquet", files), 40_000), 40_000)


def tar(folder: Path) -> None:
    files = data.blobs(folder)
    offsets = {}
    for path in files[::CONSUMERS]:
        with tarfile.open(path) as archive:
            offsets[path] = [(member.size, member.offset_data) for member in archive]

    def contents() -> Iterator[bytes]:
        for path, members in offsets.items():
            with open(path, "rb") as file:
                descriptor = file.fileno()
                for size, offset in members:
                    yield os.pread(descriptor, size, offset)

    peer = webdataset.WebDataset(files[::CONSUMERS], shardshuffle=100).shuffle(1000)
    contenders = {"the baseline": lambda: total(batches(contents()))} | ours(sp.read_tar, files)
    contenders["WebDataset"] = lambda: total(batches(peer))
    rates("Tar, undecoded", race(contenders, 4000), 4000)


def run(folder: Path) -> None:
    pa.set_cpu_count(1)
    with one_core():
        jsonl(folder)
        parquet(folder)
        tar(folder)
