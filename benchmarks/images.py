"""JPEGs from tar shards to batches of random 224 x 224 crops, on one core."""

import io
import time
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch
import webdataset
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch.utils.data import default_collate

import shardpipes as sp
from benchmarks import data
from benchmarks.harness import batches, one_core, race, table, total
from shardpipes.media.crops import Framing

SIDE, BATCH, SHARDS = 224, 32, 4
# The size, the number of images, and how much the photograph in them is enlarged. Decoding costs
# by the byte at any scale, so a sharp image gains less than a soft one.
WORKLOADS = [((500, 375), 256, 1), ((1600, 1200), 64, 3), ((1600, 1200), 64, 1)]


def photographs(folder: Path, size: tuple[int, int], count: int, zoom: int) -> list[str]:
    """Views of a wall that is tiled with matplotlib's sample photograph."""
    photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    tile = np.asarray(photo.resize((photo.width * zoom, photo.height * zoom), Image.LANCZOS))
    rng = np.random.default_rng(0)

    def view() -> dict[str, bytes]:
        rows, columns = (np.arange(side) + rng.integers(10_000) for side in size[::-1])
        pixels = tile.take(rows, 0, mode="wrap").take(columns, 1, mode="wrap")
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "jpeg", quality=90)
        return {"jpg": buffer.getvalue()}

    def write(path: Path, _: int) -> None:
        data.write_tar(path, (view() for _ in range(count // SHARDS)))

    return data.shards(folder / f"photographs-{size[0]}-{zoom}", ".tar", SHARDS, write)


def with_webdataset(files: list[str]) -> int:
    """The calls that torchvision's RandomResizedCrop and PILToTensor make of Pillow."""
    rng, framing = np.random.default_rng(0), Framing(SIDE, SIDE, "random")

    def cropped(sample: dict[str, Image.Image]) -> torch.Tensor:
        image = sample["jpg"].crop(framing.drawn(rng).region(*sample["jpg"].size).box)
        pixels = np.array(image.resize((SIDE, SIDE), Image.BILINEAR))
        return torch.from_numpy(pixels).permute(2, 0, 1)

    images = webdataset.WebDataset(files, shardshuffle=100).shuffle(1000).decode("pil").map(cropped)
    return total(map(default_collate, batches(images, BATCH)))


def with_shardpipes(files: list[str]) -> int:
    pipe = sp.read_tar(files).shuffle().sharding_filter()
    pipe = pipe.decode(image_mode="RGB", image_size=SIDE, crop="random").map(itemgetter("jpg"))
    return total(sp.DataLoader(pipe, BATCH))


def run(folder: Path) -> None:
    rows = []
    for size, count, zoom in WORKLOADS:
        files = photographs(folder, size, count, zoom)
        contenders = {
            "theirs": partial(with_webdataset, files),
            "ours": partial(with_shardpipes, files),
        }
        with one_core():
            theirs, ours = race(contenders, count, clock=time.process_time).values()
        kib = sum(Path(file).stat().st_size for file in files) // count >> 10
        rates = (f"{count / seconds:,.0f}" for seconds in (theirs, ours))
        rows.append([f"{size[0]} x {size[1]}, {kib} KiB", *rates, f"{theirs / ours:.2f}"])
    header = ["JPEGs", "WebDataset with Pillow", "shardpipes", "ratio"]
    table("Random crops of photographs, images per CPU second", header, rows)
