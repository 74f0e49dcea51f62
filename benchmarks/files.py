"""Local files: one consumer of 8, shuffled, in batches of 256, on one core.

Each baseline is a hand-written loop that shuffles as the pipe does, and gives the same dicts. It
knows beforehand where each sample is. Like the pipe, it opens its files anew in each round.
"""

import mmap
import os
import tarfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset
from numpy.typing import NDArray

import shardpipes as sp
from benchmarks import data, peers
from benchmarks.harness import BATCH, batches, one_core, race, rates, total

CONSUMERS = 8
BASELINE, UNSHUFFLED = "the baseline", "a loop that does not shuffle"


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


def share(count: int) -> NDArray[np.int64]:
    """One consumer's share of a permutation of `range(count)`."""
    return np.random.default_rng(0).permutation(count)[::CONSUMERS]


def shuffled_jsonl(files: list[str]) -> Callable[[], int]:
    """Permute the lines of all files, and slice them out of memory maps."""
    tables = []
    for number, path in enumerate(files):
        ends = np.flatnonzero(np.fromfile(path, np.uint8) == ord("\n"))
        tables.append(np.stack((np.full_like(ends, number), np.append(0, ends[:-1] + 1), ends), 1))
    lines = np.concatenate(tables)

    def epoch() -> Iterator[list[Any]]:
        maps, loads = [], orjson.loads
        for path in files:
            with open(path, "rb") as file:
                maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        own = lines[share(len(lines))]
        for first in range(0, len(own), BATCH):
            places = zip(*own[first : first + BATCH].T.tolist(), strict=True)
            yield [loads(maps[file][start:end]) for file, start, end in places]

    return lambda: total(epoch())


def shuffled_parquet(files: list[str]) -> Callable[[], int]:
    """Permute the files, and then all the rows of one consumer's files."""

    def epoch() -> Iterator[list[Any]]:
        own = (pq.ParquetFile(files[number]) for number in share(len(files)))
        rows = pa.concat_tables([reader.read(use_threads=False) for reader in own])
        rows = rows.take(np.random.default_rng(0).permutation(len(rows)))
        return (batch.to_pylist() for batch in rows.to_batches(BATCH))

    return lambda: total(epoch())


def shuffled_tar(files: list[str]) -> Callable[[], int]:
    """Permute the members of all files, and `pread` each. Their keys are known beforehand too."""
    members = []
    for number, path in enumerate(files):
        with tarfile.open(path) as archive:
            members += [
                (member.name.removesuffix(".bin"), number, member.size, member.offset_data)
                for member in archive
            ]

    def epoch() -> Iterator[list[Any]]:
        with ExitStack() as stack:
            opened = [stack.enter_context(open(path, "rb", 0)).fileno() for path in files]
            for own in batches(map(members.__getitem__, share(len(members)).tolist())):
                yield [
                    {"__key__": key, "bin": os.pread(opened[file], size, offset)}
                    for key, file, size, offset in own
                ]

    return lambda: total(epoch())


def jsonl(folder: Path) -> None:
    files = data.jsonl(folder)
    contenders = {BASELINE: shuffled_jsonl(files), UNSHUFFLED: partial(in_file_order, files)}
    contenders |= ours(sp.read_jsonl, files) | hugging_face("json", files)
    rates("JSONL to dicts", race(contenders, 40_000), 40_000)


def parquet(folder: Path) -> None:
    files = data.parquet(folder)

    def unshuffled() -> int:
        readers = map(pq.ParquetFile, files[::CONSUMERS])
        return sum(
            len(batch.to_pylist())
            for reader in readers
            for batch in reader.iter_batches(BATCH, use_threads=False)
        )

    contenders = {BASELINE: shuffled_parquet(files), UNSHUFFLED: unshuffled}
    contenders |= ours(sp.read_parquet, files) | hugging_face("parquet", files)
    rates("Parquet to dicts", race(contenders, 40_000), 40_000)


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
    contenders = {BASELINE: shuffled_tar(files), UNSHUFFLED: lambda: total(batches(contents()))}
    contenders |= ours(sp.read_tar, files)
    contenders["WebDataset"] = lambda: total(batches(peer))
    rates("Tar, undecoded", race(contenders, 4000), 4000)


def run(folder: Path) -> None:
    pa.set_cpu_count(1)
    with one_core():
        jsonl(folder)
        parquet(folder)
        tar(folder)
