"""The stage behind `.pack(split=False)`, which fits whole documents into rows.

Saved states and released orders depend on the pool sizes and on the fitting algorithm, so neither
may change.
"""

import reprlib
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Effect
from shardpipes.errors import DataError
from shardpipes.stages.packing.documents import Document
from shardpipes.stages.packing.packed_rows import RowBuilder
from shardpipes.stages.padding import Pad
from shardpipes.stages.replay import Replay

# Each pool wastes about one row. With 64 rows in a pool, some data fills less than 98.5% of them.
_ROWS_PER_POOL = 128
_MOST_DOCUMENTS = 1 << 16  # in a pool


@dataclass(frozen=True, eq=False)
class BestFit(Stage):
    """Implements `.pack(split=False)`: reads a pool of documents, and fits them into padded rows.

    All rows of a pool are delivered before the next pool is read, so no document waits for ever.
    """

    length: int
    pad: Pad
    positions: bool

    name = "pack"

    @property
    def effect(self) -> Effect:
        return Effect.PACK

    def arguments(self) -> dict[str, Any]:
        return {"length": self.length, "split": False}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        replay = Replay(self.parent.cursor, run, state)
        pad = 0 if self.pad is None else self.pad
        builder = RowBuilder(self.length, pad, self.positions)

        def chosen() -> Iterator[dict[int, Document]]:
            for pool in self._pools(map(builder.document, replay.parent.items)):
                first = replay.carry or 0
                for indices in best_fit([document.size for document in pool], self.length):
                    yield {first + index: pool[index] for index in indices}
                replay.mark(first + len(pool))
                pool.clear()  # free the documents before the next pool is read

        def joined(members: dict[int, Document]) -> Any:
            if run.watcher:
                run.watcher.chose(list(members))
            return builder.joined(list(members.values()))

        return replay.cursor(chosen()).through(lambda choices: map(joined, choices))

    def _pools(self, documents: Iterator[Document]) -> Iterator[list[Document]]:
        """Group the documents into lists that fill about `_ROWS_PER_POOL` rows."""
        # Stop just short of a whole number of rows. Otherwise a few short documents would spill
        # into a row that is nearly empty.
        enough = _ROWS_PER_POOL * self.length - self.length // 4
        pool: list[Document] = []
        tokens = 0
        for document in documents:
            if document.size > self.length:
                raise self._too_long(document)
            pool.append(document)
            tokens += document.size
            if tokens >= enough or len(pool) == _MOST_DOCUMENTS:
                yield pool
                pool, tokens = [], 0
        if pool:
            yield pool

    def _too_long(self, document: Document) -> DataError:
        start = reprlib.repr(next(iter(document.arrays.values()))[:8].tolist())
        return DataError(
            f"the document {start} has {document.size} tokens, and pack({self.length}, "
            "split=False) does not cut documents. Raise the length, truncate such documents in a "
            "map, leave them out with a filter, or pass split=True."
        )


def best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """Assign documents to rows, and return the indices into `sizes` for each row.

    The documents are taken longest first, and each goes into the fullest row that has room.
    """
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, row number), sorted
    indices = (index for index, size in enumerate(sizes) if size)
    for index in sorted(indices, key=sizes.__getitem__, reverse=True):
        if (slot := bisect_left(rooms, (sizes[index], 0))) < len(rooms):
            room, row = rooms.pop(slot)
        else:
            room, row = length, len(rows)
            rows.append([])
        rows[row].append(index)
        insort(rooms, (room - sizes[index], row))
    # Order the rows by the index of their longest document. Otherwise every pool would run from
    # long documents to short ones.
    return [sorted(row) for row in sorted(rows)]
