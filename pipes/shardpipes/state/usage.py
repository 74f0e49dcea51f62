"""How much a loader has delivered from each input of its named mix, for `stats()`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes.core.cursor import State
from shardpipes.core.run import Run
from shardpipes.order.keys import span
from shardpipes.plan.plan import Plan

_ITEMS, _SIZE, _LAPS = range(3)  # The columns of a row.
_SAMPLES_AT_ONCE = 16_384
_MOST_SAVED_RANKS = 16  # With more ranks, a state holds only the sum of their rows.


@dataclass(frozen=True, eq=False)
class Usage:
    """For each input's name, an array whose rows are (items, size, laps).

    An uncounted pipe has one row, which is this rank's. A counted pipe has a row for each rank.
    Adding two usages sums the items and sizes, and takes the larger number of laps.
    """

    sources: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)

    @classmethod
    def loaded(cls, fields: Mapping[str, Any]) -> "Usage":
        """The inverse of `fields`."""
        return cls({name: np.array(rows, np.float64) for name, rows in fields.items()})

    @classmethod
    def pooled(cls, usages: Sequence["Usage"], ranks: int) -> "Usage":
        """The total of `ranks` ranks, assuming that missing ranks used the average of `usages`."""
        total = sum(usages, cls())
        scale = np.array([ranks / len(usages)] * 2 + [1])
        return cls({name: rows * scale for name, rows in total.sources.items()})

    def __add__(self, other: "Usage") -> "Usage":
        sources = dict(self.sources)
        for name, rows in other.sources.items():
            if (earlier := sources.get(name)) is not None:
                laps = np.maximum(rows[:, _LAPS], earlier[:, _LAPS])
                rows = rows + earlier
                rows[:, _LAPS] = laps
            sources[name] = rows
        return Usage(sources)

    def over(self, ranks: int) -> "Usage":
        """A copy with `ranks` rows. If the number of rows changes, the total is divided evenly."""
        return Usage({name: _divided(rows, ranks) for name, rows in self.sources.items()})

    def of_rank(self, rank: int) -> "Usage":
        return Usage({name: rows[rank : rank + 1] for name, rows in self.sources.items()})

    def fields(self) -> dict[str, Any]:
        """The rows as plain lists, for a state."""
        return {
            name: [
                _plain(row)
                for row in (_divided(rows, 1) if len(rows) > _MOST_SAVED_RANKS else rows)
            ]
            for name, rows in self.sources.items()
        }

    def report(self, names: Sequence[str]) -> dict[str, dict[str, float]]:
        """The "sources" of `stats()`, from a usage with one row. Unused `names` get zeros."""
        rows = dict.fromkeys(names, np.zeros((1, 3))) | dict(self.sources)
        return {
            name: dict(zip(("items", "size", "laps"), _plain(row), strict=True))
            for name, [row] in rows.items()
        }


def _divided(rows: NDArray[np.float64], ranks: int) -> NDArray[np.float64]:
    if len(rows) == ranks:
        return rows
    each, rest = np.divmod(rows.sum(axis=0), ranks)
    divided: NDArray[np.float64] = each + np.clip(rest - span(0, ranks)[:, None], 0, 1)
    divided[:, _LAPS] = rows[:, _LAPS].max()
    return divided


def _plain(row: NDArray[np.float64]) -> list[float]:
    return [int(value) if value.is_integer() else value for value in row.tolist()]


def has_usage(plan: Plan) -> bool:
    """Whether the pipe has a named mix, and each sample can be traced to an input of it."""
    return plan.mix is not None and plan.mix.traceable


def gained(plan: Plan, run: Run, before: State, after: State) -> dict[str, list[list[float]]]:
    """What a lane took from each input between two of its states, for `Usage.loaded`."""
    assert plan.mix is not None
    # A mix before the shard yields all its items to every consumer, which keeps only its share.
    is_split = (
        any(stage.sharded and stage.counted for stage in plan.mix.after) or plan.mix.stage.sharded
    )
    share, earlier = (
        1 if is_split else 1 / run.consumer.count,
        before["account"]["sources"] if before else {},
    )
    gains = {}
    for name, (items, size, laps) in after["account"]["sources"].items():
        previous = earlier.get(name, (0, 0, 0))
        gains[name] = [[(items - previous[_ITEMS]) * share, (size - previous[_SIZE]) * share, laps]]
    return gains


def by_step(plan: Plan, run: Run, done: int) -> Iterator[tuple[Usage, ...]]:
    """Yield all ranks' usage in each step of a counted pipe, after the first `done` steps."""
    if plan.mix is None or not has_usage(plan):
        yield from repeat(())
        return
    names, steps, run = plan.mix.stage.names, plan.steps(run), run.needing(origins=True)
    view = plan.batch.samples(run) if plan.batch else plan.root.view(run).interleaved(run)
    ranks, at_once = steps.ranks, _SAMPLES_AT_ONCE // (steps.ranks * steps.batch) + 1
    for first in range(done * ranks, steps.batches, at_once * ranks):
        batches = span(first, min(first + at_once * ranks, steps.batches))
        positions, sizes = steps.positions(batches)
        laps, inputs = np.divmod(view.identify(positions)[:, 0].astype(np.int64), len(names))
        step, rank = np.divmod((batches - first).repeat(sizes), ranks)
        table = np.zeros((at_once, len(names), ranks, 3))
        np.add.at(table[..., _ITEMS], (step, inputs, rank), 1)
        np.maximum.at(table[..., _LAPS], (step, inputs, rank), laps)
        table[..., _SIZE] = table[..., _ITEMS]
        yield from ((Usage(dict(zip(names, rows, strict=True))),) for rows in table)
