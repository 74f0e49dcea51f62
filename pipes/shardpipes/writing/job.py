"""The files that let a rerun continue a job (see docs/reference/writing.md).

A job keeps the numbers of ranks and workers that it started with. Each of those ranks has a share
of the work, with a lane for each worker. Only the process that holds a share's claim changes its
record or names its shards. The Structs here are stored as JSON, so their fields can't be renamed.

In a remote folder, the claim of a killed process looks like that of a running one. A rerun takes it
over and deletes the share's drafts, after which the earlier process can't publish any of them.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import msgspec

from shardpipes.errors import DataError
from shardpipes.index import counts, written
from shardpipes.state.identity import differences
from shardpipes.storage.outputs import Claimed
from shardpipes.writing.parquet import SCHEMA
from shardpipes.writing.pattern import Pattern
from shardpipes.writing.shards import Draft, drafts_of
from shardpipes.writing.table import OutputFormat

T = TypeVar("T")

FORMAT = 1
ARRAY_DATA = "array data"  # the entry of a job's identity for its h5py and Zarr arrays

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

    def __init__(
        self, pattern: Pattern, job: Description, rank: int, is_claimed: Callable[[], bool]
    ) -> None:
        self._pattern, self._folder, self._job, self.rank = pattern, pattern.folder, job, rank
        self._is_claimed = is_claimed
        self._record = self._blank = _RankRecord(FORMAT, [LaneRecord()] * job.workers)

    @property
    def lanes(self) -> list[LaneRecord]:
        return self._record.lanes

    @property
    def finished(self) -> bool:
        return self._record.finished

    @property
    def shards(self) -> dict[str, counts.FileCount]:
        return _shards_of(self._pattern, self._job, self.rank, self._record)

    def load(self) -> None:
        """Read the record, and complete or undo what the share's last writer was doing."""
        self._check_claim()
        self._folder.repair(self._pattern.in_job(_record_name(self.rank)))
        record = self.clean_up_drafts()
        # With no shards, start again, since no stored sample could reveal a changed pipe.
        self._record = record if record.shards else self._blank

    def check_shards(self, present: dict[str, int]) -> list[str]:
        """Check the `present` files that have this rank's numbers, and return their versions.

        They must be exactly the shards that the record lists, unchanged.
        """
        shards, folder = self.shards, self._folder
        for name, number in present.items():
            if number % self._job.ranks == self.rank and name not in shards:
                raise _foreign_file_error(self._pattern, name)
        files = folder.files(shards) if shards else {}

        def version_of(name: str) -> str:
            if name in files and written.is_as_written(files[name], shards[name], folder.store):
                return files[name].version
            raise DataError(
                f"sp.write made {folder.location(name)}, which is now missing or changed. Put it "
                "back, or delete all the shards to start again."
            )

        return folder.map(version_of, shards)

    def publish(self, worker: int, draft: Draft, lane: LaneRecord) -> None:
        """Record a finished draft, and then rename it to the next shard's name.

        If the process is killed in between, `clean_up_drafts` finds the draft in the record.
        """
        record, in_job = self._record, self._pattern.in_job
        target = self._name(len(record.shards))
        with self._explaining_takeover():
            if self._folder.stat(target):
                raise _foreign_file_error(self._pattern, target)
            if not record.shards:
                self._folder.delete(in_job(written.COUNTS))
            lanes = [lane if index == worker else other for index, other in enumerate(record.lanes)]
            self._save(_RankRecord(FORMAT, lanes, [*record.shards, draft.counted], draft.name))
            self._folder.move(in_job(draft.name), target)

    def end_lane(self, worker: int) -> None:
        self.lanes[worker] = msgspec.structs.replace(self.lanes[worker], ended=True)

    def finish(self, functions: str) -> None:
        replace = msgspec.structs.replace
        record = replace(self._record, last_draft="", finished=True, functions=functions)
        if self._folder.is_remote and not self.finished:
            # A move that an earlier writer had begun may have ended late, and replaced a shard.
            with self._explaining_takeover():
                versions = self.check_shards(self._pattern.present())
            record.shards = [
                replace(count, modified=version)
                for count, version in zip(record.shards, versions, strict=True)
            ]
        if record != self._record:
            self._save(record)

    def clean_up_drafts(self) -> _RankRecord:
        """Rename the draft that the stored record lists as a shard, and delete the other drafts.

        Return that record.
        """
        drafts = drafts_of(self._pattern, self.rank)
        record = _load_record(self._pattern, self.rank) or self._blank
        # The claim is checked after the listing, which then has none of a later writer's drafts.
        for name in drafts if drafts and self._is_claimed() else ():
            if name == record.last_draft:
                self._folder.move(self._pattern.in_job(name), self._name(len(record.shards) - 1))
            else:
                self._folder.delete(self._pattern.in_job(name))
        return record

    def close(self) -> None:
        with suppress(DataError):  # such as an outage, which has been raised; a rerun cleans up
            self.clean_up_drafts()

    def _name(self, index: int) -> str:
        return self._pattern.name(index * self._job.ranks + self.rank)

    def _save(self, record: _RankRecord) -> None:
        name = self._pattern.in_job(_record_name(self.rank))
        self._folder.replace(name, msgspec.json.encode(record), self._check_claim)
        self._record = record

    def _check_claim(self) -> None:
        """Raise if another process has taken the share over, or has replaced the job."""
        if self._folder.is_remote and not (
            self._is_claimed() and _load_job(self._pattern) == self._job
        ):
            raise DataError(
                f"another process has begun to write {self._pattern} as rank {self.rank}, so this "
                "one stops. Give each process its own rank or its own pattern."
            ) from None

    @contextmanager
    def _explaining_takeover(self) -> Iterator[None]:
        """Report a takeover in place of the error that it has caused."""
        try:
            yield
        except DataError:
            self._check_claim()
            raise


@contextmanager
def open_job(
    pattern: Pattern, wanted: Description, rank: int, output: OutputFormat
) -> Iterator[tuple[Description, list[RankShare]]]:
    """Open the job in the folder, or start one. Yield it, and the claimed shares that `rank` runs.

    On a normal exit, write the count file if all the job's ranks have finished.
    """
    folder = pattern.folder
    folder.make_folder()
    _check_no_foreign_shards(pattern)
    folder.make_folder(pattern.job_folder)
    with ExitStack() as cleanup:
        with folder.lock(pattern.in_job(written.JOB), lambda: _is_void(pattern, wanted)) as is_void:
            if is_void:
                _start_job(pattern, wanted)
            job, shares = _load_job(pattern) or wanted, []
            if different := _differences(wanted, job):
                raise another_job_error(pattern, different)
            for job_rank in range(rank, job.ranks, wanted.ranks):
                try:
                    claim = folder.claim(pattern.in_job(_record_name(job_rank)))
                    shares.append(RankShare(pattern, job, job_rank, cleanup.enter_context(claim)))
                except Claimed:
                    raise DataError(
                        f"another process is writing {pattern} as rank {job_rank} of {job.ranks}. "
                        "Wait for it, or give each process its own rank or its own pattern."
                    ) from None
        for share in shares:
            share.load()
        present = pattern.present()
        for share in shares:
            share.check_shards(present)
            cleanup.callback(share.close)
        yield job, shares
        _count_if_finished(pattern, job, output)


def finished_with(pattern: Pattern, job: Description) -> list[str]:
    """Return the hash of the functions with which each rank finished, or none if any has not."""
    records = _finished_records(pattern, job)
    has_shards = any(record.shards for record in records)
    return [record.functions for record in records] if has_shards else []


def another_job_error(pattern: Pattern, cause: str) -> DataError:
    """Return the error for shards that belong to a job other than this call's."""
    return DataError(
        f"{pattern} is the output of another job: {cause}. Write to another name, or delete "
        "those shards to start again."
    )


def _foreign_file_error(pattern: Pattern, name: str) -> DataError:
    return another_job_error(pattern, f"this job did not write {name}")


def _differences(wanted: Description, job: Description) -> str:
    """Describe how the identities differ. A job from before order format 3 has no `ARRAY_DATA`."""
    unknown = ARRAY_DATA if job.order_format < 3 else None
    compared = {name: fact for name, fact in wanted.identity.items() if name != unknown}
    return differences(compared, job.identity, "there")


def _check_no_foreign_shards(pattern: Pattern) -> None:
    if (present := pattern.present()) and not pattern.folder.stat(pattern.in_job(written.JOB)):
        raise _foreign_file_error(pattern, min(present))


def _is_void(pattern: Pattern, wanted: Description) -> bool:
    """Whether there is no job to continue: none is stored, or it has no shards and no writer."""
    if (job := _load_job(pattern)) is None:
        return True
    if pattern.present():
        return False
    is_void = not pattern.folder.has_claims(pattern.job_folder, map(_record_name, range(job.ranks)))
    if pattern.folder.is_remote and not is_void:
        # The claims may be left from a kill, so they count only for another rank of this very job.
        is_other = bool(_differences(wanted, job))
        is_void = is_other or bool(_records_of_deleted_shards(pattern, job))
    # A rank may have published its shards since the first listing.
    return is_void and not pattern.present()


def _records_of_deleted_shards(pattern: Pattern, job: Description) -> list[str]:
    """Return the names of the records that list published shards, for a job that has none."""
    names, found = set(pattern.folder.names(pattern.job_folder)), []
    for rank in range(job.ranks):
        record = _load_record(pattern, rank) if _record_name(rank) in names else None
        if record and record.shards:
            is_pending = len(record.shards) == 1 and record.last_draft
            if not (is_pending and pattern.folder.stat(pattern.in_job(record.last_draft))):
                found.append(_record_name(rank))
    return found


def _start_job(pattern: Pattern, wanted: Description) -> None:
    """Store `wanted`, and delete what a void job has left."""
    folder, in_job = pattern.folder, pattern.in_job
    stored = _load_job(pattern)
    if stored == wanted:
        # Other ranks may be starting, and one that had no samples must still count as finished.
        # The records go last, as they show after a kill that there is more to delete.
        leftovers = [SCHEMA, written.COUNTS, *_records_of_deleted_shards(pattern, wanted)]
    else:
        # A writer that is still running needs this file and a draft to publish a shard.
        folder.delete(in_job(written.JOB))
        for name in folder.names(pattern.job_folder):
            if name.endswith((".claim", ".draft")):
                folder.delete(in_job(name))
        leftovers = [
            name for name in folder.names(pattern.job_folder) if not name.endswith(".lock")
        ]
    if present := pattern.present():  # it has just published one, so its job stays
        if stored is None:
            raise _foreign_file_error(pattern, min(present))
        leftovers, wanted = [], stored
    for name in leftovers:
        folder.delete(in_job(name))
    folder.replace(in_job(written.JOB), msgspec.json.encode(wanted))


def _count_if_finished(pattern: Pattern, job: Description, output: OutputFormat) -> None:
    """Write the job's count file, if every rank has finished."""
    if not (records := _finished_records(pattern, job)):
        return
    files: dict[str, counts.FileCount] = {}
    for rank, record in enumerate(records):
        files |= _shards_of(pattern, job, rank, record)
    files = dict(sorted(files.items()))
    content = counts.CountFile(counts.FORMAT, output.reader, output.reader_options, files).dumps()
    folder, name = pattern.folder, pattern.in_job(written.COUNTS)

    def is_outdated() -> bool:
        stored = folder.stat(name)
        is_current = stored and stored.size == len(content) and folder.read(name) == content
        return not is_current and _load_job(pattern) == job

    with folder.lock(pattern.in_job(written.JOB), is_outdated) as is_due:
        if is_due:
            folder.replace(name, content)


def _finished_records(pattern: Pattern, job: Description) -> list[_RankRecord]:
    """Return the record of each rank, or none if any rank has not finished."""
    records = []
    for rank in range(job.ranks):
        if not ((record := _load_record(pattern, rank)) and record.finished):
            return []
        records.append(record)
    return records


def _shards_of(
    pattern: Pattern, job: Description, rank: int, record: _RankRecord
) -> dict[str, counts.FileCount]:
    return {
        pattern.name(index * job.ranks + rank): count for index, count in enumerate(record.shards)
    }


def _record_name(rank: int) -> str:
    return f"rank-{rank}.json"


def _load_job(pattern: Pattern) -> Description | None:
    return _load(pattern, written.JOB, Description)


def _load_record(pattern: Pattern, rank: int) -> _RankRecord | None:
    return _load(pattern, _record_name(rank), _RankRecord)


def _load(pattern: Pattern, name: str, struct_type: type[T]) -> T | None:
    """Read one of the job's JSON files, or return None if it does not exist."""
    if (content := pattern.folder.read(pattern.in_job(name))) is None:
        return None
    path = pattern.folder.location(pattern.in_job(name))
    try:
        fields = json.loads(content)
        if fields["format"] == FORMAT:
            return msgspec.convert(fields, struct_type)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise DataError(
            f"{path} is damaged ({error}); delete its folder and the shards to start again"
        ) from None
    raise DataError(f"{path} has format {fields['format']!r}; upgrade shardpipes to continue")
