"""Ray actors against Ray Data, on the JPEG job of `loaders.py`, with two CPUs for each.

Ray runs as it does in the tests, in a network namespace that has only loopback.
"""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import spdl.io

import shardpipes as sp
from benchmarks import data
from benchmarks.data import crop
from benchmarks.harness import race, rates, total

WORKERS, BATCH = 2, 64
COPIES = 4  # of each file, as Ray Data takes a moment to begin each epoch
IMAGES = COPIES * 2048


def decoded(batch: dict[str, Any]) -> dict[str, np.ndarray]:
    return {"image": np.stack([crop(jpeg).numpy() for jpeg in batch["jpg"]])}


def read_and_decoded(files: dict[str, Any]) -> Iterator[dict[str, np.ndarray]]:
    """Read whole files with a compiled tar reader, which spares Ray Data its own."""
    for path in files["item"]:
        jpegs = [content for _, content in spdl.io.iter_tarfile(Path(path).read_bytes())]
        np.random.default_rng().shuffle(jpegs)
        yield decoded({"jpg": jpegs})


def contenders(files: list[str]) -> dict[str, Callable[[], int]]:
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    pipe = sp.read_tar(files).shuffle().sharding_filter().map(lambda sample: crop(sample["jpg"]))
    options = {"num_workers": WORKERS, "persistent_workers": True}
    # Ray Data's batches are read-only views of its store, and only its files are shuffled.
    data_sets = {
        "Ray Data, read_webdataset": ray.data.read_webdataset(
            files, decoder=None, shuffle="files", override_num_blocks=len(files)
        ).map_batches(decoded, batch_size=BATCH),
        "Ray Data, a task for each file": ray.data.from_items(
            files, override_num_blocks=len(files)
        ).map_batches(read_and_decoded, batch_size=None),
    }

    def epoch_of(data_set: Any) -> int:
        batches = data_set.iter_batches(batch_size=BATCH, prefetch_batches=4)
        return total(batch["image"] for batch in batches)

    return {
        "shardpipes, Ray actors": partial(
            total, sp.DataLoader(pipe, BATCH, worker_type="ray", **options)
        ),
    } | {name: partial(epoch_of, data_set) for name, data_set in data_sets.items()}


def measure(folder: Path) -> None:
    import ray
    from ray_on_loopback import node_options

    # The actors hold two CPUs throughout, which leaves two to Ray Data.
    options = node_options() | {"num_cpus": 2 * WORKERS, "object_store_memory": 2 << 30}
    ray.init(address="local", _node_ip_address="127.0.0.1", **options)
    epochs = contenders(sorted(map(str, folder.glob("*.tar"))))
    epochs["shardpipes, Ray actors"]()
    (folder / "seconds.json").write_text(json.dumps(race(epochs, IMAGES, 3)))


def run(folder: Path) -> None:
    from helpers import run_on_ray

    (copies := folder / "ray").mkdir()
    for number, file in enumerate(data.jpegs(folder) * COPIES):
        os.link(file, copies / f"{number:02}.tar")
    root = str(Path(__file__).parent.parent)
    os.environ["PYTHONPATH"] = os.pathsep.join([root, os.environ.get("PYTHONPATH", root)])
    try:
        run_on_ray("--no-ray", __file__, copies, timeout=1800)
    except pytest.skip.Exception as reason:
        print(f"\nSkipped: {reason}")
        return
    seconds = json.loads((copies / "seconds.json").read_text())
    rates("JPEG decode and crop on Ray, images per second", seconds, IMAGES)


if __name__ == "__main__":
    measure(Path(sys.argv[1]))
