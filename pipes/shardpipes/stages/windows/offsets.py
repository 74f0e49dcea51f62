"""Which rows are in a window."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes import checks
from shardpipes.order.keys import Positions
from shardpipes.order.routing import segment_of

_FARTHEST = 1 << 40


def checked_offsets(offsets: Any, argument: str = "offsets") -> dict[str, tuple[int, ...]]:
    """Validate the first argument of `.windows()`, which errors call `argument`."""
    example = 'as in {"action": [0, 1, 2]}'
    if not (isinstance(offsets, Mapping) and offsets and all(isinstance(k, str) for k in offsets)):
        raise TypeError(
            f"{argument} must be a dict of row offsets by field name, {example}, "
            f"not {reprlib.repr(offsets)}"
        )
    checked = {}
    for name, steps in offsets.items():
        if not isinstance(steps, Iterable) or isinstance(steps, str | bytes | set | frozenset):
            raise TypeError(f"{argument}[{name!r}] must be a list, {example}, not {steps!r}")
        checked[name] = tuple(checks.integer(f"an offset of {name!r}", one, None) for one in steps)
        if not checked[name] or max(map(abs, checked[name])) > _FARTHEST:
            raise ValueError(
                f"{argument}[{name!r}] must have at least one offset, and none beyond {_FARTHEST} "
                f"rows, not {reprlib.repr(steps)}"
            )
    return checked


class Offsets:
    """The rows of all fields of a window, side by side. The window's own row comes first.

    A window stays between two consecutive `run_edges`.
    """

    def __init__(self, by_field: Mapping[str, Sequence[int]], run_edges: Positions) -> None:
        self._edges = run_edges
        self.steps = np.array([0, *chain(*by_field.values())], np.int64)
        edges = accumulate(map(len, by_field.values()), initial=1)
        # Where each field's offsets are in `steps`.
        self.fields = dict(zip(by_field, starmap(slice, pairwise(edges)), strict=True))

    def rows(self, positions: Positions) -> tuple[Positions, NDArray[np.bool_]]:
        """Return the row for each window and step, and whether it is a repeated edge."""
        runs = segment_of(self._edges, positions)
        first, last = self._edges[runs], self._edges[runs + 1] - 1
        rows = positions[:, None] + self.steps
        is_pad = np.zeros(rows.shape, bool)
        if (at_edge := self.leaving(positions, first, last)).size:
            wanted = rows[at_edge]
            rows[at_edge] = inside = wanted.clip(first[at_edge, None], last[at_edge, None])
            is_pad[at_edge] = inside != wanted
        return rows, is_pad

    def leaving(self, positions: Positions, first: Positions, last: Positions) -> Positions:
        """Return the indices of the windows whose steps lead outside their `first` and `last`."""
        before, after = positions + self.steps.min() < first, positions + self.steps.max() > last
        return np.flatnonzero(before | after)
