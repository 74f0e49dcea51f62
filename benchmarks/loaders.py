"""End to end through a DataLoader. Every contender runs the same decoding function."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import spdl.io
import torch
import webdataset
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

import datasets
import shardpipes as sp
from benchmarks import data, peers, pipelines
from benchmarks.data import crop
from benchmarks.harness import batches, race, table, total

LENGTH = 2048
Records = Callable[[], Iterable[bytes]]


def tokenise(text: bytes) -> np.ndarray:
    """One token for each byte, so that the loader is timed and not a tokeniser."""
    return np.frombuffer(text, np.uint8).astype(np.int32)


def packed(documents: Iterable[bytes]) -> Iterator[np.ndarray]:
    held, size = [], 0
    for tokens in map(tokenise, documents):
        held.append(tokens)
        if (size := size + len(tokens)) >= LENGTH:
            joined = np.concatenate(held)
            yield from joined[: size - size % LENGTH].reshape(-1, LENGTH)
            held, size = [joined[size - size % LENGTH :]], size % LENGTH
    if size:
        yield np.concatenate(held)


def laid_end_to_end(packs: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(packs))


class Transformed(IterableDataset[Any]):
    """Another library's records, passed through a transform, as a torch data set."""

    def __init__(self, records: Records, transform: Callable[[Any], Iterator[Any]]) -> None:
        self.records, self.transform = records, transform

    def __iter__(self) -> Iterator[Any]:
        return self.transform(self.records())


def on_own_formats(folder: Path, name: str, batch_size: int) -> dict[str, Records]:
    """Readers for the peers that have formats of their own. Each splits itself over the workers."""
    grain = peers.grain_set(peers.converted(folder, name, "Grain")[0])
    lit = peers.litdata_set(peers.converted(folder, name, "LitData")[0])
    mosaic = peers.mosaic_set(peers.converted(folder, name, "MosaicML Streaming")[0], batch_size)

    def from_grain() -> Iterator[bytes]:
        info = get_worker_info()
        return map(
            grain.__getitem__,
            range(info.id, len(grain), info.num_workers) if info else range(len(grain)),
        )

    return {
        "Grain": from_grain,
        "LitData": lambda: (sample["data"] for sample in lit),
        "MosaicML Streaming": lambda: (sample["data"] for sample in mosaic),
    }


def from_tars(files: list[str], extension: str) -> Records:
    dataset = webdataset.WebDataset(files, shardshuffle=100).shuffle(1000)
    return lambda: map(itemgetter(extension), dataset)


def texts_in(path: str) -> list[bytes]:
    return [orjson.loads(line)["text"].encode() for line in Path(path).read_bytes().splitlines()]


def jpegs_in(path: str) -> list[bytes]:
    return [content for _, content in spdl.io.iter_tarfile(Path(path).read_bytes())]


@dataclass
class Workload:
    """The files of one comparison, and the functions that every contender runs on them."""

    name: str
    files: list[str]
    read: Callable[[str], list[bytes]]
    transform: Callable[[Any], Iterator[Any]]
    batch_size: int
    collate: Callable[[Any], Any]

    def load(self, path: str) -> list[Any]:
        random.shuffle(records := self.read(path))
        return list(map(self.collate, batches(self.transform(records), self.batch_size)))


def compare(
    title: str,
    folder: Path,
    work: Workload,
    pipe: Any,
    records: Callable[[], dict[str, Records]],
    expected: int,
) -> None:
    seconds = []
    for workers in (0, 2):
        options = {"batch_size": work.batch_size, "collate_fn": work.collate}
        options |= {"num_workers": workers, "persistent_workers": workers > 0}
        loaders = {"shardpipes": sp.DataLoader(pipe, **options)}
        if workers:
            loaders["shardpipes, threads"] = sp.DataLoader(pipe, worker_type="thread", **options)
        for peer, read in records().items():
            loaders[peer] = DataLoader(Transformed(read, work.transform), **options)
        with ExitStack() as stack:
            loaders |= pipelines.contenders(work.files, work.load, workers, stack)
            epochs = {peer: partial(total, loader) for peer, loader in loaders.items()}
            seconds.append(race(epochs, expected, 3))

    def rate(run: dict[str, float], peer: str) -> str:
        taken = run.get(peer)
        return f"{expected / taken:,.0f} ({run['shardpipes'] / taken:.2f})" if taken else ""

    def conversion(peer: str) -> str:
        native = peer not in peers.CONVERTERS or (peer, work.name) == ("WebDataset", "jpegs")
        return "none" if native else f"{peers.converted(folder, work.name, peer)[1]:.1f} s"

    rows = [[peer, *(rate(run, peer) for run in seconds), conversion(peer)] for peer in seconds[1]]
    table(title, ["", "0 workers", "2 workers", "conversion"], rows)


def images(folder: Path) -> None:
    files = data.jpegs(folder)
    undecoded = peers.hugging_face("webdataset", files).cast_column(
        "jpg", datasets.Image(decode=False)
    )
    undecoded = undecoded.shuffle(seed=0, max_buffer_input_shards=1)

    def records() -> dict[str, Records]:
        return {
            "WebDataset": from_tars(files, "jpg"),
            "Hugging Face datasets": lambda: (sample["jpg"]["bytes"] for sample in undecoded),
        } | on_own_formats(folder, "jpegs", 64)

    pipe = sp.read_tar(files).shuffle().sharding_filter().map(lambda sample: crop(sample["jpg"]))
    work = Workload("jpegs", files, jpegs_in, partial(map, crop), 64, default_collate)
    compare("JPEG decode and crop, images per second", folder, work, pipe, records, 2048)


def text(folder: Path) -> None:
    files = data.documents(folder)
    rows = peers.hugging_face("json", files).shuffle(seed=0, max_buffer_input_shards=1).batch(256)
    tars = sorted(map(str, Path(peers.converted(folder, "documents", "WebDataset")[0]).iterdir()))

    def records() -> dict[str, Records]:
        return {
            "WebDataset": from_tars(tars, "data"),
            "Hugging Face datasets": lambda: (
                text.encode() for batch in rows for text in batch["text"]
            ),
        } | on_own_formats(folder, "documents", 32)

    tokens = sp.read_jsonl(files).map(lambda row: tokenise(row["text"].encode()))
    pipe = tokens.shuffle().sharding_filter().pack(LENGTH)
    work = Workload("documents", files, texts_in, packed, 32, laid_end_to_end)
    compare("Text packed to 2,048, tokens per second", folder, work, pipe, records, total(tokens))


def run(folder: Path) -> None:
    images(folder)
    text(folder)
