"""A wide table: filtered, shuffled, two sets concatenated, in batches of 8,192."""

import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

import shardpipes as sp
from benchmarks import data
from benchmarks.harness import one_core, race, rates, total

COLUMNS, FILES, ROWS, ROW_GROUP, BATCH = 40, 8, 131_072, 65_536, 8192
FILTER = pc.field("c0") > 0.25
BLOCK = 200_000  # as many rows as shardpipes shuffles together


@cache
def sets(folder: Path) -> list[list[str]]:
    """Three in four columns are float32, and the others small integers."""

    def write(path: Path, number: int) -> None:
        rng = np.random.default_rng([number, len(path.parent.name)])
        columns = {
            f"c{n}": rng.integers(1000, size=ROWS) if n % 4 == 3 else rng.random(ROWS, np.float32)
            for n in range(COLUMNS)
        }
        pq.write_table(pa.table(columns), path, row_group_size=ROW_GROUP)

    return [data.shards(folder / name, ".parquet", FILES, write) for name in ("wide", "wider")]


def by_hand(files: list[str]) -> Iterator[dict[str, torch.Tensor]]:
    """Row groups in a random order, permuted in blocks."""
    readers = list(map(pq.ParquetFile, files))
    groups = [(file, number) for file in readers for number in range(file.num_row_groups)]
    random.shuffle(groups)
    rng, waiting = np.random.default_rng(), []
    for left, (reader, number) in zip(range(len(groups))[::-1], groups, strict=True):
        waiting.append(reader.read_row_group(number, use_threads=False).filter(FILTER))
        if left and sum(map(len, waiting)) < BLOCK:
            continue
        block, waiting = pa.concat_tables(waiting), []
        for batch in block.take(rng.permutation(len(block))).to_batches(BATCH):
            arrays = (
                column.to_numpy(zero_copy_only=False, writable=True) for column in batch.columns
            )
            yield dict(zip(batch.column_names, map(torch.from_numpy, arrays), strict=True))


def ours(files: list[list[str]], workers: int, **options: Any) -> Any:
    first, second = (sp.read_parquet(paths, filters=FILTER) for paths in files)
    pipe = first.concat(second).shuffle().sharding_filter().batch(BATCH).columns()
    return sp.DataLoader(pipe, None, num_workers=workers, **options)


def rows(batches: Callable[[], Any]) -> Callable[[], int]:
    return lambda: total(batches(), lambda batch: len(batch["c0"]))


def run(folder: Path) -> None:
    files = sets(folder)
    passing = pq.read_table(files[0] + files[1], columns=["c0"], filters=FILTER).num_rows
    pa.set_cpu_count(1)

    def on_one_core(epoch: Callable[[], int]) -> int:
        with one_core():
            return epoch()

    kept = ours(files, 2, persistent_workers=True)
    deep = ours(files, 2, persistent_workers=True, prefetch_factor=32)
    contenders = {
        "a pyarrow loop": partial(on_one_core, rows(partial(by_hand, files[0] + files[1]))),
        "shardpipes": partial(on_one_core, rows(partial(ours, files, 0))),
        "shardpipes, 2 new workers": rows(partial(ours, files, 2)),
        "shardpipes, 2 persistent workers": rows(lambda: kept),
        "the same, with prefetch_factor=32": rows(lambda: deep),
    }
    rates(f"{COLUMNS} numeric columns, filtered and shuffled", race(contenders, passing), passing)
