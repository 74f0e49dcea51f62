"""From a saved state at 90% of an epoch to the first batch, with a newly built loader."""

import gzip
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import grain
import litdata

import datasets
import shardpipes as sp
from benchmarks import data, peers
from benchmarks.harness import BATCH, batches, one_core, race, table, total

STEPS = 40_000 * 9 // 10 // BATCH


def with_state_dict(
    make: Callable[[], Any], batch: Callable[[Any], Any] = iter
) -> Callable[[], int]:
    loader = make()
    total(islice(batch(loader), STEPS))
    state = loader.state_dict()

    def resume() -> int:
        fresh = make()
        fresh.load_state_dict(state)
        return len(next(batch(fresh)))

    return resume


def with_mosaic(path: str) -> Callable[[], int]:
    state = peers.mosaic_set(path, BATCH).state_dict(STEPS * BATCH, True) | {"epoch": 0}

    def resume() -> int:
        fresh = peers.mosaic_set(path, BATCH)
        fresh.load_state_dict(state)
        return len(next(batches(fresh)))

    return resume


def with_grain(path: str) -> Callable[[], int]:
    def make() -> Any:
        return iter(peers.grain_set(path).to_iter_dataset(grain.ReadOptions(0, 0)))

    items = make()
    total(islice(batches(items), STEPS))
    state = items.get_state()

    def resume() -> int:
        fresh = make()
        fresh.set_state(state)
        return len(next(batches(fresh)))

    return resume


def run(folder: Path) -> None:
    datasets.logging.set_verbosity_error()  # it says at each resume that its buffer is lost
    files = data.documents(folder)
    zipped = data.shards(
        folder / "zipped",
        ".jsonl.gz",
        len(files),
        lambda path, n: path.write_bytes(gzip.compress(Path(files[n]).read_bytes(), 1)),
    )

    def own(peer: str) -> str:
        return peers.converted(folder, "documents", peer)[0]

    def ours(paths: list[str], **shuffle: int) -> Any:
        return sp.DataLoader(
            sp.read_jsonl(paths).shuffle(**shuffle).sharding_filter(), BATCH, collate_fn=list
        )

    def hugging_face(paths: list[str]) -> Callable[[], int]:
        return with_state_dict(
            lambda: peers.hugging_face("json", paths).shuffle(seed=0, max_buffer_input_shards=1),
            batches,
        )

    contenders = {
        "shardpipes": with_state_dict(partial(ours, files)),
        "shardpipes, gzip, block of 1,000": with_state_dict(partial(ours, zipped, block_size=1000)),
        "Hugging Face datasets": hugging_face(files),
        "Hugging Face datasets, gzip": hugging_face(zipped),
        "Grain": with_grain(own("Grain")),
        "LitData": with_state_dict(
            lambda: litdata.StreamingDataLoader(
                peers.litdata_set(own("LitData")), batch_size=BATCH, collate_fn=list
            )
        ),
        "MosaicML Streaming": with_mosaic(own("MosaicML Streaming")),
    }
    with one_core():
        seconds = race(contenders, BATCH, 9)
    rows = ([name, f"{taken * 1e3:.1f} ms"] for name, taken in seconds.items())
    table("Resume at 90% of 40,000 documents", ["", "first batch"], rows)
