"""Reading the job folders that `sp.write` leaves next to its shards (see docs/writing.md).

A finished job has a count file, which gives a reader of those shards a length without a scan.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from shardpipes.errors import DataError, warn
from shardpipes.formats.files import RecordFiles
from shardpipes.index import counts, naming
from shardpipes.storage.files import File

JOBS_FOLDER = ".shardpipes-written"
JOB = "job.json"
COUNTS = "counts.json"  # written last, so it marks a finished job

_JOB_NAME = re.compile(r"(.*)\{\}(.*)\.job")
_ENDING_BYTES = 4096


def job_folder(folder: Path, prefix: str, suffix: str) -> Path:
    """Return the job folder for the shards in `folder` that have this prefix and suffix."""
    return folder / JOBS_FOLDER / f"{prefix}{{}}{suffix}.job"


def shard_names(prefix: str, suffix: str) -> re.Pattern[str]:
    """Return the pattern of a job's shard names, which captures the shard's number."""
    return re.compile(f"{re.escape(prefix)}([0-9]+){re.escape(suffix)}")


def ending_of(path: str | Path) -> str:
    """Return a hash of a file's last bytes, where a compressed shard has its checksum."""
    with open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _ENDING_BYTES, 0))
        return hashlib.blake2b(file.read(), digest_size=8).hexdigest()


def finished_jobs(files: Sequence[File]) -> list[Path]:
    """Return the folders of the finished jobs that wrote any of `files`. Warn of the others."""
    finished = []
    for job in _jobs(files):
        if (job / COUNTS).exists():
            finished.append(job)
        else:
            warn(
                f"sp.write has not finished {job.parents[1] / job.stem}, so samples are missing. "
                "Wait for all its ranks, or run it again."
            )
    return finished


def counts_of(data: RecordFiles, jobs: Sequence[Path]) -> counts.Counts | None:
    """Return the counts that `jobs` stored, if they wrote every file and none has changed."""
    known: dict[str, counts.FileCount] = {}
    for job in jobs:
        try:
            document = counts.read(File(str(job / COUNTS), 0, ""), data.store)
        except DataError as error:
            warn(f"the pipe is not counted, so it has no len(): {error}")
            return None
        if naming.same_records(document.reader, document.options, data.format):
            folder = os.path.join(job.parents[1], "")
            known |= {folder + name: entry for name, entry in document.files.items()}
    if not all(file.url in known for file in data.files):
        return None
    for file in data.files:
        if not is_as_written(file, known[file.url]):
            warn(
                f"{file} has changed since sp.write counted it, so the pipe is not counted and has "
                "no len(). Run `shardpipes count`, and pass its output to the reader as counts=."
            )
            return None
    entries = [known[file.url] for file in data.files]
    return counts.Counts(data.files, entries, f"the count file in {JOBS_FOLDER}")


def is_as_written(file: File, entry: counts.FileCount) -> bool:
    """Whether `file` is the shard that `entry` describes, or a copy of it.

    A copy has another modification time but must be read in the same order, so its last bytes are
    compared.
    """
    if file.size != entry.size:
        return False
    return file.version == entry.modified or ending_of(file.url) == entry.ending


def _jobs(files: Sequence[File]) -> Iterator[Path]:
    """Yield the folders of the jobs whose shard names match any of the local `files`."""
    names = defaultdict(list)
    for file in files:
        if not file.remote:
            folder, separator, name = file.url.rpartition(os.sep)
            names[folder + separator + JOBS_FOLDER].append(name)
    for home, listed in names.items():
        with suppress(OSError):  # most folders have none
            for job in sorted(os.listdir(home)):
                parts = _JOB_NAME.fullmatch(job)
                is_read = parts and any(map(shard_names(*parts.groups()).fullmatch, listed))
                if is_read and Path(home, job, JOB).exists():
                    yield Path(home, job)
