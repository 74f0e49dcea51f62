"""The data of random pipes is a run of consecutive keys, in every kind of container and file."""

import gzip
import io
import json
import os
import struct
import tarfile
import tempfile
import zlib
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import accumulate, pairwise, starmap
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

import shardpipes as sp
from mds_helpers import write_mds
from shardpipes.cli import main
from shardpipes.datasets.hub.description import Description
from shardpipes.datasets.hub.splits import split_rows
from shardpipes.formats import RecordFormat
from shardpipes.formats.files import RecordFiles
from shardpipes.formats.table import FORMATS
from shardpipes.index.building import IndexBuilder
from shardpipes.sources.files import opening
from shardpipes.storage.paths import expand
from shardpipes.storage.remote_output import output_at
from shardpipes.storage.store import Store

WANTED = [("split", "=", "train"), ("id", ">=", 0)]


class Terminated(RecordFormat):
    """A user's own format, in which each record ends in a semicolon."""

    name, suffixes = "terminated", (".rec",)

    def record_size(self, data):
        return data.find(b";") + 1 or None

    def decode(self, record):
        return int(record[:-1])


class MapStyle:
    """A map-style data set that passes each key it reads through `on_read`."""

    def __init__(self, keys, on_read):
        self.keys, self.on_read = keys, on_read

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        return self.on_read(self.keys[index])


class BatchedMapStyle(MapStyle):
    """A map-style data set that can also read many keys in one call."""

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def generator(keys):
    def stream():
        yield from keys

    return stream


class StatefulIterator:
    """An iterator that can save and load its position."""

    def __init__(self, keys, done=0):
        self.keys, self.done = keys, done

    def __iter__(self):
        return self

    def __next__(self):
        if self.done == len(self.keys):
            raise StopIteration
        self.done += 1
        return self.keys[self.done - 1]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class StreamOfStatefulIterators:
    """A stream whose state is kept by its iterators."""

    def __init__(self, keys):
        self.keys = keys

    def __iter__(self):
        return StatefulIterator(self.keys)


class StatefulStream:
    """A stream that keeps its own state. A loaded state applies to the next pass only."""

    def __init__(self, keys):
        self.keys, self.start, self.latest = keys, 0, StatefulIterator(keys)

    def __iter__(self):
        self.latest, self.start = StatefulIterator(self.keys, self.start), 0
        return (key for key in self.latest)

    def state_dict(self):
        return self.latest.state_dict()

    def load_state_dict(self, state):
        self.start = state["done"]


class SplitsItself(IterableDataset):
    """A stream that splits its keys over "none", the "workers", or "all" consumers."""

    def __init__(self, keys, over):
        self.keys, self.over, self.worker = keys, over, None

    def __setstate__(self, state):
        # Stand-in workers share one get_worker_info(), which a prefetch thread would read late.
        vars(self).update(state, worker=get_worker_info())

    def __deepcopy__(self, memo):
        return SplitsItself(self.keys, self.over)

    def __iter__(self):
        keys, worker = self.keys, self.worker or get_worker_info()
        if self.over == "all":
            keys = keys[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])]
        if self.over != "none" and worker:
            keys = keys[worker.id :: worker.num_workers]
        return iter(keys)


@contextmanager
def scratch_folder():
    """Make a folder for the files and the library's cache, for as long as cases are run."""
    with (
        tempfile.TemporaryDirectory(prefix="shardpipes-fuzz-") as root,
        mock.patch.dict(os.environ, FUZZ_FILES=root, SHARDPIPES_CACHE=f"{root}/cache"),
    ):
        yield


def _folder(kind, first, sizes):
    """Each process that runs cases has files of its own, and shares them with its ranks."""
    owner = os.getppid() if dist.is_initialized() else os.getpid()
    return Path(os.environ["FUZZ_FILES"], f"{owner}-{kind}-{first}-{hash(sizes)}-files")


def files(suffix, first, sizes):
    """Return a folder with one file for each of `sizes`, which is written on first use."""
    folder = _folder(suffix, first, sizes)
    if not folder.exists():
        folder.mkdir()
        for number, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=first))):
            content = _WRITERS[suffix.removesuffix(".gz")](range(start, stop))
            packed = gzip.compress(content, mtime=0) if suffix.endswith(".gz") else content
            (folder / f"{number:02}.{suffix}").write_bytes(packed)
    return str(folder)


def partitioned(first, sizes):
    """Return Hive folders with extra rows, which `WANTED` drops by folder, row group and row."""
    folder = _folder("hive", first, sizes)
    if not folder.exists():
        for number, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=first))):
            rows = []
            for key in range(start, stop):
                rows += [key, *[-1] * (0, 1, 0, 0, 14)[key % 5]]
            for split, keys in (("test", [first]), ("train", rows)):
                (part := folder / f"day={number:02}" / f"split={split}").mkdir(parents=True)
                (part / "0.parquet").write_bytes(_parquet(keys))
    return str(folder)


def token_files(first, sizes):
    """Return token files with a two-token document for each key, and one more token at the end."""
    folder = _folder("tokens", first, sizes)
    if not folder.exists():
        folder.mkdir()
        for number, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=first))):
            tokens = [*sorted([*range(start, stop)] * 2), *[stop] * (number == len(sizes) - 1)]
            (folder / f"{number:02}.bin").write_bytes(_token_shard(tokens))
    return str(folder)


def mds(first, sizes, gz=False):
    folder = _folder(f"mds-{gz}", first, sizes)
    if not folder.exists():
        write_mds(folder, starmap(range, pairwise(accumulate(sizes, initial=first))), gz=gz)
    return str(folder)


def counts(suffix, first, sizes):
    folder = files(suffix, first, sizes)
    if not os.path.exists(path := f"{folder}.json"):
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
            assert main(["count", folder, "-o", path]) == 0, errors.getvalue()
    return path


def loaded(folder):
    """Return the rows that `sp.datasets.load` shuffles and shards, for a folder of CSV files."""
    features = {"id": {"dtype": "int64", "_type": "Value"}}
    splits = {"train": sorted(os.listdir(folder))}
    return split_rows(Description(folder, None, "", [], "csv", {}, features, splits), "train")


def robot_frames(first, sizes, windows):
    """Return the frames that `sp.datasets.LeRobot` shuffles and shards. A file is an episode."""
    folder = _folder("lerobot", first, sizes)
    if not folder.exists():
        (folder / "meta/episodes").mkdir(parents=True)
        (folder / "data").mkdir()
        for number, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=first))):
            ids = np.arange(start, stop)
            columns = {"id": ids, "timestamp": ids / 10, "task_index": 0 * ids}
            table = pa.table(columns | {"episode_index": np.full(ids.size, number)})
            pq.write_table(table, folder / f"data/{number:02}.parquet", row_group_size=7)
        episodes = pa.table({"episode_index": range(len(sizes)), "length": sizes})
        pq.write_table(episodes, folder / "meta/episodes/0.parquet")
        pq.write_table(pa.table({"task_index": [0], "task": ["go"]}), folder / "meta/tasks.parquet")
        features = {field.name: {"dtype": str(field.type)} for field in table.schema}
        info = {"codebase_version": "v3.0", "fps": 10, "total_frames": sum(sizes)}
        (folder / "meta/info.json").write_text(json.dumps(info | {"features": features}))
    return sp.Pipe(sp.datasets.LeRobot(folder, windows=windows)._graph.parent.parent)


def as_if_large(folder):
    """Read these small files through an index, in the way that very large files are read."""
    if not os.path.exists(index := f"{folder}-index"):
        building = IndexBuilder(
            RecordFiles(expand(folder), FORMATS["lines"], Store()), output_at(str(index))
        )
        # The index is built here, because the `index` command would start processes.
        building.write(list(range(len(os.listdir(folder)))), int)
        building.finish()
    with mock.patch.object(opening, "MOST_INDEXED_BYTES", -1):
        return sp.read_lines(folder, index=index)


def _lines(keys):
    return "".join(f"{key}\n" for key in keys).encode()


def _tar(keys):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for key in keys:
            member = tarfile.TarInfo(f"{key}.cls")
            member.size = len(str(key))
            archive.addfile(member, io.BytesIO(str(key).encode()))
    return content.getvalue()


def _token_shard(tokens):
    starts = np.packbits(np.arange(len(tokens)) % 2 == 0, bitorder="little")
    body = np.array(tokens, "<u2").tobytes() + starts.tobytes()
    counts = len(tokens), -(-len(tokens) // 2), zlib.crc32(body)
    return struct.pack("<8sI4sQQI28x", b"\x93SPTOKEN", 1, b"<u2", *counts) + body


def _parquet(keys):
    table = pa.table({"id": pa.array(keys, pa.int64())})
    pq.write_table(table, content := io.BytesIO(), row_group_size=7)
    return content.getvalue()


def _arrow(keys):
    """Each batch has a dictionary of its own, which makes it a part of its own."""
    schema = pa.schema({"id": pa.dictionary(pa.int32(), pa.int64())})
    with pa.ipc.new_stream(content := io.BytesIO(), schema) as writer:
        for start in range(0, len(keys), 7):
            ids = pa.array(keys[start : start + 7], pa.int64()).dictionary_encode()
            writer.write(pa.record_batch([ids], schema))
    return content.getvalue()


_WRITERS = {
    "txt": _lines,
    "jsonl": _lines,
    "json": lambda keys: json.dumps({"n": [0], "data": list(keys), "z": {}}, indent=1).encode(),
    "rec": lambda keys: b"".join(b"%d;" % key for key in keys),
    "csv": lambda keys: b"id\n" + _lines(keys),
    "tar": _tar,
    "parquet": _parquet,
    "arrow": _arrow,
}
