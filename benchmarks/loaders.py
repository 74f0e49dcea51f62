"""End to end through a DataLoader. Every contender runs the same decoding function."""

import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import datasets
import shardpipes as sp
from benchmarks import data, peers
from benchmarks.harness import race, table, total

LENGTH = 2048
Records = Callable[[], Iterable[bytes]]


def crop(jpeg: bytes) -> torch.Tensor:
    return torch.from_numpy(np.array(Image.open(io.BytesIO(jpeg)).crop((16, 16, 240, 240))))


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


class Through(IterableDataset[Any]):
    def __init__(self, records: Records, transform: Callable[[Any], Iterator[Any]]) -> None:
        self.records, self.transform = records, transform

    def __iter__(self) -> Iterator[Any]:
        return self.transform(self.records())


def on_own_formats(folder: Path, name: str, batch_size: int) -> dict[str, Records]:
    """Each of these splits itself over the workers."""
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


def compare(
    title: str,
    folder: Path,
    name: str,
    pipe: Any,
    records: Callable[[], dict[str, Records]],
    transform: Any,
    expected: int,
    **options: Any,
) -> None:
    seconds = []
    for workers in (0, 2):
        options |= {"num_workers": workers, "persistent_workers": workers > 0}
        loaders = {"shardpipes": sp.DataLoader(pipe, **options)} | {
            peer: DataLoader(Through(read, transform), **options)
            for peer, read in records().items()
        }
        seconds.append(
            race({peer: partial(total, one) for peer, one in loaders.items()}, expected, 5)
        )
    native = ("shardpipes", "Hugging Face datasets", *["WebDataset"] * (name == "jpegs"))
    rows = [
        [
            peer,
            *(
                f"{expected / run[peer]:,.0f} ({run['shardpipes'] / run[peer]:.2f})"
                for run in seconds
            ),
            "none" if peer in native else f"{peers.converted(folder, name, peer)[1]:.1f} s",
        ]
        for peer in seconds[0]
    ]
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
    compare(
        "JPEG decode and crop, images per second",
        folder,
        "jpegs",
        pipe,
        records,
        partial(map, crop),
        2048,
        batch_size=64,
    )


def text(folder: Path) -> None:
    files = data.documents(folder)
    rows = peers.hugging_face("json", files).shuffle(seed=0, max_buffer_input_shards=1).batch(256)
    tars = sorted(map(str, Path(peers.converted(folder, "documents", "WebDataset")[0]).iterdir()))

    def records() -> dict[str, Records]:
        return {
            "WebDataset": from_tars(tars, "data"),
            "Hugging Face datasets": lambda: (
                one.encode() for batch in rows for one in batch["text"]
            ),
        } | on_own_formats(folder, "documents", 32)

    tokens = sp.read_jsonl(files).map(lambda row: tokenise(row["text"].encode()))
    pipe = tokens.shuffle().sharding_filter().pack(LENGTH)
    compare(
        "Text packed to 2,048, tokens per second",
        folder,
        "documents",
        pipe,
        records,
        packed,
        total(tokens),
        batch_size=32,
        collate_fn=laid_end_to_end,
    )


def run(folder: Path) -> None:
    images(folder)
    text(folder)
