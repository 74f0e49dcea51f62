"""Helpers for stages that buffer items.

A state holds positions and never items, so such a stage resumes by reading its buffered items again
(`Replay`). `delaying` keeps track of which sample each buffered item is.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardpipes.core.cursor import Cursor, Sample, State, Transform, chunks, discard, tally, unpack
from shardpipes.core.reopening import are_equal
from shardpipes.core.run import Run
from shardpipes.order.keys import derive


def delaying(parent: Cursor, run: Run, transform: Transform) -> Cursor:
    """Apply a transform that delays or reorders items, so that each keeps its sample's identity.

    The transform must not look inside the items. The result's `state` is still the parent's, so the
    caller must replace it.
    """
    if not run.needs.samples:
        return parent.through(transform)
    last = (0, 0)

    def items() -> Iterator[Any]:
        nonlocal last
        for item, sample in transform((item, parent.sample()) for item in parent.items):
            last = sample
            yield item

    return Cursor(items(), parent.state, lambda: last)


class Replay:
    """Makes a transform resumable, by running it again from its last mark.

    The transform reads `parent.items`, and calls `mark` whenever it holds no items. The state
    consists of the parent's state at that mark, any JSON that the transform needs there (`carry`),
    and the number of outputs since the mark. A resume discards that many outputs.
    """

    def __init__(self, open_parent: Callable[[Run, State], Cursor], run: Run, state: State) -> None:
        self._upstream, self.carry, self._skip = unpack(state, input=None, carry=None, made=0)
        self.parent = open_parent(run, self._upstream)
        self._counts_outputs = run.needs.states or run.needs.samples
        self._saves_states = run.needs.states
        self._marked_at = 0
        self._output_count: Callable[[], int] = lambda: 0

    def mark(self, carry: State = None) -> None:
        """Record that the transform holds no items, so a resume can start from here."""
        self.carry = carry
        if self._counts_outputs:
            self._upstream = self.parent.state() if self._saves_states else None
            self._marked_at = self._output_count()

    def chunks(self, items: Iterator[Any], size: int) -> Iterator[list[Any]]:
        """Yield lists of `size` items, with a mark after each. `carry` is the list's number."""
        self.carry = self.carry or 0
        for chunk in chunks(items, size):
            yield chunk
            self.mark(self.carry + 1)

    def cursor(self, items: Iterator[Any], sample: Callable[[], Sample] | None = None) -> Cursor:
        """A cursor over the transform's outputs, without those delivered before the checkpoint."""
        if self._counts_outputs:
            items, self._output_count = tally(items)
        self._discard(items, self._skip)
        cursor = Cursor(items, self._state, sample or self._sample)

        def moved(state: State) -> Cursor | None:
            current = self._state()
            ahead = state["made"] - current["made"] if isinstance(state, dict) else -1
            if ahead < 0 or not self._aim_at(state, current):
                return None
            self._discard(items, ahead)
            return cursor

        return replace(cursor, moved=moved)

    def _aim_at(self, state: State, current: State) -> bool:
        """Prepare `_discard` for a later state, or return False if that has another mark."""
        return are_equal(state | {"made": 0}, current | {"made": 0})

    def _discard(self, items: Iterator[Any], count: int) -> None:
        discard(items, count)

    def _state(self) -> State:
        made = self._output_count() - self._marked_at
        return {"input": self._upstream, "carry": self.carry, "made": made}

    def _sample(self) -> Sample:
        source, lap = self.parent.sample()
        return derive(source, self._output_count() - self._marked_at), lap


class SeekingReplay(Replay):
    """A `Replay` whose transform can go straight to any output since its mark.

    Before each output, the transform sets `carry` to a number by which it can find that output. If
    it finds another number there when it starts or continues, it goes on with that one's output.
    """

    def _aim_at(self, state: State, current: State) -> bool:
        if is_same_mark := are_equal(state["input"], current["input"]):
            self.carry = state["carry"]
        return is_same_mark

    def _discard(self, items: Iterator[Any], count: int) -> None:
        # The last delivered output is made again, so that `sample` can identify it.
        passed = 0 if self.carry is None else max(count - 1, 0)
        self._marked_at -= passed
        discard(items, count - passed)
