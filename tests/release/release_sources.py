"""One source of each kind. Each is a function of the `Seat` that will read it."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from release_files import LONG_PART_SIZES, PART_SIZES, SIZE
from torch.utils.data import Dataset, IterableDataset, TensorDataset, get_worker_info

import shardpipes as sp
from shardpipes.datapipes.iter import FileLister, IterableWrapper


class Seat(NamedTuple):
    """Where the files are, and who reads them."""

    folder: Path
    rank: int = 0
    ranks: int = 1


class Source(NamedTuple):
    open: Callable
    # What torchdata's idiom chains after the shard, to turn files into records.
    expand: Callable = lambda pipe: pipe
    # A data set factory, which takes the shuffle and the shard as options.
    prebuilt: bool = False


class Numbers(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return {"id": index}


class SelfSplitting(IterableDataset):
    def __init__(self, numbers, *, over_workers):
        self.numbers, self.over_workers = numbers, over_workers

    def __iter__(self):
        worker = get_worker_info() if self.over_workers else None
        return iter(self.numbers[worker.id :: worker.num_workers] if worker else self.numbers)


class StatefulStream:
    def __init__(self):
        self.start = self.position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < SIZE:
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"position": torch.tensor(self.position)}

    def load_state_dict(self, state):
        self.start = int(state["position"])


class StatefulIterator:
    position = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == SIZE:
            raise StopIteration
        self.position += 1
        return self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def number(item):
    """The number of an item of any source."""
    if isinstance(item, dict):
        return int(item["id"])
    if isinstance(item, tuple | list):
        return number(item[0])
    return int(item.sum() if isinstance(item, torch.Tensor) else item)


def _generate():
    yield from range(SIZE)


def _files(reader, name, *, counted=False, **options):
    def open_files(seat):
        counts = {"counts": seat.folder / f"{name}.counts.json"} if counted else {}
        return reader(seat.folder / name, **counts, **options)

    return Source(open_files)


def _presharded(how):
    def open_stream(seat):
        numbers = range(seat.rank, SIZE, seat.ranks) if how == "all" else range(SIZE)
        return sp.source(SelfSplitting(numbers, over_workers=how != "none"), presharded=how)

    return Source(open_stream)


def _listed(name, expand):
    return Source(lambda seat: FileLister(seat.folder / name), expand)


def _lines_of(paths):
    return paths.open_files().readlines(return_path=False)


def _samples_of(paths):
    samples = paths.open_files("b").load_from_tar().webdataset()
    return samples.map(lambda sample: int(sample[".id"].read()))


SOURCES = {
    "range": Source(lambda seat: sp.source(range(SIZE))),
    "list": Source(lambda seat: sp.source([str(one) for one in range(SIZE)])),
    "IterableWrapper": Source(lambda seat: IterableWrapper([[one] for one in range(SIZE)])),
    "array": Source(lambda seat: sp.source(np.arange(SIZE))),
    "named arrays": Source(lambda seat: sp.from_arrays(id=np.arange(SIZE), y=[1] * SIZE)),
    "unnamed arrays": Source(lambda seat: sp.from_arrays(torch.arange(SIZE), np.ones(SIZE))),
    "TensorDataset": Source(lambda seat: sp.source(TensorDataset(torch.arange(SIZE)))),
    "map-style": Source(lambda seat: sp.source(Numbers())),
    "part_sizes": Source(lambda seat: sp.source(range(SIZE), part_sizes=PART_SIZES)),
    "generator": Source(lambda seat: sp.source(_generate)),
    "stateful stream": Source(lambda seat: sp.source(StatefulStream())),
    "stateful iterator": Source(lambda seat: sp.source(lambda: StatefulIterator())),
    "presharded none": _presharded("none"),
    "presharded workers": _presharded("workers"),
    "presharded all": _presharded("all"),
    "indexed lines": _files(sp.read_lines, "txt"),
    "indexed jsonl with counts": _files(sp.read_jsonl, "jsonl", counted=True),
    "indexed csv": _files(sp.read_csv, "csv", header=False, skip_lines=1, delimiter=","),
    "indexed tar": _files(sp.read_tar, "tar"),
    "indexed skipping": _files(sp.read_jsonl, "damaged", on_error="skip"),
    "counted lines": _files(sp.read_lines, "txt_gz", counted=True),
    "counted tar": _files(sp.read_tar, "tar_gz", counted=True),
    "counted skipping": _files(sp.read_jsonl, "damaged_gz", counted=True, on_error="skip"),
    "uncounted lines": _files(sp.read_lines, "txt_gz"),
    "uncounted csv": _files(sp.read_csv, "csv_gz"),
    "uncounted tar": _files(sp.read_tar, "tar_gz"),
    "uncounted skipping": _files(sp.read_jsonl, "damaged_gz", on_error="skip"),
    "two uncounted jsonl files": _files(sp.read_jsonl, "jsonl_gz/{1,3}.jsonl.gz"),
    "parquet": _files(sp.read_parquet, "parquet"),
    "FileLister lines": _listed("txt", _lines_of),
    "FileLister csv": _listed("csv", lambda paths: paths.open_files("b").parse_csv(skip_lines=1)),
    "FileLister webdataset": _listed("tar", _samples_of),
    "FileLister expanded first": Source(lambda seat: _lines_of(FileLister(seat.folder / "txt"))),
    "Digits": Source(lambda seat, **options: sp.datasets.Digits("test", **options), prebuilt=True),
    "ImageFolder": Source(
        lambda seat, **options: sp.datasets.ImageFolder(seat.folder / "images", **options),
        prebuilt=True,
    ),
}

# Long enough for many rounds of a buffer or a mix, and several groups of blocks.
LONG_SOURCES = {
    "long range": Source(lambda seat: sp.source(range(50 * SIZE))),
    "long part_sizes": Source(lambda seat: sp.source(range(50 * SIZE), part_sizes=LONG_PART_SIZES)),
    "long generator": Source(lambda seat: sp.source(lambda: range(50 * SIZE))),
    "long indexed lines": _files(sp.read_lines, "long"),
    "long counted lines": _files(sp.read_lines, "long_gz", counted=True),
    "long uncounted lines": _files(sp.read_lines, "long_gz"),
}
