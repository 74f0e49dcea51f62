"""How much a loader has delivered from each input of its named mix, for `stats()`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes.core.cursor import State
from shardpipes.core.run import Run
from shardpipes.core.view import View
from shardpipes.order.keys import Positions, span
from shardpipes.plan.plan import Plan
from shardpipes.state.counted_pass import CountedPass

Table: TypeAlias = NDArray[np.float64]

_ITEMS, _SIZE, _LAPS = range(3)  # The columns of a row.
_SAMPLES_AT_ONCE = 8192
_ROWS_AT_ONCE = 1 << 17
_MOST_SAVED_RANKS = 16  # With more ranks, a state holds only the sum of their rows.


@dataclass(frozen=True, eq=False)
class Usage:
    """For each input's name, some rows of (items, size, laps).

    An uncounted pipe has one row, which is this rank's. A counted pipe has a row for each rank if
    its states do, and otherwise this rank's row and the `total` of all ranks. Adding two usages
    sums the items and sizes, and takes the larger number of laps.
    """

    names: tuple[str, ...] = ()
    table: Table = field(default_factory=lambda: np.zeros((0, 1, 3)))  # by input, row and column
    total: "Total | None" = None

    @classmethod
    def loaded(cls, fields: Mapping[str, Any]) -> "Usage":
        """The inverse of `fields`."""
        return cls(tuple(fields), np.array(list(fields.values()), np.float64)) if fields else cls()

    @classmethod
    def pooled(cls, usages: Sequence["Usage"], ranks: int) -> "Usage":
        """The total of `ranks` ranks, assuming that missing ranks used the average of `usages`."""
        total = sum(usages, cls())
        return cls(total.names, total.table * ([ranks / len(usages)] * 2 + [1]))

    def __add__(self, other: "Usage") -> "Usage":
        total = self.total + other.total if self.total and other.total else other.total
        if not (self.names and other.names):
            names, table = (self.names, self.table) if self.names else (other.names, other.table)
            return Usage(names, table, total)
        names, first, second = self.names, self.table, other.table
        if names != other.names:
            names = tuple(dict.fromkeys(names + other.names))
            first, second = self._table_of(names), other._table_of(names)
        table = first + second
        np.maximum(first[..., _LAPS], second[..., _LAPS], out=table[..., _LAPS])
        return Usage(names, table, total)

    def _table_of(self, names: Sequence[str]) -> Table:
        """The table in the order of `names`, with zeros for those that were not used."""
        rows, zeros = dict(zip(self.names, self.table, strict=True)), np.zeros_like(self.table[0])
        return np.array([rows.get(name, zeros) for name in names])

    def over(self, ranks: int) -> "Usage":
        """A copy with `ranks` rows. If the number of rows changes, the total is divided evenly."""
        if self.table.shape[1] == ranks:
            return self
        each, rest = np.divmod(self.table.sum(axis=1, keepdims=True), ranks)
        table = each + np.clip(rest - span(0, ranks)[:, None], 0, 1)
        table[..., _LAPS] = self.table[..., _LAPS].max(axis=1, keepdims=True)
        return Usage(self.names, table)

    def of_rank(self, rank: int) -> "Usage":
        """The row of this rank of a counted pipe."""
        return Usage(self.names, self.table if self.total else self.table[:, rank : rank + 1])

    def kept_by(self, rank: int) -> "Usage":
        """What this rank of a counted pipe keeps of a usage with a row for each rank."""
        if self.table.shape[1] <= _MOST_SAVED_RANKS:
            return self
        return replace(self.of_rank(rank), total=Total(self.over(1)))

    def fields(self) -> dict[str, Any]:
        """The rows as plain lists, for a state."""
        if self.total:
            return self.total.value().fields()
        if ((whole := self.table.astype(np.int64)) == self.table).all():
            return dict(zip(self.names, whole.tolist(), strict=True))
        rows = (list(map(_plain, own)) for own in self.table.tolist())
        return dict(zip(self.names, rows, strict=True))

    def report(self, names: Sequence[str]) -> dict[str, dict[str, float]]:
        """The "sources" of `stats()`, from a usage with one row. Unused `names` get zeros."""
        rows = {name: [[0, 0, 0]] for name in names} | self.fields()
        return {
            name: dict(zip(("items", "size", "laps"), row, strict=True))
            for name, [row] in rows.items()
        }


@dataclass(frozen=True, eq=False)
class Total:
    """The usage of all ranks together. Its latest steps are counted only when it is saved."""

    counted: Usage = field(default_factory=Usage)
    steps: range = range(0)  # the steps that `counted` lacks
    count: Callable[[range], Usage] | None = None  # counts steps of their pass

    def value(self) -> Usage:
        return self.counted + self.count(self.steps) if self.count else self.counted

    def __add__(self, other: "Total") -> "Total":
        if self.count and self.count is other.count and self.steps.stop == other.steps.start:
            return Total(self.counted, range(self.steps.start, other.steps.stop), self.count)
        return Total(self.value() + other.counted, other.steps, other.count)

    def __reduce__(self) -> tuple[Any, ...]:
        return Total, (self.value(),)


def _plain(row: list[float]) -> list[float]:
    return [int(value) if value.is_integer() else value for value in row]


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


def by_step(counted: CountedPass, done: int) -> Iterator[tuple[Usage, ...]]:
    """Yield the usage in each step of a counted pipe, after the first `done` steps."""
    plan, run = counted.plan, counted.run.needing(origins=True)
    if plan.mix is None or not has_usage(plan):
        yield from repeat(())
        return
    names, rank, ranks = plan.mix.stage.names, run.consumer.rank, run.consumer.ranks
    view = plan.batch.samples(run) if plan.batch else plan.root.view(run).interleaved(run)
    tables = partial(_tables, counted, view, done)
    if ranks <= _MOST_SAVED_RANKS:
        for table in tables(span(0, ranks), span(0, ranks)):
            yield (Usage(names, table),)
    elif plan.step_mix:  # All ranks take the same input, and the last is furthest in it.
        for table in tables(np.array([rank, ranks - 1]), span(0, 2)):
            total = Usage(names, table[:, 1:] * (ranks, ranks, 1))
            yield (Usage(names, table[:, :1], Total(total)),)
    elif _delivers_ranges(counted):
        count, nothing = partial(_of_all_ranks, counted, view), Usage()
        for step, table in enumerate(tables(np.array([rank]), span(0, 1)), done):
            yield (Usage(names, table, Total(nothing, range(step, step + 1), count)),)
    else:  # The total is known only by looking at the samples of every rank.
        for table in tables(span(0, ranks), (span(0, ranks) != rank).astype(np.int64)):
            yield (Usage(names, table[:, :1], Total(Usage(names, table).over(1))),)


def _tables(
    counted: CountedPass, origins: View, done: int, ranks: Positions, rows: Positions
) -> Iterator[Table]:
    """Yield a table for each step after `done`. The batch of `ranks[i]` goes into `rows[i]`."""
    assert counted.plan.mix is not None
    steps, shape = counted.steps, (len(counted.plan.mix.stage.names), int(rows.max()) + 1)
    most = min(_SAMPLES_AT_ONCE // (ranks.size * steps.batch), _ROWS_AT_ONCE // math.prod(shape))
    for first in range(done, steps.count, most + 1):
        numbers = span(first, min(first + most + 1, steps.count))
        batches = (numbers[:, None] * steps.ranks + ranks).ravel()
        present = np.flatnonzero(batches < steps.batches)
        positions, sizes = steps.positions(batches[present])
        step, index = np.divmod(present.repeat(sizes), ranks.size)
        yield from _tally(origins, positions, step, rows[index], (numbers.size, *shape))


def _tally(
    origins: View, positions: Positions, step: Any, row: Any, shape: tuple[int, int, int]
) -> Table:
    """Count the samples at `positions` by step, input and row."""
    laps, inputs = np.divmod(origins.identify(positions)[:, 0].astype(np.int64), shape[1])
    tables = np.zeros((*shape, 3))
    np.add.at(tables[..., _ITEMS], (step, inputs, row), 1)
    np.maximum.at(tables[..., _LAPS], (step, inputs, row), laps)
    tables[..., _SIZE] = tables[..., _ITEMS]
    return tables


def _delivers_ranges(counted: CountedPass) -> bool:
    """Whether all ranks together deliver a range of the mix's laps, or one of each lane."""
    assert counted.plan.mix is not None
    return counted.laps is not None or not counted.plan.mix.positional


def _ranges(counted: CountedPass, start: int, stop: int) -> tuple[Positions, Positions, Any]:
    """The ranges of the inputs that these positions deliver: their starts, stops and repeats.

    The starts and stops have a row for each lane or lap, and a column for each input.
    """
    order, lanes = counted.mix[1], counted.mix_lanes
    if counted.laps is None:
        firsts = lanes.cuts(order.length)[:-1]
        ends = np.concatenate([firsts + lanes.sizes(end) for end in (start, stop)])
        before, after = np.split(order.taken_at(ends), 2)
        return before, after, 1
    skipped, size = counted.laps.skipped, order.length
    (first, start), (last, stop) = divmod(start + skipped, size), divmod(stop + skipped - 1, size)
    if first == last:
        before, after = np.split(
            counted.order_on_lap(first).taken_at(np.array([start, stop + 1])), 2
        )
        return before, after, 1
    begun, whole = counted.order_on_lap(first).taken_at(np.array([start, size]))
    reached, none = counted.order_on_lap(last).taken(stop + 1), np.zeros_like(whole)
    times = np.array([[1], [last - first - 1], [1]])
    return np.array([begun, none, none]), np.array([whole, whole, reached]), times


def _of_all_ranks(counted: CountedPass, origins: View, numbers: range) -> Usage:
    """The total in these steps, from what the inputs have given at the ends of those ranges."""
    assert counted.plan.mix is not None
    views, steps = counted.mix[0], counted.steps
    before, after, times = _ranges(counted, *map(steps.position, (numbers.start, numbers.stop)))
    given = (after - before) * times
    items, lasts = given.sum(axis=0), np.where(given > 0, after - 1, 0).max(axis=0)
    laps = [view.lap_of(last) for view, last in zip(views, lasts.tolist(), strict=True)]
    names = counted.plan.mix.stage.names
    usage = Usage(names, np.stack((items, items, laps), axis=1).astype(np.float64)[:, None])
    if numbers.stop < steps.count or (end := steps.start + steps.size) <= steps.total:
        return usage
    padding = span(steps.total, end) % steps.total
    return usage + Usage(names, _tally(origins, padding, 0, 0, (1, len(names), 1))[0])
