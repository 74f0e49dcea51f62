"""Resuming a stage that may hold some items for a whole epoch, as `groupby` does.

Such a stage may never be empty, so its marks also say which inputs it holds. A resume reads those
again, and jumps over the long runs of inputs between them. A counted input is asked only for
the items outside those runs, and any other is opened anew for each jump.
"""

import zlib
from base64 import b64decode, b64encode
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import nlargest
from itertools import accumulate, chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardpipes.core.cursor import Cursor, State, tally
from shardpipes.core.reading import Revisit
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import READ_IN_BULK, Behaviour, Effect, SourceTrait
from shardpipes.order.keys import span
from shardpipes.stages.replay import Replay

# The inputs between two saved states of a counted parent, and the fewest for any other.
_CHEAP_SPACING, _LEAST_SPACING = 16, 32
# How often a resume may jump in a parent that opens a file or refills a buffer each time.
_COSTLY_JUMPS = 8


class _Jump(NamedTuple):
    """A resume leaves the input before the number `left`, and goes on at `to`."""

    left: int
    to: int
    state: State  # the parent's state at `to`
    left_state: State = None  # its state at `left`, if its states count a counted stage's items


class SparseReplay(Replay):
    """A `Replay` whose transform may also set a mark while it holds items.

    The transform first rebuilds its buffer from `earlier()`, `listed` and `carry`, and then reads
    `inputs`. Both give pairs of an input's number and the input. `size` is that of its buffer.

    After `mark_holding`, the state's "input" is from before the oldest item that is held. The mark
    lies "read" inputs later. "jumps" only save time, so a state without them resumes alike.
    """

    def __init__(self, parent: Stage, run: Run, state: State, size: int) -> None:
        saved = state if isinstance(state, dict) else {}
        jumps = _loaded(saved["jumps"]) if "jumps" in saved else []

        def open_parent(run: Run, upstream: State) -> Cursor:
            revisits = jumps and jumps[0].left_state is not None
            return parent.cursor(run, _revisit(upstream or 0, jumps) if revisits else upstream)

        super().__init__(open_parent, run, state)
        self._stage, self._run = parent, run
        self._most_jumps = most_jumps(parent)
        self._spacing = _CHEAP_SPACING if self._most_jumps is None else max(size, _LEAST_SPACING)
        self._held = {name: saved[name] for name in ("read", "listed", "jumps") if name in saved}
        self.listed = unpacked(saved["listed"]) if self._held else []
        # The parent's states from which a resume could read, by the number of the next input.
        self._starts = {0: self._upstream}
        self._next_number: Callable[[], int] = lambda: 0
        self._earlier_count = saved.get("read", 0) - sum(jump.to - jump.left for jump in jumps)
        self.inputs = chain.from_iterable(self._stretches(jumps))

    def earlier(self) -> Iterator[tuple[int, Any]]:
        """Return the inputs that were held at the saved mark, in order, among some others."""
        return islice(self.inputs, self._earlier_count)

    def mark(self, carry: State = None) -> None:
        super().mark(carry)
        self._held, self._starts = {}, {self._next_number(): self._upstream}

    def mark_holding(self, held: Iterable[int], listed: Sequence[int], carry: State) -> None:
        """Record that a resume can start from here, given the inputs with the numbers `held`.

        It gets `carry` back, and as `listed` those of the numbers that it needs to tell the held
        inputs from the others. Call this only if the run needs states.
        """
        read, starts = self._next_number(), list(self._starts)
        # The last input is always read again, so that the parent can tell its last sample.
        stops = {
            starts[bisect_right(starts, number) - 1]: number + 1
            for number in sorted([*held, read - 1])
        }
        kept, ends = {*stops, starts[-1]}, {}
        if self._most_jumps is None and type(self._starts[starts[-1]]) is int:
            # A jump must then leave the input where the parent's state is known.
            following = dict(pairwise([*starts, starts[-1]]))
            stops = {start: following[start] for start in stops}
            kept, ends = {*kept, *stops.values()}, self._starts
        self._starts = {start: self._starts[start] for start in sorted(kept)}
        first = next(iter(stops))
        self._upstream, self.carry = self._starts[first], carry
        self._marked_at = self._output_count()
        self._held = {"read": read - first, "listed": packed(number - first for number in listed)}
        jumps = [
            _Jump(
                stops[before] - first, start - first, self._starts[start], ends.get(stops[before])
            )
            for before, start in pairwise(stops)
            if start - stops[before] >= self._spacing
        ]
        if jumps and self._most_jumps != 0:
            self._held["jumps"] = _saved(jumps)

    def _state(self) -> State:
        return super()._state() | self._held

    def _stretches(self, jumps: list[_Jump]) -> Iterator[Iterator[tuple[int, Any]]]:
        """Yield the numbered inputs in stretches, and save the parent's state between those."""
        number = 0
        for jump in jumps:
            yield from self._stretches_between(number, jump.left)
            if jump.left_state is None:
                self.parent = self._stage.cursor(self._run, jump.state)
            else:
                self._starts[jump.left] = jump.left_state
            self._starts[jump.to], number = jump.state, jump.to
        yield from self._stretches_between(number, None)

    def _stretches_between(
        self, start: int, stop: int | None
    ) -> Iterator[Iterator[tuple[int, Any]]]:
        items = self.parent.items if stop is None else islice(self.parent.items, stop - start)
        if not self._saves_states:
            yield enumerate(items, start)
            return
        items, self._next_number = tally(items, start)
        while True:
            yield enumerate(islice(items, self._spacing), start)
            if self._next_number() < (start := start + self._spacing):
                return
            self._starts[start] = self.parent.state()


def most_jumps(parent: Stage) -> int | None:
    """Return how often a resume may open `parent` anew, or None if it can jump without that."""
    # A user's stream may keep its position in itself, where two readers would disturb each other.
    if parent.upstream & {SourceTrait.STREAM, Behaviour.REPLAYS}:
        return 0
    while not parent.counted and parent.effect in (Effect.ONE_TO_ONE, Effect.FILTER):
        parent = parent.parent
    return None if parent.counted else _COSTLY_JUMPS


def resume_cost_of(name: str, parent: Stage) -> str:
    """Say for `explain()` what a stage with a `SparseReplay` of `parent` reads again."""
    if (jumps := most_jumps(parent)) == 0:
        return f"{name} reads its input again from the oldest item in its buffer"
    if jumps:
        return (
            f"{name} reads its input again from the oldest item in its buffer, except for the "
            f"{jumps} longest gaps between such items"
        )
    if parent.upstream & READ_IN_BULK:
        return f"{name} reads the items in its buffer again, from the blocks that hold them"
    return f"{name} reads the items in its buffer again"


def packed(numbers: Iterable[int]) -> str:
    """Return the numbers as a short text. A state travels with every batch, and may have many."""
    steps = " ".join(str(number - before) for before, number in pairwise(chain([0], numbers)))
    return b64encode(zlib.compress(steps.encode(), 1)).decode()


def unpacked(text: str) -> list[int]:
    """Return the numbers that `packed` was given."""
    return list(accumulate(map(int, zlib.decompress(b64decode(text)).split())))


def _revisit(start: int, jumps: list[_Jump]) -> Revisit:
    """Return the state in which a counted stage gives its items from `start` on, with the jumps."""
    starts = [start, *(jump.state for jump in jumps)]
    again = [span(start, jump.left_state) for start, jump in zip(starts, jumps, strict=False)]
    return Revisit(np.concatenate(again), starts[-1])


def _saved(jumps: list[_Jump]) -> State:
    """Return the jumps as JSON. If each would open the parent anew, only the longest stay."""
    if reopens := jumps[0].left_state is None:
        longest = nlargest(_COSTLY_JUMPS, jumps, key=lambda jump: jump.to - jump.left)
        jumps = sorted(longest, key=lambda jump: jump.left)
    lefts, targets, states, left_states = zip(*jumps, strict=True)
    saved: dict[str, State] = {"from": packed(lefts), "to": packed(targets)}
    if reopens:
        return saved | {"inputs": list(states)}
    return saved | {"inputs": packed(states), "left": packed(left_states)}


def _loaded(jumps: State) -> list[_Jump]:
    fields = (jumps[name] for name in ("from", "to", "inputs", "left") if name in jumps)
    return list(map(_Jump, *(unpacked(one) if isinstance(one, str) else one for one in fields)))
