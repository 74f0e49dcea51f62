"""Helpers for stages that buffer items.

A state holds positions and never items, so such a stage resumes by reading its buffered items again
(`Replay`). `delaying` keeps track of which sample each buffered item is.
"""

from collections.abc import Callable, Iterator
from typing import Any

from shardpipes.core.cursor import Cursor, Sample, State, Transform, chunks, discard, tally, unpack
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
        discard(items, self._skip)
        return Cursor(items, self._state, sample or self._sample)

    def _state(self) -> State:
        made = self._output_count() - self._marked_at
        return {"input": self._upstream, "carry": self.carry, "made": made}

    def _sample(self) -> Sample:
        source, lap = self.parent.sample()
        return derive(source, self._output_count() - self._marked_at), lap
