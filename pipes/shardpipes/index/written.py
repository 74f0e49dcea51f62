"""Reading the job folders that `sp.write` leaves beside its shards (see docs/reference/writing.md).

A finished job has a count file. It shows whether a folder has all its shards, and gives a reader of
those shards a length without a scan.
"""

import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from shardpipes.errors import DataError
from shardpipes.formats.files import RecordFiles
from shardpipes.index import counts, naming
from shardpipes.storage.compression import strip_compression
from shardpipes.storage.files import JOBS_FOLDER, File, Folder
from shardpipes.storage.listing import files_below, with_sizes
from shardpipes.storage.retries import Outage
from shardpipes.storage.store import Store
from shardpipes.storage.urls import is_web

JOB = "job.json"
COUNTS = "counts.json"  # written last, so it marks a finished job

_JOB_NAME = re.compile(r"(.*)\{\}(.*)\.job")
_JOB_PATH = re.compile(rf"(|.*/){re.escape(JOBS_FOLDER)}/{_JOB_NAME.pattern}/{re.escape(JOB)}")
_ENDING_BYTES = 4096


def job_folder(prefix: str, suffix: str) -> str:
    """Return the job folder for shards with this prefix and suffix, as a path from their folder."""
    return f"{JOBS_FOLDER}/{prefix}{{}}{suffix}.job"


def shard_names(prefix: str, suffix: str) -> re.Pattern[str]:
    """Return the pattern of a job's shard names, which captures the shard's number."""
    return re.compile(f"{re.escape(prefix)}([0-9]+){re.escape(suffix)}")


def ending_of(size: int, read: Callable[[int, int], bytes]) -> str:
    """Return a hash of a file's last bytes, where a compressed shard has its checksum.

    `read` gives the bytes from a start up to a stop.
    """
    return hashlib.blake2b(read(max(size - _ENDING_BYTES, 0), size), digest_size=8).hexdigest()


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
    folders: dict[str, list[File]] = defaultdict(list)
    for file in data.files:
        folders[file.url[: file.url.rfind("/" if file.remote else os.sep) + 1]].append(file)
    for folder, files in folders.items():
        try:
            for source in _count_files(folder, files, data.store):
                document = counts.read(source, data.store)
                if naming.same_records(document.reader, document.options, data.format):
                    known |= {folder + name: entry for name, entry in document.files.items()}
        except Outage:  # one rank alone must not go on without the counts
            raise
        except DataError:  # a count file is missing or damaged, or the folder can't be listed
            return None
        if not all(file.url in known for file in files):
            return None
    # Remote shards count only where a job wrote them. Stored states have read copies uncounted.
    if not all(
        file.version and file.version == known[file.url].modified
        if file.remote
        else is_as_written(file, known[file.url], data.store)
        for file in data.files
    ):
        return None
    entries = [known[file.url] for file in data.files]
    return counts.Counts(data.files, entries, f"the count file in {JOBS_FOLDER}")


def is_as_written(file: File, entry: counts.FileCount, store: Store) -> bool:
    """Whether `file` is the shard that `entry` describes, or a copy of it.

    A copy has another modification time but must be read in the same order, so its last bytes are
    compared.
    """
    if file.size != entry.size:
        return False
    if file.version and file.version == entry.modified:
        return True
    return ending_of(file.size, partial(store.fetch, file)) == entry.ending


def _count_files(folder: str, files: Sequence[File], store: Store) -> Iterator[File]:
    """Yield the count file of each job in `folder` whose shard names match any of its `files`."""
    home, names = folder + JOBS_FOLDER, [file.name for file in files]

    def is_read(job: str) -> bool:
        parts = _JOB_NAME.fullmatch(job)
        return bool(parts and any(map(shard_names(*parts.groups()).fullmatch, names)))

    if not files[0].remote:
        with suppress(OSError):  # most folders have none
            for job in filter(is_read, sorted(os.listdir(home))):
                if Path(home, job, JOB).exists():
                    yield File(str(Path(home, job, COUNTS)), 0, "")
    elif not (is_web(folder) or folder.startswith("hf://")):  # no job writes there
        for record in files_below(home, store.storage_options or {}):
            if record.name == COUNTS and is_read(record.url.split("/")[-2]):
                yield record
