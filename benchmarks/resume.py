"""From a saved state at 90% of an epoch to the first batch, with a newly built loader."""

import gzip
import io
import tarfile
from collections.abc import Callable
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import grain
import litdata

import datasets
import shardpipes as sp
from benchmarks import data, peers
from benchmarks.harness import BATCH, batches, one_core, race, table, total
from shardpipes.datapipes.iter import IterableWrapper

STEPS = 40_000 * 9 // 10 // BATCH


def with_state_dict(
    make: Callable[[], Any], batch: Callable[[Any], Any] = iter, steps: int = STEPS
) -> Callable[[], int]:
    loader = make()
    total(islice(batch(loader), steps))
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


def grouped(length: int, rare_every: int) -> Any:
    """Groups of a batch's size, with a key that is too rare to fill one before the epoch ends."""
    numbers = sp.source(range(length)).shuffle().sharding_filter().map(str)
    groups = numbers.groupby(
        lambda text: int(text) % 8 if int(text) % rare_every else "rare", group_size=BATCH
    )
    return sp.DataLoader(groups, batch_size=None, collate_fn=list)


def write_pairs(samples: int, incomplete: int, path: Path, number: int) -> None:
    """Write a tar in which each sample has two members, except for a few that have one."""
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for sample in range(samples):
            for suffix in ("txt", "cls") if sample % (samples // incomplete) else ("txt",):
                member = tarfile.TarInfo(f"{sample}.{suffix}")
                member.size = 100
                tar.addfile(member, io.BytesIO(bytes(100)))


def grouped_members(paths: list[str]) -> Any:
    """The members of tars, grouped by their stem. An incomplete sample stays in the buffer."""
    members = IterableWrapper(paths).sharding_filter().open_files("b").load_from_tar()
    groups = members.groupby(lambda member: member[0].rpartition(".")[0], group_size=2)
    return sp.DataLoader(groups, BATCH, collate_fn=list)


def groupby_table(folder: Path) -> None:
    """The cost must follow the buffer, which is the same in all rows, and not the epoch."""
    lengths, rare_counts = (40_000, 400_000, 4_000_000), (1, 200)
    contenders = {
        f"{length:,} {rare}": with_state_dict(
            partial(grouped, length, length // rare), steps=length * 9 // 10 // BATCH
        )
        for length in lengths
        for rare in rare_counts
    }
    for length, rare in product((5_000, 20_000), rare_counts):
        write = partial(write_pairs, length, rare)
        paths = data.shards(folder / f"pairs-{length}-{rare}", ".tar", 1, write)
        contenders[f"{length:,} from `load_from_tar` {rare}"] = with_state_dict(
            partial(grouped_members, paths), steps=length * 9 // 10 // BATCH
        )
    with one_core():
        seconds = race(contenders, BATCH, 9)
    rows = (
        [name, *(f"{seconds[f'{name} {rare}'] * 1e3:.1f} ms" for rare in rare_counts)]
        for name in dict.fromkeys(name.rpartition(" ")[0] for name in contenders)
    )
    header = ["samples", "1 stays in the buffer", "200 stay in the buffer"]
    table("Resume of groupby at 90%, to the first group", header, rows)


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
    groupby_table(folder)
