"""Token files: shuffled windows, the start of a vast set, and writing beside a tokenizer."""

import json
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import litdata
import numpy as np
import psutil
import tokenizers
import torch
from litdata.streaming import Cache, TokensLoader

import shardpipes as sp
from benchmarks import data
from benchmarks.harness import batches, one_core, race, rates, table, total

TOKENS, DOCUMENT, SHARD_BYTES = 1 << 27, 1024, 32 << 20
SHAPES = ((8, 2048), (32, 1024), (16, 8192))


def documents() -> Iterator[np.ndarray]:
    for seed in range(TOKENS >> 20):
        tokens = np.random.default_rng(seed).integers(50_257, size=1 << 20, dtype=np.uint16)
        yield from tokens.reshape(-1, DOCUMENT)


def sliced(path: Path, rows: int, length: int) -> Iterator[torch.Tensor]:
    """The usual loop: a slice of the map for each window."""
    tokens = np.memmap(path, np.uint16, "r")
    for starts in batches((np.random.permutation(tokens.size // length) * length).tolist(), rows):
        windows = [torch.from_numpy(tokens[at : at + length].astype(np.int64)) for at in starts]
        yield torch.stack(windows)


def indexed(path: Path, rows: int, length: int) -> Iterator[torch.Tensor]:
    """The fastest loop: one NumPy index for each batch."""
    windows = np.asarray(np.memmap(path, np.uint16, "r")).reshape(-1, length)
    for chosen in np.random.permutation(len(windows)).reshape(-1, rows):
        yield torch.from_numpy(windows[chosen].astype(np.int64))


def ours(path: Path, rows: int, length: int, positions: bool = False) -> Iterator[torch.Tensor]:
    pipe = sp.read_tokens(path, length, positions=positions).shuffle().sharding_filter()
    loader = sp.DataLoader(pipe, rows)
    return (batch["input_ids"] for batch in loader) if positions else iter(loader)


def with_litdata(path: Path, rows: int, length: int) -> Iterator[torch.Tensor]:
    windows = litdata.StreamingDataset(str(path), item_loader=TokensLoader(length), shuffle=True)
    return (batch.long() for batch in litdata.StreamingDataLoader(windows, batch_size=rows))


def delivered(loop: Callable[..., Iterator[torch.Tensor]], *arguments: Any) -> int:
    return total(loop(*arguments), torch.numel)


def windows(folder: Path) -> None:
    raw, shards, chunks = (folder / name for name in ("tokens.bin", "tokens", "token-chunks"))
    sp.write(sp.source(documents), shards / "{:02}.bin", dtype="uint16", max_bytes=SHARD_BYTES)
    chunks.mkdir()
    writer = Cache(str(chunks), chunk_size=SHARD_BYTES // 2, item_loader=TokensLoader())
    with raw.open("wb") as file:
        for number, document in enumerate(documents()):
            file.write(document)
            writer[number] = document
    writer.done()
    writer.merge()

    loops = {
        "a memmap, sliced": (sliced, raw),
        "a memmap, indexed": (indexed, raw),
        "shardpipes": (ours, shards),
        "shardpipes, positions": (partial(ours, positions=True), shards),
        "LitData": (with_litdata, chunks),
    }
    columns = []
    for shape in SHAPES:
        contenders = {name: partial(delivered, *loop, *shape) for name, loop in loops.items()}
        columns.append(race(contenders, TOKENS, clock=time.process_time))

    def cell(seconds: dict[str, float], name: str) -> str:
        return f"{TOKENS / 1e6 / seconds[name]:,.0f} ({seconds['shardpipes'] / seconds[name]:.2f})"

    rows = ([name, *(cell(seconds, name) for seconds in columns)] for name in loops)
    header = ["", *(f"{size} x {length:,}" for size, length in SHAPES)]
    table(
        "Shuffled windows: millions of tokens per second of CPU time (of shardpipes)", header, rows
    )


def first_batch(folder: Path) -> tuple[float, float, int]:
    """The first batch's seconds, CPU seconds and peak added memory. Run it in a new process."""
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start, cpu_start = time.perf_counter(), time.process_time()
    pipe = sp.read_tokens(folder, 2048, "uint16").shuffle().sharding_filter(rank=7, world_size=1024)
    batch = next(iter(sp.DataLoader(pipe, 8)))
    seconds = time.perf_counter() - start, time.process_time() - cpu_start
    if batch.shape != (8, 2048) or len(pipe) != 10**13 // 2048 // 1024 + 1:
        raise AssertionError(f"{len(pipe)} windows, in batches of {batch.shape}")
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return *seconds, (int(peak) << 10) - before


def vast(folder: Path) -> None:
    def write(path: Path, _: int) -> None:
        with path.open("wb") as file:  # A file that ends in zeros would be refused as damaged.
            file.seek(2 * 10**9 - 2)
            file.write(b"\1\0")

    data.shards(folder / "vast", ".bin", 10_000, write)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        seconds, cpu, peak = np.median(pool.map(first_batch, [folder / "vast"] * 3, 1), axis=0)
    shutil.rmtree(folder / "vast")
    row = [f"{seconds:.2f} s", f"{cpu:.2f} s", f"{peak / 1e6:.0f} MB"]
    header = ["first batch", "CPU time", "peak memory"]
    table("10**13 tokens in 10,000 sparse files, one rank of 1,024", header, [row])


def tokenizer_for(texts: list[str]) -> Any:
    """Byte pairs as in GPT-2's, with nothing to download. It knows 4 letters of each word."""
    words = {word[:5] for text in texts for word in text.replace(" ", " Ġ").split()[1:]}
    merged = sorted({word[:end] for word in words for end in range(2, len(word) + 1)})
    pieces = [*map(chr, range(33, 324)), *merged]  # the first stand for the bytes
    model = {
        "type": "BPE",
        "vocab": {piece: number for number, piece in enumerate(pieces)},
        "merges": [[piece[:-1], piece[-1]] for piece in merged],
    }
    splitting = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    described = {"version": "1.0", "model": model, "pre_tokenizer": splitting}
    return tokenizers.Tokenizer.from_str(json.dumps(described)).compile()


def writing(folder: Path) -> None:
    texts = [row["text"] for row in sp.read_jsonl(data.documents(folder))]
    tokenizer = tokenizer_for(texts)

    def as_list(text: str) -> list[int]:
        return tokenizer.encode(text).ids

    def as_array(text: str) -> np.ndarray:
        return np.from_dlpack(tokenizer.encode(text).ids_dlpack)

    def written(tokenize: Callable[[str], Any]) -> int:
        with tempfile.TemporaryDirectory(dir=folder) as out:
            paths = sp.write(sp.source(texts).map(tokenize), f"{out}/{{}}.bin", dtype="uint16")
            return len(sp.read_tokens(paths, 1))

    def by_hand() -> int:
        with tempfile.TemporaryFile(dir=folder) as file:
            return sum(file.write(np.array(as_list(text), np.uint16)) for text in texts) // 2

    contenders = {
        "the tokenizer alone, to lists": lambda: total(map(as_list, texts)),
        "sp.write, of lists": partial(written, as_list),
        "NumPy and file.write, of lists": by_hand,
        "the tokenizer alone, to arrays": lambda: total(map(as_array, texts)),
        "sp.write, of arrays": partial(written, as_array),
    }
    count = total(map(as_list, texts))
    seconds = race(contenders, count, clock=time.process_time)
    title = f"Writing beside tokenizers {tokenizers.__version__}, tokens per second of CPU time"
    rates(title, seconds, count)


def run(folder: Path) -> None:
    with one_core():
        windows(folder)
        vast(folder)
        writing(folder)
