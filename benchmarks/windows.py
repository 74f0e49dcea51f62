"""Shuffled windows of robot frames, in batches, against a NumPy loop over arrays in memory."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import shardpipes as sp
from benchmarks.harness import BATCH, one_core, race, table, total

ROWS, FILES, ROW_GROUP, JOINTS = 400_000, 4, 25_000, 14
SHAPES: dict[str, Mapping[str, Sequence[int]]] = {
    "3 actions": {"action": range(3)},
    "2 states, 16 actions": {"state": [-1, 0], "action": range(-1, 15)},
    "100 actions": {"action": range(100)},
}


def frames() -> dict[str, Any]:
    """Episodes of 200 to 600 frames, with the columns of a LeRobot data set."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(200, 600, ROWS // 200)
    return {
        "state": rng.random((ROWS, JOINTS), np.float32),
        "action": rng.random((ROWS, JOINTS), np.float32),
        "timestamp": (np.arange(ROWS) / 30).astype(np.float32),
        "index": np.arange(ROWS),
        "episode": np.arange(lengths.size).repeat(lengths)[:ROWS],
    }


def written(columns: Mapping[str, Any], folder: Path) -> list[Path]:
    arrays = {
        name: pa.FixedSizeListArray.from_arrays(array.ravel(), JOINTS) if array.ndim > 1 else array
        for name, array in columns.items()
    }
    paths = [folder / f"frames-{number}.parquet" for number in range(FILES)]
    for number, path in enumerate(paths):
        rows = pa.table(arrays).slice(number * ROWS // FILES, ROWS // FILES)
        pq.write_table(rows, path, row_group_size=ROW_GROUP, use_dictionary=["episode"])
    return paths


def decoded(paths: list[Path]) -> dict[str, Any]:
    rows = pa.concat_tables(pq.ParquetFile(path).read(use_threads=False) for path in paths)
    return {
        name: column.combine_chunks().flatten().to_numpy().reshape(-1, JOINTS)
        if pa.types.is_fixed_size_list(column.type)
        else column.to_numpy()
        for name, column in zip(rows.column_names, rows.columns, strict=True)
    }


def by_hand(
    columns: Mapping[str, Any], offsets: Mapping[str, Sequence[int]]
) -> Iterator[dict[str, torch.Tensor]]:
    """The same batches, with one `take` for each field."""
    edges = np.flatnonzero(np.diff(columns["episode"], prepend=-1, append=-1))
    firsts, lasts = (bound.repeat(np.diff(edges)) for bound in (edges[:-1], edges[1:] - 1))
    steps = {name: np.array(own) for name, own in offsets.items()}
    order = np.random.default_rng().permutation(ROWS)
    for start in range(0, ROWS, BATCH):
        rows, batch = order[start : start + BATCH], {}
        first, last = firsts[rows, None], lasts[rows, None]
        for name, column in columns.items():
            if name in steps:
                wanted = rows[:, None] + steps[name]
                inside = np.minimum(np.maximum(wanted, first), last)
                batch[name], batch[f"{name}_is_pad"] = column.take(inside, 0), inside != wanted
            else:
                batch[name] = column.take(rows, 0)
        yield {name: torch.from_numpy(array) for name, array in batch.items()}


def counted(batches: Any) -> int:
    return total(batches, lambda batch: len(batch["index"]))


def ratios(columns: dict[str, Any], paths: list[Path], offsets: Any) -> list[str]:
    def loader(rows: Any) -> Any:
        pipe = rows.windows(offsets, within="episode").shuffle().sharding_filter()
        return partial(counted, sp.DataLoader(pipe, BATCH))

    files = sp.read_parquet(paths)
    contenders = {
        "memory": lambda: counted(by_hand(columns, offsets)),
        "arrays": loader(sp.from_arrays(**columns)),
        "parquet": loader(sp.read_parquet(paths)),
        # A new pipe has kept no rows, as in a first epoch, or with workers that are not persistent.
        "first": lambda: loader(files)(),
        "decoding": lambda: counted(by_hand(decoded(paths), offsets)),
    }
    with one_core():
        times = race(contenders, ROWS, 5, time.process_time)
    memory, arrays, later, first, decoding = times.values()
    shares = memory / arrays, memory / later, memory / first, decoding / first
    return [f"{ROWS / memory:,.0f}", *(f"{share:.2f}" for share in shares)]


def run(folder: Path) -> None:
    pa.set_cpu_count(1)
    paths = written(columns := frames(), folder)
    table(
        f"Shuffled windows in batches of {BATCH}, as a share of a NumPy loop's rate",
        [
            "window",
            "the loop, per CPU second",
            "`from_arrays`",
            "`read_parquet`, later epochs",
            "`read_parquet`, first epoch",
            "first epoch, if the loop decodes the files too",
        ],
        ([name, *ratios(columns, paths, offsets)] for name, offsets in SHAPES.items()),
    )
