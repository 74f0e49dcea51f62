"""The reader for parts that can only be read forward, such as compressed files and row groups.

While it scans a part for one request, it keeps the records that later requests have asked for.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import numpy as np

from shardpipes.core.block import Block
from shardpipes.core.run import Run
from shardpipes.core.view import (
    DEFAULT_BLOCK_SIZE,
    REQUEST_SIZE,
    Arrangement,
    Pacing,
    Take,
    View,
    source_lanes,
)
from shardpipes.formats.files import BLOCK_BYTES, RECORD_OVERHEAD
from shardpipes.order.keys import Positions
from shardpipes.order.routing import edges_of, segment_of
from shardpipes.sources.files.requests import BlockWithStart, Request, Requests
from shardpipes.storage.store import Store

_MOST_OPEN_PARTS = 64
# The most bytes that are kept of the last blocks of parts that were read to their end.
_BYTES_OF_ENDED_PARTS = 8 << 20
# The most bytes of open parts' blocks that `memory_limit` does not count while a request is read.
_UNCOUNTED_BYTES = 16 << 20
_FILES_AHEAD = 4


def blockwise_view(
    run: Run, take: Take, sizes: Positions, data_bytes: int, least_block: int = 1
) -> View:
    """Return a source's view that is requested ahead, with a shuffle block bounded in bytes.

    The block has `least_block` records in any case, unless the loader's `lanes=` bounds it.
    """
    length = int(sizes.sum())
    per_record = data_bytes // max(length, 1) + RECORD_OVERHEAD
    block_size = min((run.lane_bytes or BLOCK_BYTES) // per_record, DEFAULT_BLOCK_SIZE)
    block_size = max(block_size, 1 if run.lane_bytes else least_block, 1)
    lanes = source_lanes(run, sizes.size, forward_only=True)
    return View(
        length,
        take,
        arrangement=Arrangement(sizes, lanes=lanes, block_size=block_size),
        pacing=Pacing(max(block_size // 2, 1), max(min(block_size // 16, REQUEST_SIZE), 1)),
    )


class Prefetcher:
    """Downloads the next few remote parts while one is being read.

    `needs(part)` returns the files or byte ranges that a part needs.
    """

    def __init__(
        self, store: Store, needs: Callable[[int], Sequence[Any]], ahead: int = _FILES_AHEAD
    ) -> None:
        self._store, self._needs, self._ahead = store, needs, ahead
        self._known: set[int] = set()
        self._expected: dict[int, None] = {}
        self._opened = 0

    def expect(self, parts: list[int]) -> None:
        """Note that these parts will be read, in this order."""
        new = [part for part in parts if part not in self._known]
        self._known.update(new)
        self._expected.update(dict.fromkeys(new))

    def opening(self, part: int) -> None:
        """Note that `part` is about to be read, and start to download the parts after it."""
        self._expected.pop(part, None)
        if self._opened % (self._ahead // _FILES_AHEAD) == 0:
            ahead = islice(self._expected, self._ahead)
            downloads = (download for later in ahead for download in self._needs(later))
            self._store.prefetch(dict.fromkeys(downloads))
        self._opened += 1


class Parts(Protocol):
    """The data that a `ForwardReader` reads."""

    sizes: Positions  # the number of records in each part
    prefetcher: Prefetcher | None  # None if all parts are local

    def blocks(self, part: int, wanted: int) -> Iterator[tuple[int, Block]]:
        """Yield `(number of its first record, block)` for each block of a part.

        The blocks start at record `wanted` or earlier, and continue to the end of the part.
        """


@dataclass(eq=False)
class _OpenPart:
    """A part that is being scanned, and its current block."""

    rest: Iterator[tuple[int, Block]] | None  # the later blocks; None if this is the last
    first: int  # the number of the block's first record in the part
    block: Block
    unclaimed: int  # how many of the block's records no request has taken
    held: bool = False  # whether the block counts against `memory_limit` yet

    def hold(self) -> None:
        """Count the block against `memory_limit`, or move it to disk."""
        if not self.held:
            self.block, self.held = self.block.held(), True


class ForwardReader:
    """Serves requests for any positions. A part is scanned again if a request goes back in it."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._edges = parts, edges_of(parts.sizes)
        self._requests = Requests(self._edges)
        self._open: dict[int, _OpenPart] = {}

    def take(
        self, positions: Positions, items: Callable[[Request], Iterator[Any]]
    ) -> Iterator[Any]:
        """Register a request. On the first `next`, read its records and yield `items(request)`."""

        def serve(request: Request) -> Iterator[Any]:
            if request.missing.size:
                self._keep_open(self._requests.hand_out(self._blocks_for(request.missing), request))
            return items(request)

        prefetcher = self._parts.prefetcher
        return self._requests.add(positions, serve, prefetcher.expect if prefetcher else None)

    def _blocks_for(self, missing: Positions) -> Iterator[BlockWithStart]:
        """Scan the parts that hold these ascending positions, and yield the blocks on the way."""
        parts, firsts = np.unique(segment_of(self._edges, missing), return_index=True)
        edges, lasts = self._edges[parts], np.append(firsts[1:], missing.size) - 1
        bounds = np.stack((missing[firsts], missing[lasts], self._requests.earliest(edges))) - edges
        recent: deque[tuple[int, int]] = deque()  # the parts just read, and their blocks' bytes
        recent_bytes = 0
        for part, edge, (low, high, earliest) in zip(
            parts.tolist(), edges.tolist(), bounds.T.tolist(), strict=True
        ):
            current = self._open.pop(part, None)
            if current is None or current.first > low:
                if self._parts.prefetcher is not None:
                    self._parts.prefetcher.opening(part)
                current = self._next_block(part, self._parts.blocks(part, earliest))
            if len(self._open) >= _MOST_OPEN_PARTS and current.rest is not None:
                # It can't stay open, so read on for the later requests, which would start it anew.
                high = max(high, self._requests.latest(edge, int(self._edges[part + 1])) - edge)
            yield edge + current.first, current.block
            while current.rest is not None and current.first + len(current.block) <= high:
                current = self._next_block(part, current.rest)
                yield edge + current.first, current.block
            self._open[part] = current
            if len(self._open) > _MOST_OPEN_PARTS:
                ended = (number for number, opened in self._open.items() if opened.rest is None)
                del self._open[next(ended, next(iter(self._open)))]
            recent.append((part, size := current.block.nbytes))
            recent_bytes += size
            while recent_bytes > _UNCOUNTED_BYTES and len(recent) > 1:
                oldest, size = recent.popleft()
                recent_bytes -= size
                self._set_aside(oldest)

    def _set_aside(self, part: int) -> None:
        """Drop a part that was read to its end, or else count its block against `memory_limit`."""
        if (current := self._open.get(part)) is not None:
            if current.rest is None:
                del self._open[part]
            else:
                current.hold()

    def _next_block(self, part: int, rest: Iterator[tuple[int, Block]]) -> _OpenPart:
        first, block = next(rest)
        ended = first + len(block) >= self._parts.sizes[part]
        return _OpenPart(None if ended else rest, first, block, len(block))

    def _keep_open(self, taken: dict[int, int]) -> None:
        """Keep each part's current block for future requests. Drop parts that are used up."""
        room = _BYTES_OF_ENDED_PARTS
        for part, current in reversed(list(self._open.items())):
            current.unclaimed -= taken.get(int(self._edges[part]) + current.first, 0)
            if current.rest is None and (current.unclaimed <= 0 or room <= 0):
                del self._open[part]
                continue
            room -= current.block.nbytes * (current.rest is None)
            current.hold()
