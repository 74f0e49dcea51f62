"""Tracking the requests that were made ahead, so that a reader keeps only the records they need.

A reader passes the blocks that it reads to `Requests.hand_out`. That joins them into slabs of some
MiB, and gives each waiting request its records from each slab.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shardpipes.core.block import Block
from shardpipes.order.keys import Positions, span
from shardpipes.order.routing import edges_of, inverse, ranked, segment_of

# Blocks are joined into slabs of about this size, as each slab costs a call for every request.
_SLAB_BYTES = 16 << 20

# The position of a block's first record, and the block, whose records are consecutive.
BlockWithStart = tuple[int, Block]


class _Claim(NamedTuple):
    """The records of one slab that a request needs."""

    request: "Request"
    indices: Positions  # where the records go in the request
    rows: Positions  # where they are in the slab
    counts: Positions  # how many come from each block of the slab


class Request:
    """The positions of one call of `View.take`, and the records that have arrived for them."""

    def __init__(self, positions: Positions) -> None:
        self.positions = positions
        # For each block that has arrived: the indices of its records in `positions`, and the block.
        self.blocks: list[tuple[Positions, Block]] = []

    @cached_property
    def _indices(self) -> Positions:
        """The index in `positions` of each position in `missing`."""
        return ranked(self.positions)

    @cached_property
    def missing(self) -> Positions:
        """The positions whose records have not arrived, in ascending order."""
        return self.positions[self._indices]

    def claim(self, starts: Positions, edges: Positions) -> _Claim:
        """Find the missing records that a slab holds, and remove them from `missing`.

        The slab's blocks begin at the positions `starts`, and lie between `edges` in the slab.
        """
        low = self.missing.searchsorted(starts)
        counts = self.missing.searchsorted(starts + edges[1:] - edges[:-1]) - low
        ends = counts.cumsum()
        if not (total := int(ends[-1])):
            return _Claim(self, counts[:0], counts[:0], counts)
        matched = (low - ends + counts).repeat(counts) + span(0, total)
        indices = self._indices[matched]
        rows = self.missing[matched] + (edges[:-1] - starts).repeat(counts)
        self.missing, self._indices = _without(matched, self.missing, self._indices)
        if total == self.positions.size:
            indices, rows = span(0, total), rows[inverse(indices)]
        return _Claim(self, indices, rows, counts)

    def block(self) -> Any:
        """Return the records in the order in which they were requested, and forget them."""
        indices, blocks = zip(*self.blocks, strict=True)
        self.blocks = []
        if len(blocks) == 1:
            return blocks[0]
        return blocks[0].joined(blocks).take(inverse(np.concatenate(indices)))

    def parsed(self, parse: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        return parse(self.block()) if self.blocks else iter(())


class Requests:
    """The requests that a reader has received and not yet served, oldest first."""

    def __init__(self, edges: Positions | None = None) -> None:
        """`edges` are those of the data's parts. Without them, all of it counts as one part."""
        self.waiting: list[Request] = []
        self._edges = edges
        # The waiting requests by part. If thousands wait, few of them need any one slab.
        self._by_part: dict[int, list[Request]] = {}

    def parts_of(self, positions: Positions) -> list[int]:
        """Return the parts that hold these positions, in ascending order."""
        if self._edges is None:
            return [0]
        if (positions := np.sort(positions)).size:
            first, last = segment_of(self._edges, positions[[0, -1]])
            if last - first < positions.size:  # It is enough to locate the first of each part.
                positions = positions[positions.searchsorted(self._edges[first : last + 1])]
        return list(dict.fromkeys(segment_of(self._edges, positions).tolist()))

    def _needing(self, positions: Positions) -> list[Request]:
        """Return the waiting requests that may lack a record in the parts of these positions."""
        lists = (self._by_part.get(part, ()) for part in self.parts_of(positions))
        return [request for request in dict.fromkeys(chain(*lists)) if request.missing.size]

    def add(
        self,
        positions: Positions,
        serve: Callable[[Request], Iterator[Any]],
        expect: Callable[[list[int]], None] | None = None,
    ) -> Iterator[Any]:
        """Register a request, and return an iterator over the items of `serve(request)`.

        `serve` is called on the first `next`, while the request is still in `waiting`. `expect`
        is called at once, with the parts that hold the positions.
        """
        self.waiting.append(request := Request(positions))
        parts = self.parts_of(positions)
        if expect is not None:
            expect(parts)
        for part in parts:
            self._by_part.setdefault(part, []).append(request)

        def served(request: Request) -> Iterator[Iterator[Any]]:
            items = serve(request)
            self.waiting.remove(request)
            for part in parts:
                self._by_part[part].remove(request)
            yield items

        return chain.from_iterable(served(request))

    def earliest(self, starts: Positions) -> Positions:
        """Return, for each of `starts`, the first position from there on that a request needs."""
        earliest = np.full(starts.size, np.iinfo(np.int64).max)
        for missing in (request.missing for request in self._needing(starts)):
            indices = np.searchsorted(missing, starts)
            exists = indices < missing.size
            earliest[exists] = np.minimum(earliest[exists], missing[indices[exists]])
        return earliest

    def latest(self, start: int, stop: int) -> int:
        """Return the last position of the part from `start` to `stop` that a request needs."""
        missing = (request.missing for request in self._needing(np.array([start])))
        return max(
            (int(own[at - 1]) for own in missing if (at := own.searchsorted(stop))), default=0
        )

    def hand_out(self, blocks_read: Iterable[BlockWithStart], served: Request) -> dict[int, int]:
        """Give every waiting request its records from these blocks. `served` is being served.

        Return how many records were taken from each block, by the block's start.
        """
        # Copy the few records that `served` has from earlier slabs, so that those can be freed.
        served.blocks = [(indices, block.held()) for indices, block in served.blocks]
        taken: dict[int, int] = {}
        for starts, blocks in _slabs(blocks_read):
            taken.update(zip(starts, self._share(np.array(starts), blocks).tolist(), strict=True))
        return taken

    def _share(self, starts: Positions, blocks: list[Block]) -> Positions:
        """Hand out one slab, and return how many records were taken from each of its blocks.

        One `take` serves all requests, as each column or buffer is then in the CPU's cache.
        """
        slab, edges = blocks[0].joined(blocks), edges_of(np.array(list(map(len, blocks))))
        blocks.clear()
        claims = [request.claim(starts, edges) for request in self._needing(starts)]
        if not (claims := [claim for claim in claims if claim.rows.size]):
            return 0 * starts
        rows = np.concatenate([claim.rows for claim in claims])
        is_wanted = np.zeros(edges[-1], bool)
        is_wanted[rows] = True
        if np.count_nonzero(is_wanted) < rows.size:
            # A record that is requested several times, as after `expand`, is kept once.
            kept, places = slab.take(np.flatnonzero(is_wanted)).held(), np.cumsum(is_wanted) - 1
            for claim in claims:
                claim.request.blocks.append((claim.indices, kept.take(places[claim.rows])))
            return 0 * starts  # None counts as taken, as it may be requested yet again.
        kept, start = slab.take(rows).held(), 0
        for request, indices, claimed, _ in claims:
            request.blocks.append((indices, kept.slice(start, start := start + claimed.size)))
        return sum((claim.counts for claim in claims), 0 * starts)


def _without(indices: Positions, *arrays: Positions) -> Iterator[Positions]:
    """Return each array without the values at `indices`, which are distinct and often a range."""
    start, stop = indices.min(), indices.max() + 1
    if stop - start == indices.size:
        return (np.concatenate((array[:start], array[stop:])) for array in arrays)
    return (np.delete(array, indices) for array in arrays)


def _slabs(blocks_read: Iterable[BlockWithStart]) -> Iterator[tuple[list[int], list[Block]]]:
    """Group blocks into slabs, and yield the starts and the blocks of each."""
    starts, blocks, size = [], [], 0
    for start, block in blocks_read:
        starts.append(start)
        blocks.append(block)
        # A large block is a slab by itself, as joining it with the next would copy both.
        if (size := size + block.nbytes) + block.nbytes >= _SLAB_BYTES:
            yield starts, blocks
            starts, blocks, size = [], [], 0
    if starts:
        yield starts, blocks
