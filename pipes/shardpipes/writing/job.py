"""The files that a job keeps beside its shards, so that a rerun can continue (docs/writing.md).

A job keeps the numbers of ranks and workers that it started with. Each of those ranks has a share
of the work, with a lane for each worker. Only the process that holds a share's lock changes its
record or names its shards. The Structs here are stored as JSON, so their fields can't be renamed.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import Timeout

from shardpipes.errors import DataError
from shardpipes.index import counts, written
from shardpipes.state.identity import differences
from shardpipes.storage.cache import lock_for, partial_for
from shardpipes.storage.files import File
from shardpipes.storage.local import local_files
from shardpipes.writing.pattern import Pattern
from shardpipes.writing.shards import Draft, drafts_of, store
from shardpipes.writing.table import OutputFormat

T = TypeVar("T")

FORMAT = 1

# The number and hash of a sample near the end of a lane's shards. A rerun must reproduce it.
Witness = tuple[int, str]


class Description(msgspec.Struct):
    """The content of `job.json`: what a rerun must match, and the job's first ranks and workers."""

    format: int
    identity: dict[str, Any]
    ranks: int
    workers: int
    order_format: int = 2  # See `Run.order_format`. Jobs from before format 3 lack it.


class LaneRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The progress of one lane, as of its last published shard."""

    shards: int = 0
    samples: int = 0
    place: str = ""  # a `PipePosition`, as JSON with a checksum
    first: list[str] = []  # hashes of its first samples
    ended: bool = False
    witness: Witness | None = None


class _RankRecord(msgspec.Struct):
    """The content of `rank-<r>.json`: the progress of one rank's lanes, and its shards' counts."""

    format: int
    lanes: list[LaneRecord]
    shards: list[counts.FileCount] = []
    last_draft: str = ""  # the draft name of the last shard, which may not be renamed yet
    finished: bool = False
    functions: str = ""  # see `hash_of_functions`; it is set when the rank finishes


class RankShare:
    """The work of one of the job's ranks. Its k-th shard has the number `k * ranks + rank`."""

    def __init__(self, pattern: Pattern, job: Description, rank: int) -> None:
        self._pattern, self._ranks, self.rank = pattern, job.ranks, rank
        self.path = _record_path(pattern, rank)
        self._blank = _RankRecord(FORMAT, [LaneRecord()] * job.workers)
        self._record = _load(self.path, _RankRecord) or self._blank

    @property
    def lanes(self) -> list[LaneRecord]:
        return self._record.lanes

    @property
    def finished(self) -> bool:
        return self._record.finished

    @property
    def shards(self) -> dict[str, counts.FileCount]:
        return {self._name(index): count for index, count in enumerate(self._record.shards)}

    def resume(self, present: dict[str, int]) -> None:
        """Prepare to continue, and check the `present` files that have this rank's numbers.

        They must be exactly the shards that the record lists, unchanged.
        """
        self.clean_up_drafts()
        shards = self.shards
        for name, number in present.items():
            if number % self._ranks == self.rank and name not in shards:
                raise _foreign_file_error(self._pattern, name)
        for name, count in shards.items():
            path = self._pattern.folder / name
            if not (path.is_file() and written.is_as_written(_listed(path), count)):
                raise DataError(
                    f"sp.write made {path}, which is now missing or changed. Put it back, or "
                    "delete all the shards to start again."
                )
        if not shards:  # start again, since no stored sample could reveal a changed pipe
            self._record = self._blank

    def publish(self, worker: int, draft: Draft, lane: LaneRecord) -> None:
        """Record a finished draft, and then rename it to the next shard's name.

        If the process is killed in between, `clean_up_drafts` finds the draft in the record.
        """
        record = self._record
        if (target := self._pattern.folder / self._name(len(record.shards))).exists():
            raise _foreign_file_error(self._pattern, target.name)
        if not record.shards:
            (self._pattern.job_folder / written.COUNTS).unlink(missing_ok=True)
        lanes = [lane if index == worker else other for index, other in enumerate(record.lanes)]
        self._save(_RankRecord(FORMAT, lanes, [*record.shards, draft.counted], draft.name))
        (self._pattern.job_folder / draft.name).rename(target)

    def end_lane(self, worker: int) -> None:
        self.lanes[worker] = msgspec.structs.replace(self.lanes[worker], ended=True)

    def finish(self, functions: str) -> None:
        record = msgspec.structs.replace(
            self._record, last_draft="", finished=True, functions=functions
        )
        if record != self._record:
            self._save(record)

    def clean_up_drafts(self) -> None:
        """Rename the draft that the stored record lists as a shard, and delete the other drafts."""
        record = _load(self.path, _RankRecord) or self._blank
        for path in drafts_of(self._pattern.job_folder, self.rank):
            if path.name == record.last_draft:
                path.rename(self._pattern.folder / self._name(len(record.shards) - 1))
            else:
                path.unlink(missing_ok=True)

    def _name(self, index: int) -> str:
        return self._pattern.name(index * self._ranks + self.rank)

    def _save(self, record: _RankRecord) -> None:
        _replace(self.path, msgspec.json.encode(record))
        self._record = record


@contextmanager
def open_job(
    pattern: Pattern, wanted: Description, rank: int, output: OutputFormat
) -> Iterator[tuple[Description, list[RankShare]]]:
    """Open the job in the folder, or start one. Yield it, and the locked shares that `rank` runs.

    On a normal exit, write the count file if all the job's ranks have finished.
    """
    pattern.folder.mkdir(parents=True, exist_ok=True)
    path = pattern.job_folder / written.JOB
    if (present := pattern.present()) and not path.exists():
        raise _foreign_file_error(pattern, min(present))
    pattern.job_folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        with lock_for(path):
            job = _load_or_create_job(pattern, wanted)
            ranks = range(rank, job.ranks, wanted.ranks)
            for job_rank in ranks:
                try:
                    cleanup.enter_context(lock_for(_record_path(pattern, job_rank), wait=False))
                except Timeout:
                    raise DataError(
                        f"another process is writing {pattern} as rank {job_rank} of {job.ranks}. "
                        "Wait for it, or give each process its own rank or its own pattern."
                    ) from None
        shares, present = (
            [RankShare(pattern, job, job_rank) for job_rank in ranks],
            pattern.present(),
        )
        for share in shares:
            share.resume(present)
            cleanup.callback(share.clean_up_drafts)
        yield job, shares
        with lock_for(path):
            _count_if_finished(pattern, job, output)


def finished_with(pattern: Pattern, job: Description) -> list[str]:
    """Return the hash of the functions with which each rank finished, or none if any has not."""
    records = [_load(_record_path(pattern, rank), _RankRecord) for rank in range(job.ranks)]
    finished = [record for record in records if record and record.finished]
    is_whole = len(finished) == job.ranks and any(record.shards for record in finished)
    return [record.functions for record in finished] if is_whole else []


def another_job_error(pattern: Pattern, cause: str) -> DataError:
    """Return the error for shards that belong to a job other than this call's."""
    return DataError(
        f"{pattern} is the output of another job: {cause}. Write to another name, or delete "
        "those shards to start again."
    )


def _foreign_file_error(pattern: Pattern, name: str) -> DataError:
    return another_job_error(pattern, f"this job did not write {name}")


def _load_or_create_job(pattern: Pattern, wanted: Description) -> Description:
    """Return the stored job, which must match `wanted`. Store `wanted` if there are no shards."""
    path = pattern.job_folder / written.JOB
    job = _load(path, Description)
    if job is not None and not pattern.present() and _is_idle(pattern, job):
        # The stored job has no shards, so replace it.
        # A rank that had no samples must still count as finished.
        shares = [RankShare(pattern, job, rank) for rank in range(job.ranks)]
        kept = {share.path for share in shares if job == wanted and not share.shards}
        for leftover in set(pattern.job_folder.iterdir()) - kept - {path}:
            if leftover.suffix != ".lock":
                leftover.unlink(missing_ok=True)
        job = None
    if job is None:
        _replace(path, msgspec.json.encode(job := wanted))
    if different := differences(wanted.identity, job.identity, "there"):
        raise another_job_error(pattern, different)
    return job


def _is_idle(pattern: Pattern, job: Description) -> bool:
    """Whether no process is running the job, and it has no shards."""
    try:
        for rank in range(job.ranks):
            with lock_for(_record_path(pattern, rank), wait=False):
                pass
    except Timeout:
        return False
    # A rank may have published its shards and left since the caller looked.
    return not pattern.present()


def _count_if_finished(pattern: Pattern, job: Description, output: OutputFormat) -> None:
    """Write the job's count file, if every rank has finished."""
    files: dict[str, counts.FileCount] = {}
    for rank in range(job.ranks):
        if not (share := RankShare(pattern, job, rank)).finished:
            return
        files |= share.shards
    files = dict(sorted(files.items()))
    content = counts.CountFile(counts.FORMAT, output.reader, output.reader_options, files).dumps()
    path = pattern.job_folder / written.COUNTS
    if not path.exists() or path.read_bytes() != content:
        _replace(path, content)


def _listed(path: Path) -> File:
    return local_files(str(path), ())[0]


def _record_path(pattern: Pattern, rank: int) -> Path:
    return pattern.job_folder / f"rank-{rank}.json"


def _replace(path: Path, content: bytes) -> None:
    """Replace the file's content atomically."""
    store(partial := partial_for(path), content)
    partial.replace(path)


def _load(path: Path, struct_type: type[T]) -> T | None:
    """Read one of the job's JSON files, or return None if it does not exist."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] == FORMAT:
            return msgspec.convert(fields, struct_type)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise DataError(
            f"{path} is damaged ({error}); delete its folder and the shards to start again"
        ) from None
    raise DataError(f"{path} has format {fields['format']!r}; upgrade shardpipes to continue")
