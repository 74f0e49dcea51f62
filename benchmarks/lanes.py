"""Two gzip corpora, filtered, mixed 3:1 and packed, in lanes that resume on any layout."""

import gzip
import json
import logging
import pickle
import random
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import zephon
from zephon.build_index import build_index

import shardpipes as sp
from benchmarks import data
from benchmarks.harness import one_core, race, rates, table, total

LANES, LENGTH, BATCH = 8, 2048, 8
FILES = {"web": 30, "code": 10}  # so that lanes share files
DOCUMENTS = 1500
STEPS = 6000  # about one pass over the data
RESUMED_AT = (96, 1000, 4000, 16_000)

_MEMORY = """
import json, sys
from itertools import islice
from pathlib import Path
from benchmarks.lanes import ours
peak = lambda: int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
before = peak()
loader = ours(Path(sys.argv[1]), 1024, rank=200, world_size=255)
loader.load_state_dict(json.load(sys.stdin))
for _ in islice(loader, 500):
    pass
print(before, peak())
"""


def write(folder: Path) -> None:
    def shard(name: str, path: Path, number: int) -> None:
        rng = random.Random(f"{name}{number}")
        texts = (data.text(rng, rng.randrange(200, 3800)) for _ in range(DOCUMENTS))
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        path.write_bytes(gzip.compress(lines.encode(), 6))

    for name, count in FILES.items():
        data.shards(folder / name, ".jsonl.gz", count, partial(shard, name))
        build_index("jsonl", folder / name)


def is_long(row: dict[str, str]) -> bool:
    return len(row["text"]) > 500


def tokens(row: dict[str, str]) -> np.ndarray:
    return np.frombuffer(row["text"].encode(), np.uint8).astype(np.int32)


def ours(folder: Path, lanes: int | None, **ranks: int) -> Any:
    files = (sp.read_jsonl(folder / name / "*.gz").shuffle() for name in FILES)
    mixed = sp.mix([pipe.filter(is_long).map(tokens) for pipe in files], [3, 1], stop="never")
    packs = mixed.sharding_filter(**ranks).pack(LENGTH)
    return sp.DataLoader(packs, BATCH, collate_fn=np.stack, lanes=lanes)


def theirs(folder: Path) -> Any:
    work = zephon.StaticMixtureWorkSource(
        [zephon.Dataset.from_path(name, str(folder / name)) for name in FILES],
        {"web": 0.75, "code": 0.25},
        chunk_size=1024,
        shuffle_within_shard=True,
        exhausted_policy="repeat",
        stop_after_passes=None,
    )
    pipeline = (
        zephon.Pipeline(work)
        .fetch(max_batch=256)
        .map_transform(lambda row: {"input_ids": tokens(row)} if is_long(row) else None)
        .pack_flat(LENGTH, algorithm="wrap", tokens_field="input_ids", emit_positions=False)
        .batch(BATCH)
    )
    return pipeline.options(
        runner="inline",
        prefetch_batches=0,
        canonical_replicas=LANES,
        auto_validation="off",
        io_options={"cache": {"enabled": True, "root": str(folder / "inflated")}},
    )


def delivered(loader: Any, steps: int) -> int:
    def size(batch: Any) -> int:
        if isinstance(batch, zephon.SampleBatch):
            batch = np.stack([record.payload["input_ids"] for record in batch.records])
        return batch.size

    return total(islice(loader, steps), size)


def resuming(make: Callable[[], Any], load: str, state: Any) -> int:
    getattr(loader := make(), load)(state)
    return delivered(loader, 1)


def resumes(folder: Path) -> None:
    mine, other = ours(folder, LANES), theirs(folder)
    batches, rows, done = [iter(mine), iter(other)], [], 0
    for step in RESUMED_AT:
        for iterator in batches:
            delivered(iterator, step - done)
        done, states = step, (mine.state_dict(), other.checkpoint())
        contenders = {
            "ours": partial(resuming, partial(ours, folder, LANES), "load_state_dict", states[0]),
            "theirs": partial(resuming, partial(theirs, folder), "restore", states[1]),
        }
        seconds = race(contenders, BATCH * LENGTH, 5).values()
        sizes = (f"{len(pickle.dumps(state)) / LANES:,.0f}" for state in states)
        rows.append([f"{step:,}", *(f"{taken * 1e3:.0f} ms" for taken in seconds), *sizes])
    header = ["steps done", "first batch", "Zephon's", "bytes of state a lane", "Zephon's"]
    table("Resume in 8 lanes", header, rows)


def many_lanes(folder: Path) -> None:
    states = []
    for rank in range(256):
        delivered(loader := ours(folder, 1024, rank=rank, world_size=256), 6)
        states.append(loader.state_dict())
    text = json.dumps(states)
    command = [sys.executable, "-c", _MEMORY, folder]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    row = [f"{len(text) / 1e6:.2f} MB", *(f"{size} MiB" for size in done.stdout.split())]
    header = ["all ranks' states", "a process after its imports", "at its peak"]
    table("1,024 lanes on 256 ranks, then on 255", header, [row])


def run(folder: Path) -> None:
    logging.getLogger("zephon").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="zephon")
    write(folder)
    contenders = {
        "shardpipes, 8 lanes": lambda: delivered(ours(folder, LANES), STEPS),
        "shardpipes, no lanes": lambda: delivered(ours(folder, None), STEPS),
        "Zephon, 8 lanes": lambda: delivered(theirs(folder), STEPS),
    }
    with one_core():
        seconds = race(contenders, STEPS * BATCH * LENGTH, 5)
        rates("Filtered, mixed and packed, tokens per second", seconds, STEPS * BATCH * LENGTH)
        resumes(folder)
    many_lanes(folder)
