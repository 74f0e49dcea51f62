"""What a job keeps beside its shards, so that a rerun goes on where it was (see docs/writing.md).

A job keeps the ranks and workers that it began on. Each of those ranks has a share, with a lane
for each worker. Only the process that holds a share's lock changes its record or names its shards.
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

Witness = tuple[int, str]  # the number and the hash of a sample near the end of a lane's shards


class Description(msgspec.Struct):
    format: int
    identity: dict[str, Any]
    ranks: int
    workers: int


class Lane(msgspec.Struct, frozen=True, omit_defaults=True):
    """A lane as of its last published shard."""

    shards: int = 0
    samples: int = 0
    place: str = ""  # a sealed `Mark`
    first: list[str] = []  # hashes of its first samples
    ended: bool = False
    witness: Witness | None = None


class _Record(msgspec.Struct):
    format: int
    lanes: list[Lane]
    shards: list[counts.FileCount] = []
    last_draft: str = ""
    finished: bool = False


class Share:
    """The work of one of the job's ranks. Its k-th shard has the number `k * ranks + rank`."""

    def __init__(self, pattern: Pattern, job: Description, rank: int) -> None:
        self._pattern, self._ranks, self.rank = pattern, job.ranks, rank
        self.path = _record_path(pattern, rank)
        self._blank = _Record(FORMAT, [Lane()] * job.workers)
        self._record = _load(self.path, _Record) or self._blank

    @property
    def lanes(self) -> list[Lane]:
        return self._record.lanes

    @property
    def finished(self) -> bool:
        return self._record.finished

    @property
    def shards(self) -> dict[str, counts.FileCount]:
        return {self._name(at): count for at, count in enumerate(self._record.shards)}

    def take_up(self, present: dict[str, int]) -> None:
        """Refuse a folder that holds anything but this share's shards under its numbers."""
        self.tidy()
        shards = self.shards
        for name, number in present.items():
            if number % self._ranks == self.rank and name not in shards:
                raise _foreign(self._pattern, name)
        for name, count in shards.items():
            path = self._pattern.folder / name
            if not (path.is_file() and written.is_as_written(_listed(path), count)):
                raise DataError(
                    f"sp.write made {path}, which is now missing or changed. Put it back, or "
                    "delete all the shards to start again."
                )
        if not shards:  # there is then no sample by which to notice another pipe
            self._record = self._blank

    def publish(self, worker: int, draft: Draft, lane: Lane) -> None:
        """The record comes first. If a kill follows, `tidy` finds the draft that it names."""
        record = self._record
        if (target := self._pattern.folder / self._name(len(record.shards))).exists():
            raise _foreign(self._pattern, target.name)
        if not record.shards:
            (self._pattern.job_folder / written.COUNTS).unlink(missing_ok=True)
        lanes = [lane if at == worker else one for at, one in enumerate(record.lanes)]
        self._save(_Record(FORMAT, lanes, [*record.shards, draft.counted], draft.name))
        (self._pattern.job_folder / draft.name).rename(target)

    def end_lane(self, worker: int) -> None:
        self.lanes[worker] = msgspec.structs.replace(self.lanes[worker], ended=True)

    def finish(self) -> None:
        if not self.finished:
            self._save(msgspec.structs.replace(self._record, last_draft="", finished=True))

    def tidy(self) -> None:
        """Publish the draft that the stored record has counted, and delete the others."""
        record = _load(self.path, _Record) or self._blank
        for path in drafts_of(self._pattern.job_folder, self.rank):
            if path.name == record.last_draft:
                path.rename(self._pattern.folder / self._name(len(record.shards) - 1))
            else:
                path.unlink(missing_ok=True)

    def _name(self, at: int) -> str:
        return self._pattern.name(at * self._ranks + self.rank)

    def _save(self, record: _Record) -> None:
        _replace(self.path, msgspec.json.encode(record))
        self._record = record


@contextmanager
def joined(
    pattern: Pattern, wanted: Description, rank: int, output: OutputFormat
) -> Iterator[tuple[Description, list[Share]]]:
    """The job in the folder, or else a new one, and those of its shares that fall to `rank`."""
    pattern.folder.mkdir(parents=True, exist_ok=True)
    path = pattern.job_folder / written.JOB
    if (present := pattern.present()) and not path.exists():
        raise _foreign(pattern, min(present))
    pattern.job_folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        with lock_for(path):
            job = _described(pattern, wanted)
            ranks = range(rank, job.ranks, wanted.ranks)
            for one in ranks:
                try:
                    held.enter_context(lock_for(_record_path(pattern, one), wait=False))
                except Timeout:
                    raise DataError(
                        f"another process is writing {pattern} as rank {one} of {job.ranks}. Wait "
                        "for it, or give each process its own rank or its own pattern."
                    ) from None
        shares, present = [Share(pattern, job, one) for one in ranks], pattern.present()
        for share in shares:
            share.take_up(present)
            held.callback(share.tidy)
        yield job, shares
        with lock_for(path):
            _count_if_finished(pattern, job, output)


def another_job(pattern: Pattern, cause: str) -> DataError:
    return DataError(
        f"{pattern} is the output of another job: {cause}. Write to another name, or delete "
        "those shards to start again."
    )


def _foreign(pattern: Pattern, name: str) -> DataError:
    return another_job(pattern, f"this one did not write {name}")


def _described(pattern: Pattern, wanted: Description) -> Description:
    path = pattern.job_folder / written.JOB
    job = _load(path, Description)
    if job is not None and not pattern.present() and _is_idle(pattern, job):
        # Nothing is left of it. A rank that had no samples must still count as finished.
        shares = [Share(pattern, job, rank) for rank in range(job.ranks)]
        kept = {share.path for share in shares if job == wanted and not share.shards}
        for left in set(pattern.job_folder.iterdir()) - kept - {path}:
            if left.suffix != ".lock":
                left.unlink(missing_ok=True)
        job = None
    if job is None:
        _replace(path, msgspec.json.encode(job := wanted))
    if different := differences(wanted.identity, job.identity, "there"):
        raise another_job(pattern, different)
    return job


def _is_idle(pattern: Pattern, job: Description) -> bool:
    try:
        for rank in range(job.ranks):
            with lock_for(_record_path(pattern, rank), wait=False):
                pass
    except Timeout:
        return False
    # A rank may have published its shards and left since the caller looked.
    return not pattern.present()


def _count_if_finished(pattern: Pattern, job: Description, output: OutputFormat) -> None:
    files: dict[str, counts.FileCount] = {}
    for rank in range(job.ranks):
        if not (share := Share(pattern, job, rank)).finished:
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
    store(partial := partial_for(path), content)
    partial.replace(path)


def _load(path: Path, kind: type[T]) -> T | None:
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] == FORMAT:
            return msgspec.convert(fields, kind)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise DataError(
            f"{path} is damaged ({error}); delete its folder and the shards to start again"
        ) from None
    raise DataError(f"{path} has format {fields['format']!r}; upgrade shardpipes to go on with it")
