"""Resuming a stage that may hold some items for a whole epoch, as `groupby` does.

Such a stage may never be empty, so its marks also say which inputs it holds. A resume reads those
again, and jumps over the long runs of inputs between them. A counted input is asked only for
the items outside those runs. Any other is opened anew for each jump, through `Reopening`.
"""

import json
import zlib
from base64 import b64decode, b64encode
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardpipes.core.cursor import Cursor, State, discard, tally
from shardpipes.core.graph import sources
from shardpipes.core.reading import Revisit
from shardpipes.core.reopening import Reopening
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import READ_IN_BULK, Behaviour, Effect, SourceTrait
from shardpipes.order.keys import span
from shardpipes.stages.replay import Replay

# The inputs between two saved states of a counted parent, and of any other for each of its sources.
_COUNTED_SPACING, _SPACING = 16, 32
# A gap must be this many times longer after each jump that made the parent read something twice.
_RESTART_FACTOR = 4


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
    It should let `interval` inputs pass between two marks, as a mark costs more the more is held.

    After `mark_holding`, the state's "input" is from before the oldest item that is held. The mark
    lies "read" inputs later. "jumps" only save time, so a state without them resumes alike.
    """

    def __init__(self, parent: Stage, run: Run, state: State, size: int) -> None:
        saved = state if isinstance(state, dict) else {}
        jumps = _loaded(saved["jumps"]) if "jumps" in saved else []
        if jumps and run.reopening:
            run.reopening.restarts += 1  # The parent is read from the oldest held item again.
        reopening = Reopening(parent, run) if jumps and jumps[0].left_state is None else None

        def open_parent(run: Run, upstream: State) -> Cursor:
            if reopening:
                return reopening.open(upstream)
            return parent.cursor(run, _revisit(upstream or 0, jumps) if jumps else upstream)

        super().__init__(open_parent, run, state)
        self._stage, self._size = parent, size
        self._is_counted, self._spacing = _is_counted(parent), _spacing(parent, size)
        self.interval = 0
        self._held = {name: saved[name] for name in ("read", "listed", "jumps") if name in saved}
        self.listed = unpacked(saved["listed"]) if self._held else []
        # The parent's states from which a resume could read, by the number of the next input.
        self._starts = {0: self._upstream}
        self._next_number: Callable[[], int] = lambda: 0
        # The last stretch goes on after the mark, so the parent's cursor for it is an ordinary one.
        last = jumps[-1].to if jumps else 0
        self._before_last = (
            self._reopened_stretches(jumps, reopening) if reopening else self._stretches(jumps)
        )
        self._last_count = saved.get("read", 0) - last
        self.inputs = chain.from_iterable(self._stretches_between(last, None))

    def earlier(self) -> Iterator[tuple[int, Any]]:
        """Return the inputs that were held at the saved mark, in order, among some others."""
        return chain(chain.from_iterable(self._before_last), islice(self.inputs, self._last_count))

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
        if self._is_counted and type(self._starts[starts[-1]]) is int:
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
        reach, replays = len(stops) * self._spacing, _replays(self._stage)
        # Numbers are quicker to pack than whole states.
        self.interval = min(reach, self._size) if ends or replays else 2 * reach
        if jumps and not replays:
            self._held["jumps"] = _saved(jumps)

    def _state(self) -> State:
        return super()._state() | self._held

    def _stretches(self, jumps: list[_Jump]) -> Iterator[Iterator[tuple[int, Any]]]:
        """Yield the numbered inputs before the last jump, from a parent that has a `Revisit`."""
        number = 0
        for jump in jumps:
            yield from self._stretches_between(number, jump.left)
            self._starts[jump.left] = jump.left_state
            self._starts[jump.to], number = jump.state, jump.to

    def _reopened_stretches(
        self, jumps: list[_Jump], reopening: Reopening
    ) -> Iterator[Iterator[tuple[int, Any]]]:
        """Like `_stretches`, for a parent that must be opened for each jump."""
        number = 0
        for jump in jumps:
            yield enumerate(islice(self.parent.items, jump.left - number), number)
            self._starts[jump.to], number = jump.state, jump.to
            if jump is jumps[-1]:
                self.parent = reopening.open_last(jump.state)
            elif jump.to - jump.left >= self._spacing * _RESTART_FACTOR**reopening.restarts:
                self.parent = reopening.open(jump.state)
            else:
                discard(self.parent.items, jump.to - jump.left)

    def _stretches_between(
        self, start: int, stop: int | None
    ) -> Iterator[Iterator[tuple[int, Any]]]:
        items = self.parent.items if stop is None else islice(self.parent.items, stop - start)
        if not self._saves_states:
            yield enumerate(items, start)
            return
        items, self._next_number = tally(items, start)
        numbered, spacing, state = enumerate(items, start), self._spacing, self.parent.state
        while True:
            yield islice(numbered, spacing)
            if self._next_number() < (start := start + spacing):
                return
            self._starts[start] = state()


def _replays(parent: Stage) -> bool:
    """Whether `parent` must not be opened more than once."""
    # A user's stream may keep its position in itself, where two readers would disturb each other.
    return bool(parent.upstream & {SourceTrait.STREAM, Behaviour.REPLAYS})


def _is_counted(parent: Stage) -> bool:
    """Whether `parent` is counted but for maps and filters, and so can take a `Revisit`."""
    while not parent.counted and parent.effect in (Effect.ONE_TO_ONE, Effect.FILTER):
        parent = parent.parent
    return parent.counted


def _spacing(parent: Stage, size: int) -> int:
    """Return the number of inputs between two saved states of `parent`."""
    if _is_counted(parent):
        return _COUNTED_SPACING
    if _replays(parent) or Behaviour.HAS_LARGE_STATE in parent.upstream:
        return max(size, _SPACING)
    return _SPACING * len(list(sources(parent)))


def resume_cost_of(name: str, parent: Stage) -> str:
    """Say for `explain()` what a stage with a `SparseReplay` of `parent` reads again."""
    if _replays(parent):
        return f"{name} reads its input again from the oldest item in its buffer"
    if not _is_counted(parent):
        return (
            f"{name} reads the items in its buffer again, and resumes its input after each long "
            "gap between them"
        )
    if parent.upstream & READ_IN_BULK:
        return f"{name} reads the items in its buffer again, from the blocks that hold them"
    return f"{name} reads the items in its buffer again"


def packed(numbers: Iterable[int]) -> str:
    """Return the numbers as a short text. A state travels with every batch, and may have many."""
    steps = " ".join(str(number - before) for before, number in pairwise(chain([0], numbers)))
    return _compressed(steps)


def unpacked(text: str) -> list[int]:
    """Return the numbers that `packed` was given."""
    return list(accumulate(map(int, _decompressed(text).split())))


def _revisit(start: int, jumps: list[_Jump]) -> Revisit:
    """Return the state in which a counted stage gives its items from `start` on, with the jumps."""
    starts = [start, *(jump.state for jump in jumps)]
    again = [span(start, jump.left_state) for start, jump in zip(starts, jumps, strict=False)]
    return Revisit(np.concatenate(again), starts[-1])


def _saved(jumps: list[_Jump]) -> State:
    """Return the jumps as JSON. The parent's states are much alike, and so compress well."""
    lefts, targets, states, left_states = zip(*jumps, strict=True)
    saved: dict[str, State] = {"from": packed(lefts), "to": packed(targets)}
    if left_states[0] is not None:
        return saved | {"inputs": packed(states), "left": packed(left_states)}
    try:
        return saved | {"states": _compressed(json.dumps(states, separators=(",", ":")))}
    except TypeError:  # They hold a user's own state.
        return saved | {"states": list(states)}


def _loaded(jumps: State) -> list[_Jump]:
    fields = [unpacked(jumps[name]) for name in ("from", "to", "inputs", "left") if name in jumps]
    if states := jumps.get("states"):
        fields.append(json.loads(_decompressed(states)) if isinstance(states, str) else states)
    return list(map(_Jump, *fields))


def _compressed(text: str) -> str:
    return b64encode(zlib.compress(text.encode(), 1)).decode()


def _decompressed(text: str) -> bytes:
    return zlib.decompress(b64decode(text))
