"""Reading one worker's share of uncounted files from start to end, a block at a time."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from shardpipes.core.cursor import State, unpack
from shardpipes.formats.base import Chunk
from shardpipes.formats.files import RECORD_OVERHEAD, RecordFiles
from shardpipes.formats.records import Records
from shardpipes.order.file_shares import FileSlice
from shardpipes.order.keys import Positions, span
from shardpipes.sources.files.source import file_prefetcher

UNLIMITED = 1 << 60


class ShareReader:
    """Reads the records of a list of file slices in order, and can resume from `position()`."""

    def __init__(
        self, data: RecordFiles, shares: list[FileSlice], position: State, block_bytes: int
    ) -> None:
        self._data, self._shares, self.block_bytes = data, shares, block_bytes
        self._edges = [0, *accumulate(share.size for share in shares)]
        # The index of the current slice; the byte offset and the number of the first record of the
        # current chunk; and the number of the next record to read.
        saved: list[int] = unpack(position, file=0, offset=0, first=0, next=0)
        self.share, self._offset, self._first, self._next = saved
        self._chunks: Iterator[Chunk] | None = None
        self._chunk: Chunk | None = None
        self._prefetcher = file_prefetcher(data)
        if self._prefetcher is not None:
            self._prefetcher.expect([share.file for share in shares[self.share :]])

    def position(self) -> State:
        return {
            "file": self.share,
            "offset": self._offset,
            "first": self._first,
            "next": self._next,
        }

    def stored_bytes(self, start: int, stop: int | None) -> int:
        """Return the size on disk of the slices from `start` to `stop`, or to the end."""
        return self._edges[-1 if stop is None else stop] - self._edges[start]

    def at_end(self) -> bool:
        while not (unread := self._unread().size) and self._load(one_file=False):
            pass
        return not unread

    def read(self, most: int, budget: int, *, one_file: bool = False) -> Records:
        """Read up to `most` records, stopping with the one that uses up `budget` bytes.

        With `one_file`, also stop at the end of a file.
        """
        blocks: list[Records] = []
        while most > 0 and budget > 0:
            chosen = self._unread()[:most]
            if self._chunk is None or not chosen.size:
                if not self._load(one_file=one_file and bool(blocks)):
                    break
                continue
            costs = np.cumsum(
                self._chunk.ends[chosen] - self._chunk.starts[chosen] + RECORD_OVERHEAD
            )
            chosen = chosen[: np.searchsorted(costs, min(budget, UNLIMITED)) + 1]
            starts, ends = self._chunk.starts[chosen], self._chunk.ends[chosen]
            origin = self._shares[self.share].file, chosen + self._first
            blocks.append(Records.of(self._chunk.data, starts, ends, *origin).held())
            self._next = self._first + int(chosen[-1]) + 1
            most, budget = most - chosen.size, budget - int(costs[chosen.size - 1])
        return Records.joined(blocks)

    def _unread(self) -> Positions:
        """Return the indices of this worker's unread records in the current chunk."""
        if self._chunk is None:
            return span(0, 0)
        start, stop = max(self._next, self._first), self._first + self._chunk.starts.size
        return self._shares[self.share].numbers(start, stop) - self._first

    def _load(self, *, one_file: bool) -> bool:
        """Move to the next chunk or file. Return False at the end, or at a file's if `one_file`."""
        if self.share == len(self._shares):
            return False
        if self._chunks is None:
            file = self._shares[self.share].file
            if self._prefetcher is not None:
                self._prefetcher.opening(file)
            self._chunks = self._data.scan(file, self._offset)
        passed = 0 if self._chunk is None else self._chunk.starts.size
        self._chunk = next(self._chunks, None)
        if self._chunk is not None:
            self._first += passed
            self._offset = self._chunk.offset + int(self._chunk.starts[0])
            return True
        self.share, self._offset, self._first, self._next = self.share + 1, 0, 0, 0
        self._chunks = None
        return not one_file
