"""pack(split=False). States and orders go by the sizes of its pools and by how they are fitted."""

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
from shardpipes.stages.packing.documents import Fields
from shardpipes.stages.packing.packed_rows import Pad, Rows
from shardpipes.stages.replay import Replay

# A pool wastes about a row. With half as many, rows are less than 98.5% full on some data.
_ROWS = 128
_MOST_DOCUMENTS = 1 << 16


@dataclass(frozen=True, eq=False)
class BestFit(Stage):
    """A pool is delivered whole before the next is read, so no document waits for ever."""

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
        rows = Rows(self.length, pad, self.positions)

        def chosen() -> Iterator[dict[int, Fields]]:
            for pool in self._pools(map(rows.document, replay.parent.items)):
                first = replay.carry or 0
                for places in best_fit([document.size for document in pool], self.length):
                    yield {first + place: pool[place] for place in places}
                replay.mark(first + len(pool))
                pool.clear()  # before the next one fills

        def joined(members: dict[int, Fields]) -> Any:
            if run.watcher:
                run.watcher.chose(list(members))
            return rows.joined(list(members.values()))

        return replay.cursor(chosen()).through(lambda choices: map(joined, choices))

    def _pools(self, documents: Iterator[Fields]) -> Iterator[list[Fields]]:
        # Just short of whole rows, or short documents would spill into one that is nearly empty.
        enough = _ROWS * self.length - self.length // 4
        pool: list[Fields] = []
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

    def _too_long(self, document: Fields) -> DataError:
        start = reprlib.repr(next(iter(document.arrays.values()))[:8].tolist())
        return DataError(
            f"the document {start} has {document.size} tokens, and pack({self.length}, "
            "split=False) cuts none. Raise the length, truncate such documents in a map, leave "
            "them out with a filter, or pass split=True."
        )


def best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """The places in each row. Longest first, each goes into the fullest row that has room."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # sorted, each with its row's number
    places = (place for place, size in enumerate(sizes) if size)
    for place in sorted(places, key=sizes.__getitem__, reverse=True):
        if (at := bisect_left(rooms, (sizes[place], 0))) < len(rooms):
            room, row = rooms.pop(at)
        else:
            room, row = length, len(rows)
            rows.append([])
        rows[row].append(place)
        insort(rooms, (room - sizes[place], row))
    # In the order in which their longest documents came, or each pool would go from long to short.
    return [sorted(row) for row in sorted(rows)]
