"""Shuffled batches of h5py and Zarr arrays, against a loop over blocks of chunks."""

import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
import zarr

import shardpipes as sp
from benchmarks.harness import BATCH, one_core, race, table, total

ROWS, WIDTH, CHUNK = 400_000, 128, 1024
CHUNKS_IN_A_BLOCK = 128


def stored(folder: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The same 200 MB of features and labels in each kind of store."""
    rng = np.random.default_rng(0)
    columns = {"x": rng.random((ROWS, WIDTH), np.float32).round(2), "y": np.arange(ROWS)}
    chunks = {"x": (CHUNK, WIDTH), "y": (CHUNK,)}
    for title, compression in (("HDF5, gzip", "gzip"), ("HDF5, contiguous", None)):
        with h5py.File(path := folder / f"{compression}.h5", "w") as file:
            for name, array in columns.items():
                layout = {"chunks": chunks[name], "compression_opts": 1} if compression else {}
                file.create_dataset(name, data=array, compression=compression, **layout)
        with h5py.File(path) as file:
            yield title, dict(file)
    for title, in_a_shard in (("Zarr, zstd", 0), ("Zarr, zstd, sharded", 64)):
        group = zarr.open_group(folder / f"{in_a_shard}.zarr", mode="w")
        for name, array in columns.items():
            shards = (CHUNK * in_a_shard, *array.shape[1:]) if in_a_shard else None
            group.create_array(name, data=array, chunks=chunks[name], shards=shards)
        yield title, dict(group.arrays())


def by_hand(columns: Mapping[str, Any]) -> Iterator[dict[str, torch.Tensor]]:
    """Read the chunks in random order, and permute the rows of each block of them."""
    rng = np.random.default_rng()
    starts = rng.permutation(np.arange(0, ROWS, CHUNK)).tolist()
    for first in range(0, len(starts), CHUNKS_IN_A_BLOCK):
        chosen = starts[first : first + CHUNKS_IN_A_BLOCK]
        block = {
            name: np.concatenate([array[start : start + CHUNK] for start in chosen])
            for name, array in columns.items()
        }
        order = rng.permutation(len(block["y"]))
        for start in range(0, order.size, BATCH):
            rows = order[start : start + BATCH]
            yield {name: torch.from_numpy(array[rows]) for name, array in block.items()}


def counted(batches: Any) -> int:
    return total(batches, lambda batch: len(batch["y"]))


def rates(columns: Mapping[str, Any]) -> list[str]:
    loader = sp.DataLoader(sp.from_arrays(**columns).shuffle().sharding_filter(), BATCH)
    contenders = {"loop": lambda: counted(by_hand(columns)), "pipe": partial(counted, loader)}
    with one_core():
        loop, pipe = race(contenders, ROWS, 3, time.process_time).values()
    return [f"{ROWS / loop:,.0f}", f"{ROWS / pipe:,.0f}", f"{loop / pipe:.2f}"]


def run(folder: Path) -> None:
    table(
        f"Shuffled rows of {WIDTH} floats and a label per CPU second, in batches of {BATCH}",
        ["store", "a loop over blocks of chunks", "`from_arrays`", "share of the loop"],
        ([title, *rates(columns)] for title, columns in stored(folder)),
    )
