"""The stages of `mux_longest`, `zip_longest` and `zip_with_iter`, and a shortcut for `zip`."""

import reprlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor, State, tally, unpack
from shardpipes.core.draws import Draws
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Traits
from shardpipes.core.view import View
from shardpipes.datapipes.lengths import LengthOf
from shardpipes.order.keys import Positions
from shardpipes.order.routing import edges_of, segment_of
from shardpipes.order.steps import ENDLESS
from shardpipes.stages import pairing
from shardpipes.stages.custom import outputs_of
from shardpipes.stages.elementwise import Map
from shardpipes.stages.joins import Join, common_arrangement, common_pacing, merged, sample_of_input
from shardpipes.stages.lockstep import Zip
from shardpipes.stages.sparse_replay import SparseReplay, resume_cost_of

_END = object()
_PAIRS_BETWEEN_MARKS = 64  # the fewest after which `zip_with_iter` records what its buffer holds


@dataclass(frozen=True, eq=False)
class MuxLongest(Join):
    """Yields one item of each input in turn, skipping the inputs that have ended."""

    name = "mux_longest"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Behaviour.PASSES_ON}

    def open_view(self, run: Run) -> View:
        views = self.views(run)
        lengths = np.minimum([view.length for view in views], ENDLESS // len(views))
        # Within a phase the same inputs take turns. A phase ends when the shortest of them does.
        rounds = np.unique([0, *lengths])
        active = lengths > rounds[:-1, None]
        inputs, widths = np.argsort(~active, axis=1, kind="stable"), active.sum(axis=1)
        edges = edges_of(np.diff(rounds) * widths)

        def route(positions: Positions) -> tuple[Positions, Positions]:
            phase = segment_of(edges, positions)
            turn, slot = np.divmod(positions - edges[phase], widths[phase])
            return inputs[phase, slot], rounds[phase] + turn

        return merged(views, int(edges[-1]), route, len(views))

    def open_cursor(self, run: Run, state: State) -> Cursor:
        cursors = self.cursors(run, state and state["inputs"])
        last = state["last"] if state else len(cursors) - 1
        turns = deque(range(len(cursors)))
        turns.rotate(-last - 1)

        def items() -> Iterator[Any]:
            nonlocal last
            while turns:
                if (item := next(cursors[last := turns.popleft()].items, _END)) is not _END:
                    turns.append(last)
                    yield item

        def current() -> State:
            return {"inputs": [cursor.state() for cursor in cursors], "last": last}

        return Cursor(items(), current, lambda: sample_of_input(last, cursors[last]))


@dataclass(frozen=True, eq=False)
class ZipLongest(Zip):
    """Yields tuples until all inputs have ended, with `fill` for those that ended earlier."""

    fill: Any

    name = "zip_longest"

    def never_ends(self) -> bool:
        return any(parent.endless for parent in self.parents)

    def open_view(self, run: Run) -> View:
        views = self._aligned_views(run)
        longest = max(views, key=lambda view: view.length)

        def column(view: View, positions: Positions) -> Iterator[Any]:
            in_range = positions < view.length
            items = view.take(positions[in_range]) if in_range.any() else iter(())
            return (next(items) if present else self.fill for present in in_range.tolist())

        return View(
            longest.length,
            lambda positions: zip(*(column(view, positions) for view in views), strict=True),
            longest.identify,
            common_arrangement(views),
            common_pacing(views, 1),
        )

    def open_cursor(self, run: Run, state: State) -> Cursor:
        checked = pairing.check_streams(self, run)
        run = run.needing(samples=True) if checked else run
        cursors, first = self.cursors(run, state and state["inputs"]), 0

        def rows() -> Iterator[tuple[Any, ...]]:
            nonlocal first
            for row in zip_longest(*(cursor.items for cursor in cursors), fillvalue=_END):
                present = [index for index, item in enumerate(row) if item is not _END]
                first = present[0]
                if checked:
                    pairing.check_row(self, run, [cursors[index] for index in present])
                yield tuple(self.fill if item is _END else item for item in row)

        def current() -> State:
            return {"inputs": [cursor.state() for cursor in cursors]}

        return Cursor(rows(), current, lambda: sample_of_input(first, cursors[first]))


@dataclass(frozen=True, eq=False)
class KeyedZip(Stage):
    """Pairs each item of the first input with the item of the second that has the same key."""

    key_fn: Callable[[Any], Any]
    other_key_fn: Callable[[Any], Any]
    merge_fn: Callable[[Any, Any], Any] | None
    keep_key: bool
    buffer_size: int | None

    name = "zip_with_iter"

    def code_on(self, inputs: list[str]) -> str:
        return f"{inputs[0]}.{self.name}({inputs[1]}, ...)"

    def never_ends(self) -> bool:
        return self.parent.endless

    def nominal_length(self, of: LengthOf) -> int:
        return of(self.parent)

    def own_traits(self) -> Traits:
        return {Behaviour.REGROUPS, Behaviour.FOLLOWS_SAMPLES, Behaviour.HAS_LARGE_STATE}

    def resume_cost(self) -> str:
        return resume_cost_of(self.name, self.parents[1])

    def open_cursor(self, run: Run, state: State) -> Cursor:
        # The second input is a lookup table, so neither the audit nor a later stage sees its items.
        table_run = replace(run.of_input(1 / 2).on_branch(1), watcher=None)
        # A state of format 2 has only "made", and no mark.
        state = state and {"input": None, "carry": None} | state
        table = SparseReplay(self.parents[1], table_run, state, self.buffer_size or 0)
        upstream, first, overflowed = unpack(table.carry, input=None, pairs=0, overflowed=False)
        parent = self.parent.cursor(run.of_input(1 / 2).on_branch(0), upstream)
        items, taken = tally(parent.items, first)
        waiting: dict[Any, tuple[int, Any]] = {}  # the table's items and their numbers, by key

        def partner(key: Any) -> Any:
            nonlocal overflowed
            while key not in waiting:
                if (entry := next(table.inputs, None)) is None:
                    raise self._unmatched(key, overflowed)
                if (other_key := self.other_key_fn(entry[1])) in waiting:
                    raise ValueError(f"ref_datapipe has the key {reprlib.repr(other_key)} twice")
                if self.buffer_size is not None and len(waiting) > self.buffer_size:
                    overflowed = True
                    del waiting[next(iter(waiting))]
                waiting[other_key] = entry
            return waiting.pop(key)[1]

        def pairs() -> Iterator[Any]:
            held, since_mark = set(table.listed), 0
            waiting.update({self.other_key_fn(e[1]): e for e in table.earlier() if e[0] in held})
            for item in items:
                other = partner(key := self.key_fn(item))
                merged = (item, other) if self.merge_fn is None else self.merge_fn(item, other)
                yield (key, merged) if self.keep_key else merged
                since_mark += 1
                interval = max(len(waiting), _PAIRS_BETWEEN_MARKS, table.interval)
                if since_mark >= interval and run.needs.states:
                    numbers, since_mark = [number for number, _ in waiting.values()], 0
                    carry = {"input": parent.state(), "pairs": taken(), "overflowed": overflowed}
                    table.mark_holding(numbers, numbers, carry)

        outputs, sample = outputs_of(pairs, self.name, taken, lambda: sample_of_input(0, parent))
        if draws := Draws.of(self, run):
            outputs = draws.each_output(outputs, lambda number: draws.of_consumer(first + number))
        return table.cursor(outputs, sample)

    def _unmatched(self, key: Any, overflowed: bool) -> BufferError:
        message = f"ref_datapipe has no item left with the key {reprlib.repr(key)}."
        if overflowed:
            message += (
                f" Some items were discarded at buffer_size={self.buffer_size}; pass "
                "buffer_size=None to keep all."
            )
        if self.parents[1].sharded:
            message += (
                " Another worker or rank may have that item: remove sharding_filter() from "
                "ref_datapipe."
            )
        return BufferError(message)


def rejoined(inputs: Sequence[Stage]) -> Stage | None:
    """Turn a zip of maps of one pipe, as after `unzip`, into one map, or else return None.

    The shared pipe then runs only once.
    """
    chains = list(map(_maps_below, inputs))
    shared = next(
        (candidate for candidate in chains[0] if all(candidate in chain for chain in chains)), None
    )
    if shared is None or len(inputs) < 2:
        return None
    return Map((shared,), _Branches([chain[: chain.index(shared)][::-1] for chain in chains]))


def _maps_below(stage: Stage) -> list[Any]:
    """List `stage` and the stages before it, back to the first that is not a plain map."""
    chain = [stage]
    while type(stage) is Map and not stage.skips:
        chain.append(stage := stage.parent)
    return chain


@dataclass(frozen=True)
class _Branches:
    """A function that runs several chains of maps on one item, and returns a tuple of results."""

    branches: list[list[Map]]

    __name__ = "zip"

    def __call__(self, item: Any) -> tuple[Any, ...]:
        results = []
        for maps in self.branches:
            results.append(item)
            for stage in maps:
                results[-1] = stage.apply_to(results[-1])
        return tuple(results)
