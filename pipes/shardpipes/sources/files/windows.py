"""The reader for windows of tokens.

It uses no memory maps, as a mapped file that is truncated kills the process with SIGBUS.
"""

import os
import weakref
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipes.formats.files import changed_error
from shardpipes.formats.tokens import DocumentStarts
from shardpipes.formats.zeroed_tokens import EndCheck
from shardpipes.order.keys import Positions, span
from shardpipes.order.routing import edges_of, segment_of
from shardpipes.sources.files.descriptors import Descriptors
from shardpipes.sources.files.token_files import REMOTE_THREADS, TokenFiles
from shardpipes.storage.daemon_pool import DaemonPool

# Windows are read in groups. The first is small, so that it arrives soon, and each later group is
# twice as large, up to a limit in bytes.
_FIRST_WINDOWS = 16
_MOST_LOCAL_BYTES, _MOST_REMOTE_BYTES = 1 << 20, 4 << 20
_REMOTE_GAP = 16 << 10  # the bytes that are worth fetching to save a request
_MOST_RANGE_BYTES = 1 << 20


class Windows(NamedTuple):
    """Some windows of tokens, one in each row of the arrays."""

    tokens: NDArray[Any]  # as they are stored
    marks: DocumentStarts | None  # where documents start


class _Segments(NamedTuple):
    """The token ranges that make up some windows, in order. A window has one per file it spans."""

    files: Positions
    firsts: Positions  # the index of the range's first token in its file
    sizes: Positions


class WindowReader:
    """Reads windows of `length` tokens, which start every `step` tokens, by their numbers.

    With `marked`, it also reads where documents start.
    """

    def __init__(self, data: TokenFiles, length: int, step: int, marked: bool) -> None:
        self._data, self._length, self._step, self._marked = data, length, step, marked
        self._files = [part.file for part in data.parts]
        self._edges = edges_of(np.array([part.tokens for part in data.parts]))
        self._offsets = np.array([part.offset for part in data.parts])
        self._remote = any(file.remote for file in self._files)
        self._check_end = EndCheck(data.parts, data.store.fetch, length, positions=False)
        most_bytes = _MOST_REMOTE_BYTES if self._remote else _MOST_LOCAL_BYTES
        self._most = max(most_bytes // (length * data.dtype.itemsize), 1)
        self._at_once = min(_FIRST_WINDOWS, self._most)

    def batches(self, windows: Positions, edges: Positions) -> Iterator[Windows]:
        """Yield the windows with these numbers, as one batch between each pair of `edges`."""
        groups = ((windows[cuts[0] : cuts[-1]], cuts - cuts[0]) for cuts in self._groups(edges))
        for (tokens, marks), cuts in (self._fetched if self._remote else self._read)(groups):
            for start, stop in pairwise(cuts.tolist()):
                yield Windows(tokens[start:stop], None if marks is None else marks[start:stop])

    def _groups(self, edges: Positions) -> Iterator[Positions]:
        """The edges of the batches that are read together."""
        while edges.size > 1:
            count = max(int(edges.searchsorted(edges[0] + self._at_once, "right")) - 1, 1)
            self._at_once = min(2 * self._at_once, self._most)
            yield edges[: count + 1]
            edges = edges[count:]

    def _segments(self, windows: Positions) -> _Segments:
        starts = windows * self._step
        first, last = (
            segment_of(self._edges, tokens) for tokens in (starts, starts + self._length - 1)
        )
        counts = last - first + 1
        files = (first - edges_of(counts)[:-1]).repeat(counts) + span(0, int(counts.sum()))
        starts, edges = starts.repeat(counts), self._edges[files]
        lows = np.maximum(starts, edges)
        sizes = np.minimum(starts + self._length, self._edges[files + 1]) - lows
        nonempty = sizes > 0
        return _Segments(files[nonempty], (lows - edges)[nonempty], sizes[nonempty])

    def _allocate(self, count: int) -> Windows:
        shape = count, self._length
        marks = np.empty(shape, np.bool_) if self._marked else None
        return Windows(np.empty(shape, self._data.dtype), marks)

    def _marks(self, file: int, first: int, stop: int) -> DocumentStarts:
        boundaries = self._data.parts[file].boundaries
        assert boundaries is not None
        return boundaries.marks(self._data.store.fetch, first, stop)

    def _read(
        self, groups: Iterator[tuple[Positions, Positions]]
    ) -> Iterator[tuple[Windows, Positions]]:
        """Read each group from local files, straight into its array."""
        read_into: Callable[..., int] = getattr(os, "preadv", _seek_and_read)
        for windows, cuts in groups:
            into, (files, firsts, sizes) = self._allocate(windows.size), self._segments(windows)
            size, token_edges = into.tokens.itemsize, edges_of(sizes)
            memory = into.tokens.reshape(-1).view(np.uint8).data
            edges = (token_edges * size).tolist()
            targets = zip(map(memory.__getitem__, map(slice, edges, edges[1:])))
            offsets = (self._offsets[files] + firsts * size).tolist()
            with Descriptors(self._files, self._files.__getitem__) as opened:
                descriptors = map(opened.__getitem__, files.tolist())
                bytes_read = list(map(read_into, descriptors, targets, offsets))
            for short in np.flatnonzero(bytes_read != sizes * size):
                raise changed_error(self._files[files[short]])
            for file in set(files[into.tokens.reshape(-1)[token_edges[1:] - 1] == 0].tolist()):
                self._check_end(file)
            if into.marks is not None:
                spans = files.tolist(), firsts.tolist(), (firsts + sizes).tolist()
                np.concatenate(list(map(self._marks, *spans)), out=into.marks.reshape(-1))
            yield into, cuts

    def _fetched(
        self, groups: Iterator[tuple[Positions, Positions]]
    ) -> Iterator[tuple[Windows, Positions]]:
        """Download each group while the group before it is being used."""
        waiting: list[Callable[[], tuple[Windows, Positions]]] = []
        for windows, cuts in groups:
            waiting.append(self._start_fetch(windows, cuts))
            if len(waiting) > 1:
                yield waiting.pop(0)()
        while waiting:
            yield waiting.pop(0)()

    def _start_fetch(
        self, windows: Positions, cuts: Positions
    ) -> Callable[[], tuple[Windows, Positions]]:
        """Start to download a group, and return a function that waits for it."""
        into, segments = self._allocate(windows.size), self._segments(windows)
        size = into.tokens.itemsize
        table = np.stack((*segments, edges_of(segments.sizes)[:-1]), axis=1)
        table = table[np.lexsort((segments.firsts, segments.files))]
        files, starts, stops = table[:, 0], table[:, 1] * size, table[:, 1:3].sum(axis=1) * size
        apart = (np.diff(files) > 0) | (starts[1:] - stops[:-1] > _REMOTE_GAP)
        apart |= np.diff(starts // _MOST_RANGE_BYTES) > 0
        pool = DaemonPool(REMOTE_THREADS)
        ranges = np.split(table, np.flatnonzero(apart) + 1)
        futures = [
            pool.submit(self._fill, into, segments_of_range.tolist())
            for segments_of_range in ranges
        ]
        pool.close()

        def arrived() -> tuple[Windows, Positions]:
            for future in futures:
                future.result()
            return into, cuts

        weakref.finalize(arrived, pool.abandon)
        return arrived

    def _fill(self, into: Windows, segments: list[list[int]]) -> None:
        """Fetch neighbouring segments of one file in one request, and copy them into the windows.

        Each segment is [file, first token, number of tokens, offset in `into`].
        """
        file, low, _, _ = segments[0]
        part, high = self._data.parts[file], max(first + size for _, first, size, _ in segments)
        start, stop = (part.offset + token * part.dtype.itemsize for token in (low, high))
        tokens = np.frombuffer(self._data.store.fetch(part.file, start, stop), part.dtype)
        columns = [(into.tokens, tokens)]
        if into.marks is not None:
            columns.append((into.marks, self._marks(file, low, high)))
        # Zeros in place of the file's end also reach the end of any range that they touch.
        if not tokens[-1]:
            self._check_end(file)
        for target, fetched in columns:
            for _, first, size, offset in segments:
                target.reshape(-1)[offset : offset + size] = fetched[first - low :][:size]


def _seek_and_read(descriptor: int, targets: tuple[memoryview], offset: int) -> int:
    """Do what `os.preadv` does, which Windows lacks, on a descriptor that no other thread uses."""
    with open(descriptor, "rb", buffering=0, closefd=False) as stream:
        stream.seek(offset)
        return stream.readinto(*targets)
