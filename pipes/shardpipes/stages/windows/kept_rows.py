"""Keeping a small table's decoded rows from one epoch to the next."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardpipes.core import memory_budget
from shardpipes.order.keys import Positions
from shardpipes.stages.windows.fields import is_numeric

# The rest of `memory_limit` stays free for shuffles, which would otherwise have to use the disk.
_SHARE_OF_LIMIT = 0.5


class KeptRows:
    """The rows that this process has decoded, if all rows of the table would fit in memory.

    It keeps only numbers and vectors of one shape, as their size is known from a single row.
    `columns` have room for every row, and take up memory as they are written.
    """

    def __init__(self) -> None:
        self.columns: dict[str, Any] = {}
        self._has_row = np.zeros(0, bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptRows, ()  # A spawned worker decodes its own rows.

    def has(self, starts: Positions, stops: Positions) -> bool:
        """Whether `columns` hold all these ranges of rows."""
        ranges = map(slice, starts.tolist(), stops.tolist())
        return bool(self.columns) and all(self._has_row[rows].all() for rows in ranges)

    def add(self, new: Mapping[str, Any], starts: Positions, stops: Positions, length: int) -> bool:
        """Keep the columns `new`, which hold these ranges of the `length` rows end to end.

        Return whether they are kept.
        """
        if not (all(map(is_numeric, new.values())) and self._make_room(new, length)):
            return False
        pairs = [(self.columns[name], column) for name, column in new.items()]
        if any((kept.dtype, kept.shape[1:]) != (own.dtype, own.shape[1:]) for kept, own in pairs):
            return False
        first = 0
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            if not self._has_row[start:stop].all():
                for kept, own in pairs:
                    kept[start:stop] = own[first : first + stop - start]
                self._has_row[start:stop] = True
            first += stop - start
        return True

    def _make_room(self, like: Mapping[str, Any], length: int) -> bool:
        """Make `columns` for `length` rows if they are missing, and return whether they exist."""
        with memory_budget.lock():  # Threads may read one pipe at the same time.
            size = length * (1 + sum(column[:1].nbytes for column in like.values()))
            if not self.columns and memory_budget.fits(self, size, share=_SHARE_OF_LIMIT):
                self._has_row = np.zeros(length, bool)
                self.columns = {
                    name: np.empty((length, *column.shape[1:]), column.dtype)
                    for name, column in like.items()
                }
        return bool(self.columns)
