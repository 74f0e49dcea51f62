"""The stages behind a `.random_split()` of windows.

Neighbouring windows share rows, so a subset must hold whole runs of `within`. Which runs go into
which subset must never change between releases.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from shardpipes.core.run import Run
from shardpipes.core.view import View
from shardpipes.errors import DataError
from shardpipes.order import splitting
from shardpipes.order.keys import Positions, span
from shardpipes.order.routing import edges_of, segment_of
from shardpipes.stages.random_split import SubsetByPosition, SubsetOfGroupsByKey
from shardpipes.stages.windows.windows import RowWindows


@dataclass(frozen=True, eq=False)
class SubsetOfRuns(SubsetByPosition):
    """Implements `.random_split(key="place")` after `windows`: selects whole runs by position.

    It is placed on the windows, or on another such subset.
    """

    def stability(self) -> str:
        return "whole runs of within, by place; it changes with any new data"

    def run_edges(self, view: View) -> Positions:
        """Return the edges of the runs in this subset."""
        return self._layout(self.parent.view(Run()))[1]

    def _layout(self, source: View) -> tuple[Positions, Positions]:
        """Return where each chosen run starts in `source`, and the runs' edges in the subset."""
        edges = cast("RowWindows | SubsetOfRuns", self.parent).run_edges(source)
        subset = splitting.Subset(self._key, edges.size - 1, self.weights, self.subset)
        if not subset.length and self.weights[self.subset] and source.length:
            raise DataError(
                f"random_split keeps each run of within whole, and of {edges.size - 1} it gives "
                f"subset {self.subset} none. Give that a larger weight, or split the rows with "
                "take and skip before windows."
            )
        runs = subset(span(0, subset.length)) if subset.length else span(0, 0)
        return edges[runs], edges_of(np.diff(edges)[runs])

    def open_view(self, run: Run) -> View:
        source = self.parent.view(run)
        starts, edges = self._layout(source)

        def windows(positions: Positions) -> Positions:
            runs = segment_of(edges, positions)
            found: Positions = starts[runs] + positions - edges[runs]
            return found

        if (parts := source.arrangement.parts) is not None:
            # The members before each part: all of the earlier runs, and some of the last one.
            starts, cuts = np.append(starts, source.length), edges_of(parts)
            later = np.searchsorted(starts[:-1] + np.diff(edges), cuts, "right")
            parts = np.diff(edges[later] + np.maximum(cuts - starts[later], 0))
        return replace(source.reindexed(windows, parts=parts), length=int(edges[-1]))


@dataclass(frozen=True, eq=False)
class SubsetOfRunsByKey(SubsetOfGroupsByKey):
    """Implements `.random_split(key=fn)` after `windows`, and raises if that divides a run."""

    def _groups(self) -> int:
        return self.values.run_edges.size - 1

    def _group_of(self, identity: int) -> int:
        return int(self.values.run_edges.searchsorted(identity, "right")) - 1

    def _division(self, identity: int) -> str:
        field = self.values.field
        return (
            f"random_split's key differs between the window at {self.values.place(identity)} and "
            f"another with the same {field!r}, so held-out rows would be in training windows. "
            f"Write key=lambda row: row[{field!r}]."
        )
