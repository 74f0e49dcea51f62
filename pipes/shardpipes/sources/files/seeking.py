"""The reader for files whose records' offsets are known."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np

from shardpipes.formats.files import RecordFiles
from shardpipes.formats.records import Records
from shardpipes.formats.tar import FILE_KEY, Tar
from shardpipes.index.members import Members
from shardpipes.index.offsets import Offsets
from shardpipes.index.packs import Rows
from shardpipes.order.keys import Positions, ints, span
from shardpipes.order.routing import edges_of, segment_of
from shardpipes.sources.files.descriptors import Descriptors, KeptFiles
from shardpipes.sources.files.requests import BlockWithStart, Request, Requests
from shardpipes.storage.daemon_pool import DaemonPool

# The bytes that are read at a time, and the overhead that is counted for each record's object.
_BYTES_AT_ONCE, _OBJECT_BYTES = 4 << 20, 100
_MOST_REQUESTS_AHEAD = 16
_MOST_RANGE_BYTES = 2 << 20
# How many bytes are worth reading to save a request, and how many requests run at once.
_LOCAL_GAP, _LOCAL_THREADS = 4 << 10, 8
_REMOTE_GAP, _REMOTE_THREADS = 16 << 10, 64

# Turns the byte ranges that were read into samples.
_Parse = Callable[[Iterable[bytes]], Iterable[Any]]


class SeekingReader:
    """Reads records at their byte offsets.

    With `blockwise`, it merges the waiting requests into ranges of neighbouring records, and
    fetches those in threads. Without, it reads each request by itself, record by record.
    """

    def __init__(self, data: RecordFiles, index: Offsets) -> None:
        self._data, self._index, self._edges = data, index, edges_of(index.counts)
        self._record_bytes = max(index.record_bytes // max(int(self._edges[-1]), 1), 1)
        self._requests = Requests()
        self._in_flight: deque[Future[list[BlockWithStart]]] = deque()

    def take(self, positions: Positions, *, blockwise: bool) -> Iterator[Any]:
        if blockwise:
            return self._requests.add(positions, self._from_ranges)
        return chain.from_iterable(self._one_by_one(positions))

    def _one_by_one(self, positions: Positions) -> Iterator[Iterable[Any]]:
        """Read a request a few MiB at a time.

        Records are copied out before any is delivered, as a file may be truncated between batches.
        """
        all_files = segment_of(self._edges, positions)
        all_numbers = positions - self._edges[all_files]
        all_rows = self._index.rows(all_files, all_numbers)
        all_members = self._index.members(all_files, all_numbers, all_rows)
        with closing(KeptFiles()) as kept:
            read = self._from_maps if self._index.maps.allowed else partial(self._by_pread, kept)
            for group in _slices(np.cumsum(all_rows["size"] + _OBJECT_BYTES, dtype=np.int64)):
                files, numbers, rows = all_files[group], all_numbers[group], all_rows[group]
                if all_members is None:
                    parse = partial(self._parsed, files, numbers, rows)
                    yield from read(files, rows["start"], rows["size"], parse)
                else:
                    members = all_members.between(group.start, group.stop)
                    starts = rows["start"][members.samples] + members.starts
                    parse = partial(self._filled, files, members)
                    yield from read(files[members.samples], starts, members.sizes, parse)

    def _parsed(
        self, files: Positions, numbers: Positions, rows: Rows, records: Iterable[bytes]
    ) -> Iterable[Any]:
        return self._data.parse(self._index.verified(records, files, numbers, rows), files, numbers)

    def _filled(
        self, files: Positions, members: Members, contents: Iterable[bytes]
    ) -> Iterable[Any]:
        """Return the tar samples whose members have these contents, as `Tar.parse` would."""
        samples = members.filled(list(contents))
        if cast(Tar, self._data.format).names_file:
            for sample, file in zip(samples, files.tolist(), strict=True):
                sample[FILE_KEY] = self._data.files[file]
        return samples

    def _from_maps(
        self, files: Positions, starts: Positions, sizes: Positions, parse: _Parse
    ) -> Iterator[Iterable[Any]]:
        """Read byte ranges from memory maps of the files, and yield what `parse` makes of them."""
        maps = {}
        for file in np.flatnonzero(np.bincount(files)).tolist():
            self._data.check_unchanged(file)
            maps[file] = self._index.maps.of(self._index.stored(file).url)
        spans = zip(ints(files), ints(starts), ints(starts + sizes), strict=True)
        yield parse([maps[file][start:stop] for file, start, stop in spans])

    def _by_pread(
        self, kept: KeptFiles, files: Positions, starts: Positions, sizes: Positions, parse: _Parse
    ) -> Iterator[Iterable[Any]]:
        """Do the same with `os.pread`. A parse error is raised after the items before it.

        Each record is parsed at once, so that the next reuses its memory while that is cached.
        """
        items: list[Any] = []
        failure = None
        with Descriptors(self._data.files, self._index.stored, kept) as opened:
            descriptors = map(opened.__getitem__, ints(files))
            try:
                items += parse(map(os.pread, descriptors, ints(sizes), ints(starts)))
            except Exception as error:
                failure = error
        yield items
        if failure is not None:
            raise failure

    def _from_ranges(self, request: Request) -> Iterator[Any]:
        """Wait for the records of `request`, and start to fetch those of the next requests."""
        while request.missing.size:
            futures = self._in_flight or self._start_fetches([request])
            self._in_flight = deque()
            results = (futures.popleft().result() for _ in range(len(futures)))
            self._requests.hand_out(chain.from_iterable(results), request)
        if not self._in_flight:
            # A shuffle requests 1.75 blocks ahead. So the blocks that the first quarter of the
            # requests touch have been requested in full, and their runs are complete.
            waiting = self._requests.waiting
            self._in_flight = self._start_fetches(
                waiting[: min(len(waiting) // 4, _MOST_REQUESTS_AHEAD)]
            )
        return request.parsed(self._data.parse_block)

    def _start_fetches(self, requests: list[Request]) -> deque[Future[list[BlockWithStart]]]:
        """Start the fetches that `requests` need.

        The missing records of all waiting requests are merged into ranges. A range is fetched whole
        if `requests` need any record in it.
        """
        due = [request.missing for request in requests if request.missing.size]
        if not due:
            return deque()
        remote = self._data.remote
        wanted = np.sort(np.concatenate([request.missing for request in self._requests.waiting]))
        gap = (_REMOTE_GAP if remote else _LOCAL_GAP) // self._record_bytes + 1
        most = _MOST_RANGE_BYTES // self._record_bytes + 1
        files = segment_of(self._edges, wanted)
        apart = (np.diff(wanted) > gap) | (np.diff(files) > 0) | (np.diff(wanted // most) > 0)
        firsts = np.append(0, np.flatnonzero(apart) + 1)
        lasts = np.append(firsts[1:], wanted.size) - 1
        chosen = np.unique(segment_of(wanted[firsts], np.concatenate(due)))
        ranges = np.stack((files[firsts], wanted[firsts], wanted[lasts] + 1), axis=1)[chosen]
        first_of_file = np.diff(ranges[:, 0], prepend=-1) > 0
        fetch = partial(_fetch_range, self._data, self._index, self._edges)
        pool = DaemonPool(_REMOTE_THREADS if remote else _LOCAL_THREADS)
        futures = deque(
            map(partial(pool.submit, fetch), *ranges.T.tolist(), first_of_file.tolist())
        )
        pool.close()
        weakref.finalize(futures, pool.abandon)
        return futures


def _slices(ends: Positions) -> Iterator[slice]:
    """Cut a list of records into slices of a few MiB, given the byte at which each record ends."""
    numbers = ends // _BYTES_AT_ONCE
    cuts = ((numbers[1:] != numbers[:-1]).nonzero()[0] + 1).tolist()
    return map(slice, [0, *cuts], [*cuts, ends.size] if ends.size else [])


def _fetch_range(
    data: RecordFiles,
    index: Offsets,
    edges: Positions,
    file: int,
    start: int,
    stop: int,
    first_of_file: bool,
) -> list[BlockWithStart]:
    """Fetch and verify the records from position `start` to `stop`, which are all in `file`.

    Ranges are planned by the mean size of a record, so one may need several fetches.
    """
    numbers = span(start, stop) - edges[file]
    all_rows, blocks = index.consecutive_rows(file, numbers), list[BlockWithStart]()
    for group in _slices(all_rows["start"] + all_rows["size"] - all_rows["start"][0]):
        rows = all_rows[group]
        starts = rows["start"] - rows["start"][0]
        ends, first = starts + rows["size"], int(rows["start"][0])
        content = data.store.fetch(index.stored(file), first, first + int(ends[-1]))
        data.check_unchanged(file)
        records = Records.of(content, starts, ends, file, numbers[group])
        index.verified(records.contents(), records.files, records.numbers, rows)
        blocks.append((start + group.start, records.held()))
    if first_of_file:
        # Load the layout in this thread, as it may need a download, and only once for each file.
        data.layout(file)
    return blocks
