"""The stage behind `.pack(split=False)`, which fits whole documents into rows.

Saved states and released orders depend on the pool sizes and on the fitting algorithm, so neither
may change.
"""

import reprlib
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import share_number
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Effect
from shardpipes.errors import DataError
from shardpipes.stages.packing.documents import Document
from shardpipes.stages.packing.packed_rows import RowBuilder
from shardpipes.stages.padding import Pad
from shardpipes.stages.replay import Replay
from shardpipes.stages.tokenizing.tokenize import asking_for_arrays

TooLong: TypeAlias = Literal["error", "truncate", "drop"]
# The tokens that each document lost, by its index in the pool.
_Cuts: TypeAlias = dict[int, int]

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
    too_long: TooLong

    name = "pack"

    @property
    def effect(self) -> Effect:
        return Effect.PACK

    def arguments(self) -> dict[str, Any]:
        too_long = None if self.too_long == "error" else self.too_long
        return {"length": self.length, "split": False, "too_long": too_long}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        replay = Replay(self.parent.cursor, asking_for_arrays(self.parent, run), state)
        pad = 0 if self.pad is None else self.pad
        builder = RowBuilder(self.length, pad, self.positions)
        totals = run.too_long if self._reports_cuts(run) else None

        def count(lost: list[int]) -> None:
            if lost and totals is not None:
                totals.update(documents=len(lost), tokens=sum(lost))

        def chosen() -> Iterator[tuple[dict[int, Document], list[int]]]:
            """Yield each row's documents by number, and the tokens lost by each that was cut."""
            for pool, cuts in self._pools(map(builder.document, replay.parent.items)):
                first = replay.carry or 0
                rows = best_fit([document.size for document in pool], self.length)
                if cuts and not (rows or first):
                    self._check_some_are_left(run, len(pool))
                dropped = [cuts[index] for index in cuts if not pool[index].size]
                for indices in rows:
                    lost = [cuts[index] for index in indices if index in cuts] if cuts else []
                    yield {first + index: pool[index] for index in indices}, lost + dropped
                    dropped = []
                count(dropped)  # The pool had no row.
                replay.mark(first + len(pool))
                pool.clear()  # free the documents before the next pool is read

        def joined(choice: tuple[dict[int, Document], list[int]]) -> Any:
            members, lost = choice
            if run.watcher:
                run.watcher.chose(list(members))
            count(lost)
            return builder.joined(list(members.values()))

        return replay.cursor(chosen()).through(lambda choices: map(joined, choices))

    def _reports_cuts(self, run: Run) -> bool:
        """Whether this consumer is the first of those that pack the same documents."""
        consumer, shares = run.consumer, share_number(self, run.consumer)[1]
        if run.dealt and run.dealt[0]:
            return False
        return shares == consumer.count or (not consumer.rank and consumer.worker < shares)

    def _pools(self, documents: Iterator[Document]) -> Iterator[tuple[list[Document], _Cuts]]:
        """Group the documents into lists that fill about `_ROWS_PER_POOL` rows.

        A dropped document stays in its pool as an empty one, so that the others keep their numbers.
        """
        # Stop just short of a whole number of rows. Otherwise a few short documents would spill
        # into a row that is nearly empty.
        enough = _ROWS_PER_POOL * self.length - self.length // 4
        pool: list[Document] = []
        cuts: _Cuts = {}
        tokens = 0
        for document in documents:
            if document.size > self.length:
                if self.too_long == "error":
                    raise self._too_long(document)
                kept = self.length if self.too_long == "truncate" else 0
                cuts[len(pool)] = document.size - kept
                document = document.head(kept)
            pool.append(document)
            tokens += document.size
            if tokens >= enough or len(pool) == _MOST_DOCUMENTS:
                yield pool, cuts
                pool, cuts, tokens = [], {}, 0
        if pool:
            yield pool, cuts

    def _check_some_are_left(self, run: Run, read: int) -> None:
        """Raise for a first pool with no row, unless it is only one worker's small share."""
        if read == _MOST_DOCUMENTS or run.consumer.count == 1:
            raise DataError(
                "too_long='drop' leaves nothing: every document so far has more than "
                f"{self.length} tokens. Raise the length, or pass too_long='truncate'."
            )

    def _too_long(self, document: Document) -> DataError:
        start = reprlib.repr(next(iter(document.arrays.values()))[:8].tolist())
        return DataError(
            f"the document {start} has {document.size} tokens, and pack({self.length}, "
            "split=False) does not cut documents. Raise the length, or pass too_long='truncate', "
            "too_long='drop' or split=True."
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
