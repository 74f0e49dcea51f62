"""What happens at ten times the samples, ten times the files, and 1,024 consumers."""

import multiprocessing
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import shardpipes as sp
from benchmarks import data, many_ranks
from benchmarks.harness import BATCH, one_core, race, table, total
from helpers import private_bytes


def worker_growth(pipe: Any) -> int:
    """How much private memory a forked worker adds while it reads."""
    context = multiprocessing.get_context("fork")
    result = context.Value("q")

    def work() -> None:
        before = private_bytes()
        result.value = (
            max(private_bytes() for step, _ in enumerate(pipe) if step % 50 == 0) - before
        )

    process = context.Process(target=work)
    process.start()
    process.join()
    return result.value


def sizes(folder: Path) -> None:
    files = data.jsonl(folder)

    def copies(name: str, count: int, repeats: int) -> list[str]:
        return data.shards(
            folder / name,
            ".jsonl",
            count,
            lambda path, n: path.write_bytes(Path(files[n % 64]).read_bytes() * repeats),
        )

    sets = {
        "64 x 5,000": files,
        "64 x 50,000": copies("long", 64, 10),
        "640 x 5,000": copies("many", 640, 1),
    }
    pipes = {
        name: sp.read_jsonl(paths).shuffle().sharding_filter(rank=0, world_size=8).batch(BATCH)
        for name, paths in sets.items()
    }
    with one_core():
        seconds = race({name: partial(whole_share, pipe) for name, pipe in pipes.items()}, 1)
    per_sample = {name: taken / total(pipes[name]) for name, taken in seconds.items()}
    rows = (
        [
            name,
            f"{taken * 1e6:.2f} µs",
            f"{taken / per_sample['64 x 5,000']:.2f}",
            f"{worker_growth(pipes[name]) / 1e6:.1f} MB",
        ]
        for name, taken in per_sample.items()
    )
    table("Growth of JSONL", ["files x rows", "per sample", "ratio", "private memory added"], rows)


def whole_share(pipe: Any) -> int:
    """1 if a pass delivers as many batches as the pipe says."""
    return int(sum(1 for _ in pipe) == len(pipe))


def consumers(folder: Path) -> None:
    def write(path: Path, number: int) -> None:
        pq.write_table(pa.table({"id": range(1900 + 7 * number)}), path, row_group_size=40)

    files = data.shards(folder / "small", ".parquet", 100, write)
    pipe = sp.read_parquet(files).shuffle().sharding_filter().batch(8)
    report = sp.audit(pipe, world_size=256, num_workers=4, epochs=1)
    if not report.ok:
        raise AssertionError(report)
    share = report.samples / 1024
    row = [f"{share:.0f}", max(report.parts_opened.values()) * 40, f"{1.1 * share + 80:.0f}"]
    header = ["mean share", "most rows read", "1.1 x share + 2 parts"]
    table("256 ranks x 4 workers on Parquet row groups of 40", header, [row])


def run(folder: Path) -> None:
    sizes(folder)
    consumers(folder)
    many_ranks.run()
