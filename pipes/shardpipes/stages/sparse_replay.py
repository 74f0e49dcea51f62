"""Resuming a stage that may hold some items for a whole epoch, as `groupby` does.

Such a stage may never be empty, so its marks also say which inputs it holds. A resume reads those
again, and jumps over the long runs of inputs between them by opening the parent anew.
"""

import zlib
from base64 import b64decode, b64encode
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import nlargest
from itertools import accumulate, chain, islice, pairwise
from typing import Any

from shardpipes.core.cursor import State, tally
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import READ_IN_BULK, Behaviour, Effect, Role, SourceTrait
from shardpipes.stages.replay import Replay

# The inputs between two saved states of a parent that seeks cheaply, and the fewest for any other.
_CHEAP_SPACING, _LEAST_SPACING = 16, 32
# How often a resume may jump in a parent that reads a block or refills a buffer each time.
_COSTLY_JUMPS = 8
_COSTLY_TO_OPEN = READ_IN_BULK | {SourceTrait.CHUNKED, Role.BUCKETS}

# A jump leaves the input before one number, and goes on at another, where the parent has a state.
_Jump = tuple[int, int, State]


class SparseReplay(Replay):
    """A `Replay` whose transform may also set a mark while it holds items.

    The transform first rebuilds its buffer from `earlier()`, `listed` and `carry`, and then reads
    `inputs`. Both give pairs of an input's number and the input. `size` is that of its buffer.

    After `mark_holding`, the state's "input" is from before the oldest item that is held. The mark
    lies "read" inputs later. "jumps" only save time, so a state without them resumes alike.
    """

    def __init__(self, parent: Stage, run: Run, state: State, size: int) -> None:
        super().__init__(parent.cursor, run, state)
        self._stage, self._run = parent, run
        self._most_jumps = most_jumps(parent)
        self._spacing = _CHEAP_SPACING if self._most_jumps is None else max(size, _LEAST_SPACING)
        saved = state if isinstance(state, dict) else {}
        self._held = {name: saved[name] for name in ("read", "listed", "jumps") if name in saved}
        self.listed = unpacked(saved["listed"]) if self._held else []
        # The parent's states from which a resume could read, by the number of the next input.
        self._starts = {0: self._upstream}
        self._next_number: Callable[[], int] = lambda: 0
        jumps = _loaded(saved["jumps"]) if "jumps" in saved else []
        self._earlier_count = saved.get("read", 0) - sum(to - left for left, to, _ in jumps)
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
        self._starts = {start: self._starts[start] for start in (*stops, starts[-1])}
        first = next(iter(stops))
        self._upstream, self.carry = self._starts[first], carry
        self._marked_at = self._output_count()
        self._held = {"read": read - first, "listed": packed(number - first for number in listed)}
        jumps = [
            (stops[before] - first, start - first, self._starts[start])
            for before, start in pairwise(stops)
            if start - stops[before] >= self._spacing
        ]
        if jumps and self._most_jumps != 0:
            self._held["jumps"] = _saved(jumps, self._most_jumps)

    def _state(self) -> State:
        return super()._state() | self._held

    def _stretches(self, jumps: list[_Jump]) -> Iterator[Iterator[tuple[int, Any]]]:
        """Yield the numbered inputs in stretches, and save the parent's state between those."""
        number = 0
        for left, to, state in jumps:
            yield from self._stretches_between(number, left)
            self.parent, self._starts[to], number = self._stage.cursor(self._run, state), state, to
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
    """Return how often a resume may open `parent` anew, or None if that costs only a seek."""
    # A user's stream may keep its position in itself, where two readers would disturb each other.
    if parent.upstream & {SourceTrait.STREAM, Behaviour.REPLAYS}:
        return 0
    while not parent.counted and parent.effect in (Effect.ONE_TO_ONE, Effect.FILTER):
        parent = parent.parent
    return None if parent.counted and not parent.upstream & _COSTLY_TO_OPEN else _COSTLY_JUMPS


def resume_cost_of(name: str, parent: Stage) -> str:
    """Say for `explain()` what a stage with a `SparseReplay` of `parent` reads again."""
    if (jumps := most_jumps(parent)) == 0:
        return f"{name} reads its input again from the oldest item in its buffer"
    skipping = f", and all but the {jumps} longest gaps between them" if jumps else ""
    return f"{name} reads the items in its buffer again{skipping}"


def packed(numbers: Iterable[int]) -> str:
    """Return the numbers as a short text. A state travels with every batch, and may have many."""
    steps = " ".join(str(number - before) for before, number in pairwise(chain([0], numbers)))
    return b64encode(zlib.compress(steps.encode(), 1)).decode()


def unpacked(text: str) -> list[int]:
    """Return the numbers that `packed` was given."""
    return list(accumulate(map(int, zlib.decompress(b64decode(text)).split())))


def _saved(jumps: list[_Jump], most: int | None) -> State:
    """Return the jumps as JSON. Only the longest stay, unless all are cheap and small to store."""
    are_numbers = all(type(state) is int for _, _, state in jumps)
    if most or not are_numbers:
        longest = nlargest(most or _COSTLY_JUMPS, jumps, key=lambda jump: jump[1] - jump[0])
        jumps = sorted(longest, key=lambda jump: jump[0])
    lefts, targets, states = zip(*jumps, strict=True)
    inputs = packed(states) if are_numbers else list(states)
    return {"from": packed(lefts), "to": packed(targets), "inputs": inputs}


def _loaded(jumps: State) -> list[_Jump]:
    states = unpacked(inputs) if isinstance(inputs := jumps["inputs"], str) else inputs
    return list(zip(unpacked(jumps["from"]), unpacked(jumps["to"]), states, strict=True))
