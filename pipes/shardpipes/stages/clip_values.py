"""A value for each item that `expand` makes of a source, such as the length of each clip."""

from functools import cached_property
from typing import Any, cast

import numpy as np

from shardpipes.core.graph import expands_by_count, rewrite, walk
from shardpipes.core.stage import Stage
from shardpipes.core.view import View
from shardpipes.errors import DataError, PipeOrderError
from shardpipes.order.keys import Positions
from shardpipes.order.routing import edges_of, segment_of
from shardpipes.stages.expand import ITEMS_PER_ROW, Expand
from shardpipes.stages.row_values import RowValues, source_rows


def values_for(argument: str, given: Any, parent: Stage) -> RowValues:
    """Return the values for the items of `parent`, which are rows, or clips after `expand`."""
    if (expand := next(filter(expands_by_count, walk(parent)), None)) is None:
        return RowValues(argument, given, parent)
    return ClipValues(argument, given, parent, cast(Expand, expand))


class ClipValues(RowValues):
    """Values whose rows are the clips of the whole source: those of one record, then the next."""

    def __init__(self, argument: str, given: Any, parent: Stage, expand: Expand) -> None:
        self._expand = expand
        if isinstance(given, str):
            raise PipeOrderError(
                f"{argument}={given!r} would be read from the source's rows, but expand makes new "
                f"items, whose fields only decoding shows. Give {argument} as a sequence with a "
                "number for each item of expand, or write .max_token_bucketize(budget, len_fn)."
            )
        without_expand = rewrite(parent, stop=lambda one: one.parent if one is expand else None)
        super().__init__(argument, given, without_expand)

    @cached_property
    def _edges(self) -> Positions:
        """The number of each record's first clip, and then the number of clips."""
        self._expand.values_fingerprint()  # It raises if a count is not a whole number.
        return edges_of(self._expand.counts.numbers.astype(np.int64))

    @property
    def size(self) -> int:
        return int(self._edges[-1])

    def indices(self, view: View, positions: Positions) -> Positions:
        records, numbers = np.divmod(source_rows(view, positions), ITEMS_PER_ROW)
        indices: Positions = self._edges[records] + numbers
        return indices

    def place(self, row: int) -> str:
        record = int(segment_of(self._edges, np.array(row)))
        return f"expand's item k={row - self._edges[record]} of {super().place(record)}"

    def _check_length(self, given: int) -> None:
        if given != self.size:
            lacking = f", so {self.place(given)} has none" if given < self.size else ""
            raise DataError(
                f"{self.argument} has {given} values, but the counts of expand add up to "
                f"{self.size}{lacking}. Give one for each item that expand would make of the whole "
                "source, record by record, even after a shuffle or a split."
            )
