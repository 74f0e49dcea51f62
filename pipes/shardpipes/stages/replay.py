"""For stages that hold items back: keeping their identities, and finding them again on a resume."""

from collections.abc import Callable, Iterator
from typing import Any

from shardpipes.core.cursor import Cursor, Sample, State, Transform, chunks, discard, tally, unpack
from shardpipes.core.run import Run
from shardpipes.order.keys import derive


def holding(parent: Cursor, run: Run, transform: Transform) -> Cursor:
    """Add a transform that delays or reorders items; each keeps its identity.

    The result's `state` is still the parent's, so the caller replaces it.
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
    """Makes a transform resumable by running it again from its last mark.

    The transform calls `mark` whenever it holds no items. The state is the parent's state at
    the mark, what the transform carried there, and the number of outputs since.
    """

    def __init__(self, open_parent: Callable[[Run, State], Cursor], run: Run, state: State) -> None:
        self._upstream, self.carry, self._skip = unpack(state, input=None, carry=None, made=0)
        self.parent = open_parent(run, self._upstream)
        self._needed = run.needs.states or run.needs.samples
        self._tracked = run.needs.states
        self._marked_at = 0
        self._made: Callable[[], int] = lambda: 0

    def mark(self, carry: State = None) -> None:
        self.carry = carry
        if self._needed:
            self._upstream = self.parent.state() if self._tracked else None
            self._marked_at = self._made()

    def chunks(self, items: Iterator[Any], size: int) -> Iterator[list[Any]]:
        """Lists of `size` items, marked apart. `carry` is the number of the current one."""
        self.carry = self.carry or 0
        for chunk in chunks(items, size):
            yield chunk
            self.mark(self.carry + 1)

    def cursor(self, items: Iterator[Any], sample: Callable[[], Sample] | None = None) -> Cursor:
        if self._needed:
            items, self._made = tally(items)
        discard(items, self._skip)
        return Cursor(items, self._state, sample or self._sample)

    def _state(self) -> State:
        made = self._made() - self._marked_at
        return {"input": self._upstream, "carry": self.carry, "made": made}

    def _sample(self) -> Sample:
        source, lap = self.parent.sample()
        return derive(source, self._made() - self._marked_at), lap
