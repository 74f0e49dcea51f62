"""Jobs of `sp.write` that the second release finished, or began and did not finish."""

import multiprocessing
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import pyarrow as pa
from release_files import SIZE
from release_replay import summary
from release_resumes import samples
from release_sources import number

import shardpipes as sp


class Format(NamedTuple):
    sample: Callable
    read: Callable
    options: dict


def _row(one):
    return {"id": one, "text": f"sample {one**7}"}


def _wide_row(one):
    """A Parquet shard is cut only once many rows have come, so one sample is a batch of them."""
    return pa.record_batch({"id": range(20 * one, 20 * one + 20)})


def _member(one):
    return {"__key__": f"{one:03}", "id": b"%d" % one, "json": {"square": one**2}}


def _document(one):
    return [10 * one + token for token in range(1 + one % 6)]


FORMATS = {
    "jsonl": Format(_row, sp.read_jsonl, {"max_bytes": 300}),
    "jsonl.gz": Format(_row, sp.read_jsonl, {"max_bytes": 200}),
    "jsonl.zst": Format(_row, sp.read_jsonl, {"max_bytes": 200}),
    "parquet": Format(_wide_row, sp.read_parquet, {"max_bytes": 3000}),
    "tar": Format(_member, sp.read_tar, {"max_bytes": 20_480}),
    "bin": Format(
        _document, partial(sp.read_tokens, length=1), {"max_bytes": 120, "dtype": "uint16"}
    ),
}
INPUTS = {
    "counted": lambda folder: sp.source(range(SIZE)).shuffle(seed=1),
    "uncounted": lambda folder: (
        sp.read_jsonl(folder / "jsonl_gz").shuffle(block_size=8, seed=2).map(number).filter(bool)
    ),
}


class Job(NamedTuple):
    ending: str
    input: str
    # The release's job either "finished", or was "killed" or "failed" part of the way through.
    fate: str
    ranks: int = 1
    workers: int = 0

    @property
    def name(self):
        return f"{self.ending}-{self.input}-{self.fate}-{self.ranks}x{self.workers}"

    def write(self, folder, output, rank, before_each=lambda: None):
        form = FORMATS[self.ending]

        def sample(one):
            before_each()
            return form.sample(one)

        pipe = INPUTS[self.input](folder).sharding_filter(rank=rank, world_size=self.ranks)
        pattern = f"{output}/part-{{:03}}.{self.ending}"
        sp.write(pipe.map(sample), pattern, num_workers=self.workers, **form.options)

    def write_all(self, folder, output):
        for rank in range(self.ranks):
            self.write(folder, output, rank)

    def read(self, output):
        return FORMATS[self.ending].read(output)


_ALL = [
    *(Job(ending, "counted", "finished") for ending in FORMATS),
    *(Job(ending, "counted", "killed") for ending in FORMATS),
    *(Job(ending, "uncounted", "failed", 2) for ending in ("jsonl.gz", "parquet", "tar", "bin")),
    Job("jsonl.gz", "uncounted", "finished", 2),
    Job("jsonl.gz", "counted", "failed", workers=2),
    Job("bin", "uncounted", "failed", workers=2),
]
JOBS = {job.name: job for job in _ALL}


def write_jobs(folder):
    """Leave each job in `folder`/written as its fate says. Only the recorder calls this."""
    for job in JOBS.values():
        output = folder / "written" / job.name
        if job.fate == "finished":
            job.write_all(folder, output)
            continue
        calls = 2 * SIZE // (3 * job.ranks * max(job.workers, 1))
        write = partial(job.write, folder, output, job.ranks - 1, _stopping(calls, job.fate))
        for rank in range(job.ranks - 1):
            job.write(folder, output, rank)
        if job.fate == "killed":
            (process := multiprocessing.get_context("fork").Process(target=write)).start()
            process.join()
        else:
            with suppress(InterruptedError):
                write()


def shards(output):
    return {path.name: path.read_bytes() for path in output.glob("part-*")}


def contents(job, output):
    """The digest of a folder's samples. A job that has one consumer also keeps their order."""
    read = list(job.read(output))
    return summary([read if job.ranks == 1 and job.workers < 2 else samples([read])])


def record(folder):
    """Record what each job holds once it is rerun, which must be all that an unbroken one holds."""
    records = {}
    for name, job in JOBS.items():
        output, unbroken = folder / "written" / name, folder / "unbroken" / name
        stored = shards(output)
        job.write_all(folder, output)
        job.write_all(folder, unbroken)
        assert stored, name
        assert (stored == shards(output)) == (job.fate == "finished"), name
        assert contents(job, output) == contents(job, unbroken), name
        records[name] = contents(job, output)
    return records


def _stopping(calls, fate):
    left = iter(range(calls))

    def before_each():
        if next(left, None) is None:
            if fate == "killed":
                os._exit(1)
            raise InterruptedError

    return before_each
