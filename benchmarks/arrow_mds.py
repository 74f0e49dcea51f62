"""Arrow and MDS, shuffled, against their own libraries on the same files.

The targets: at least twice `load_from_disk(...).shuffle()`, and twice `StreamingDataset`.
"""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import datasets
import shardpipes as sp
from benchmarks import data, peers
from benchmarks.harness import BATCH, batches, one_core, race, table, total

TARGET = 2


def _tokens() -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    return ({"tokens": rng.integers(50_000, size=512, dtype=np.int32)} for _ in range(20_000))


def _blobs() -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    return ({"label": n % 10, "data": rng.randbytes(8192)} for n in range(20_000))


# For each kind of data: its rows, and their encodings in MDS.
KINDS: dict[str, tuple[Callable[[], Any], dict[str, str]]] = {
    "rows of 300 bytes": (
        partial(data.rows, 0, 100_000),
        {"id": "int", "label": "int", "score": "float64", "text": "str"},
    ),
    "512 tokens": (_tokens, {"tokens": "ndarray:int32"}),
    "blobs of 8 KiB": (_blobs, {"label": "int", "data": "bytes"}),
}


def compare(name: str, theirs: Callable[[], Any], ours: Callable[[], Any], count: int) -> list[str]:
    """Time an epoch of each, opening included, and return a row of the table."""

    def size(batch: Any) -> int:
        return len(next(iter(batch.values())) if isinstance(batch, dict) else batch)

    contenders = {"theirs": lambda: total(theirs(), size), "ours": lambda: total(ours(), size)}
    with one_core():
        seconds = race(contenders, count, rounds=3, clock=time.process_time)
    ratio = seconds["theirs"] / seconds["ours"]
    rates = [f"{count / taken:,.0f}" for taken in seconds.values()]
    return [name, *rates, f"{ratio:.1f}", "met" if ratio >= TARGET else "MISSED"]


def arrow(folder: Path, kind: str, rows: list[dict[str, Any]]) -> Iterator[list[str]]:
    datasets.Dataset.from_list(rows).save_to_disk(path := peers.scratch(folder), num_shards=4)

    def theirs() -> Any:
        return datasets.load_from_disk(path).shuffle(keep_in_memory=True)

    def ours() -> Any:
        return sp.read_arrow(path).shuffle().sharding_filter()

    yield compare(
        f"{kind}, as dicts",
        lambda: torch.utils.data.DataLoader(theirs(), BATCH, collate_fn=list),
        lambda: sp.DataLoader(ours(), BATCH, collate_fn=list),
        len(rows),
    )
    yield compare(
        f"{kind}, as tensors",
        lambda: theirs().with_format("torch").iter(BATCH),
        lambda: sp.DataLoader(ours(), BATCH),
        len(rows),
    )


def mds(folder: Path, kind: str, rows: list[dict[str, Any]]) -> Iterator[list[str]]:
    for compression in (None, "zstd"):
        path, writer = peers.scratch(folder), peers.mosaic("format").MDSWriter
        options = {"compression": compression, "hashes": ["xxh64"], "size_limit": 16 << 20}
        with writer(out=path, columns=KINDS[kind][1], **options) as shards:
            for row in rows:
                shards.write(row)

        def theirs(path: str = path) -> Any:
            # It keeps the shards that it unpacks in the warm-up, and shardpipes unpacks them again.
            streaming = peers.mosaic("dataset").StreamingDataset
            return batches(
                streaming(
                    local=path, shuffle=True, batch_size=BATCH, predownload=8192, keep_zip=True
                )
            )

        def ours(path: str = path) -> Any:
            return batches(sp.read_mds(path).shuffle().sharding_filter())

        yield compare(f"{kind}, {compression or 'plain'}", theirs, ours, len(rows))


def run(folder: Path) -> None:
    datasets.disable_progress_bars()
    for title, peer, suite in (("Arrow", "datasets", arrow), ("MDS", "StreamingDataset", mds)):
        lines = [line for kind in KINDS for line in suite(folder, kind, list(KINDS[kind][0]()))]
        header = ["", peer, "shardpipes", "ratio", f"target of {TARGET}"]
        table(f"{title}, shuffled, in rows per CPU second", header, lines)
