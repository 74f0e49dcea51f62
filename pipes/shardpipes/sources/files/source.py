"""The source over files of records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property, partial
from typing import Any

from shardpipes.core.block import Block
from shardpipes.core.places import in_files, part_of
from shardpipes.core.run import Run
from shardpipes.core.stage import Source
from shardpipes.core.traits import Behaviour, SourceTrait, Traits
from shardpipes.core.view import Arrangement, Pacing, View, source_lanes
from shardpipes.errors import StateError
from shardpipes.formats.files import RecordFiles
from shardpipes.formats.records import Records
from shardpipes.index import misreadings
from shardpipes.index.cached import CachedOffsets
from shardpipes.index.counts import Counts
from shardpipes.index.offsets import Offsets
from shardpipes.order.keys import span
from shardpipes.sources.files.forward import ForwardReader, Prefetcher, blockwise_view
from shardpipes.sources.files.requests import Request
from shardpipes.sources.files.seeking import SeekingReader
from shardpipes.storage.files import File
from shardpipes.storage.store import Store


class Access(Enum):
    """How record files are read. Each value gives another order, so checkpoints store the value."""

    INDEXED = "indexed"  # small, local and uncompressed: any record is cheap to read
    IN_RUNS = "indexed for runs"  # large or remote, with `index=`: read in runs of neighbours
    COUNTED = "counted"  # the counts are known, but files are read forward
    UNCOUNTED = "uncounted"  # nothing is known before a file is read


_TRAITS: dict[Access, Traits] = {
    Access.INDEXED: {Behaviour.KEEPS_COUNT},
    Access.IN_RUNS: {Behaviour.KEEPS_COUNT, SourceTrait.PREFERS_RUNS},
    Access.COUNTED: {Behaviour.KEEPS_COUNT, SourceTrait.FORWARD_ONLY},
    Access.UNCOUNTED: {SourceTrait.FORWARD_ONLY},
}


@dataclass(frozen=True, eq=False)
class Files(Source):
    """The source over record files. `UncountedFiles` extends it for files without counts."""

    data: RecordFiles
    access: Access
    known: Counts | Offsets | None = None  # from `counts=` or `index=`

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.data.format.reader

    def own_traits(self) -> Traits:
        reading = {SourceTrait.HAS_PARTS, SourceTrait.READS_FILES, SourceTrait.NAMES_FILES}
        return reading | _TRAITS[self.access]

    def records(self, run: Run) -> RecordFiles:
        """Return the files to scan in `run`. They report each scan to its watcher, if any."""
        self._check_resumable(run)
        return self.data.reporting(run.watcher.scanned) if run.watcher else self.data

    def _check_resumable(self, run: Run) -> None:
        if run.order_format < 3 and self._misread_by_release:
            raise StateError(self._misread_by_release)

    @cached_property
    def _misread_by_release(self) -> str | None:
        return misreadings.in_state(self.data)

    def arguments(self) -> dict[str, Any]:
        usual = {"encoding": "utf-8", "header": True, "quoting": True, "skip_lines": 0}
        options = self.data.format.options()
        return {name: value for name, value in options.items() if value != usual.get(name)}

    def outline(self) -> str:
        return f"{self.data.fingerprint}, {self.access.value}"

    def files_read(self, *, expanded: bool) -> tuple[Sequence[File], Store]:
        return self.data.files, self.data.store

    def file_names(self) -> Sequence[str]:
        return [file.name for file in self.data.files]

    def open_view(self, run: Run) -> View:
        view = self._forward_view(run) if self.access is Access.COUNTED else self._seeking_view(run)
        return in_files(view, self.record_place)

    def row_place(self, row: int) -> str:
        return self.record_place(*part_of(self.view(Run()), row))

    def record_place(self, file: int, number: int) -> str:
        """Name a record by its number in its file, for a message."""
        return f"record {number} of {self.data.files[file]}"

    @cached_property
    def _offsets(self) -> Offsets:
        """The records' byte offsets: from `index=`, or else from a scan whose result is cached."""
        if isinstance(self.known, Offsets):
            return self.known
        offsets = CachedOffsets.of(self.data)
        if self.known is not None:
            for file in (offsets.counts != self.known.counts).nonzero()[0].tolist():
                raise self.known.wrong_count(file, str(offsets.counts[file]))
        return offsets

    def _seeking_view(self, run: Run) -> View:
        self._check_resumable(run)
        index, data = self._offsets, self._offsets.data_by_ranges
        blockwise = data.remote or run.needs.runs
        take = partial(SeekingReader(data, index).take, blockwise=blockwise)
        if self.access is Access.IN_RUNS or run.needs.runs:
            view = blockwise_view(run, take, index.counts, index.record_bytes)
            return view if blockwise else replace(view, pacing=Pacing())
        lanes = source_lanes(run, index.counts.size, forward_only=False)
        return View(
            int(index.counts.sum()), take, arrangement=Arrangement(index.counts, lanes=lanes)
        )

    @cached_property
    def _counts(self) -> Counts | Offsets:
        """The given counts. A file that they call empty is never read, so it is checked here."""
        assert self.known is not None
        for file in (self.known.counts == 0).nonzero()[0].tolist():
            if next(self.data.scan(file), None) is not None:
                raise self.known.wrong_count(file, "some")
        return self.known

    def _forward_view(self, run: Run) -> View:
        items = partial(Request.parsed, parse=self.data.parse_block)
        known = self._counts
        take = partial(ForwardReader(_WholeFiles(self.records(run), known)).take, items=items)
        return blockwise_view(run, take, known.counts, known.record_bytes)


def file_prefetcher(data: RecordFiles) -> Prefetcher | None:
    """Return a prefetcher that downloads whole files, or None if all are local."""
    return Prefetcher(data.store, lambda file: [data.files[file]]) if data.remote else None


class _WholeFiles:
    """The files as a `ForwardReader`'s parts. It raises if a file differs from its count."""

    def __init__(self, data: RecordFiles, known: Counts | Offsets) -> None:
        self._data, self._known = data, known
        self.sizes, self.prefetcher = known.counts, file_prefetcher(data)

    def blocks(self, part: int, wanted: int) -> Iterator[tuple[int, Block]]:
        first, offset = self._known.seek(part, wanted)
        chunks, claimed = self._data.scan(part, offset), self.sizes[part]
        for chunk in chunks:
            stop = first + chunk.starts.size
            rest = sum(later.starts.size for later in chunks) if stop >= claimed else None
            if rest is not None and stop + rest != claimed:
                raise self._known.wrong_count(part, str(stop + rest))
            yield first, Records.of(chunk.data, chunk.starts, chunk.ends, part, span(first, stop))
            first = stop
        raise self._known.wrong_count(part, str(first))
