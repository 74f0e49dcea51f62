"""Reading the job folders that `sp.write` leaves next to its shards (see docs/writing.md).

A finished job has a count file. It shows whether a folder has all its shards, and gives a reader of
those shards a length without a scan.
"""

import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from shardpipes.errors import DataError
from shardpipes.formats.files import RecordFiles
from shardpipes.index import counts, naming
from shardpipes.storage.compression import strip_compression
from shardpipes.storage.files import JOBS_FOLDER, File, Folder
from shardpipes.storage.listing import with_sizes
from shardpipes.storage.store import Store

JOB = "job.json"
COUNTS = "counts.json"  # written last, so it marks a finished job

_JOB_NAME = re.compile(r"(.*)\{\}(.*)\.job")
_JOB_PATH = re.compile(rf"(|.*/){re.escape(JOBS_FOLDER)}/{_JOB_NAME.pattern}/{re.escape(JOB)}")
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


def check_whole(folder: Folder, store: Store) -> None:
    """Raise if the job that wrote any shards of `folder` is unfinished, or a shard has been lost.

    A job with no shard left does not count, as deleting them all is the way to give it up.
    """
    records = {folder.path_of(file): file for file in folder.others if JOBS_FOLDER in file.url}
    present = {folder.path_of(file): file for file in folder.data} if records else {}
    # A shard that was compressed or decompressed later is still there.
    plain_paths = set(map(strip_compression, present))
    for job in filter(None, map(_JOB_PATH.fullmatch, records)):
        home, prefix, suffix = job.groups()
        if not any(map(shard_names(home + prefix, suffix).fullmatch, present)):
            continue
        shards = folder.glob(f"{glob.escape(home + prefix)}*{glob.escape(suffix)}")
        otherwise = f"To read the shards that are there, use the glob {shards}."
        if (record := records.get(job[0].removesuffix(JOB) + COUNTS)) is None:
            raise DataError(
                f"sp.write has not finished {folder}/{home}{prefix}{{}}{suffix}, so samples are "
                f"missing. Wait for all its ranks, or run it again. {otherwise}"
            )
        try:
            document = counts.read(with_sizes([record], store.storage_options or {})[0], store)
        except DataError as error:
            raise DataError(f"the shards can't be checked: {error}. {otherwise}") from None
        for name, entry in document.files.items():
            file = present.get(home + name)
            if strip_compression(home + name) not in plain_paths:
                fault = "is missing"
            elif file is not None and file.name == name and file.size != entry.size:
                fault = f"has {file.size} bytes in place of {entry.size}"
            else:
                continue
            raise DataError(
                f"the shard {folder}/{home}{name}, in which sp.write stored {entry.records} "
                f"samples, {fault}. Put it back as it was. {otherwise}"
            )


def counts_of(data: RecordFiles) -> counts.Counts | None:
    """Return the counts that jobs stored, if they wrote every file and none has changed."""
    known: dict[str, counts.FileCount] = {}
    for job in _jobs(data.files):
        try:
            document = counts.read(File(str(job / COUNTS), 0, ""), data.store)
        except DataError:  # the job is unfinished, or its count file is damaged
            return None
        if naming.same_records(document.reader, document.options, data.format):
            folder = os.path.join(job.parents[1], "")
            known |= {folder + name: entry for name, entry in document.files.items()}
    if not all(file.url in known for file in data.files):
        return None
    if not all(is_as_written(file, known[file.url]) for file in data.files):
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
