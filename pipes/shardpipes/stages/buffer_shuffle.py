"""Shuffling an uncounted pipe through a buffer.

The buffer works in rounds of a fixed number of items. The state holds no items. It holds the
parent's state from the start of the round in which the oldest buffered item arrived, and a resume
runs the buffer again from there.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor, State, discard, tally, unpack
from shardpipes.core.run import Run
from shardpipes.order.buffer import BufferOrder, drain_order
from shardpipes.order.steps import ENDLESS
from shardpipes.stages.replay import delaying

_FILLING = -1  # the round in which the buffer is first filled
# After a resume, this placeholder fills the slots whose items were delivered before the
# checkpoint. It is a pair, because `delaying` may pass `(item, sample)` pairs through the buffer.
_DELIVERED = (None, (0, 0))


def buffer_shuffled(
    open_parent: Callable[[Run, State], Cursor],
    run: Run,
    state: State,
    key: int,
    size: int,
    kind: type[BufferOrder] = BufferOrder,
) -> Cursor:
    """Open the parent, and return a cursor that shuffles it through a buffer of `size` items."""
    upstream, first_round, emitted = unpack(state, input=None, round=_FILLING, emitted=0)
    parent = open_parent(run, upstream)
    slots = kind(key, size, ENDLESS).slots
    round_size = max(size, 64)
    round_states = {first_round: upstream}

    def shuffle(items: Iterator[Any]) -> Iterator[Any]:
        buffer = list(islice(items, size)) if first_round == _FILLING else [_DELIVERED] * size
        written_in_round = np.full(len(buffer), first_round)
        round_number, more = max(first_round, 0), len(buffer) == size
        while more:
            start = round_number * round_size
            chosen_slots = slots(start, start + round_size)
            if run.needs.states:
                round_states[round_number] = parent.state()
                for stale in range(next(iter(round_states)), written_in_round.min()):
                    del round_states[stale]
                written_in_round[chosen_slots] = round_number
            arrivals, arrived = tally(islice(items, round_size))
            for item, slot in zip(arrivals, chosen_slots.tolist(), strict=False):
                evicted, buffer[slot] = buffer[slot], item
                yield evicted
            round_number, more = round_number + 1, arrived() == round_size
        yield from map(buffer.__getitem__, drain_order(key, len(buffer)).tolist())

    shuffled = delaying(parent, run, shuffle)
    replayed_from = max(first_round, 0) * round_size
    items, count = tally(shuffled.items, replayed_from)
    discard(items, emitted - replayed_from)

    def current() -> State:
        oldest = next(iter(round_states))
        return {"input": round_states[oldest], "round": oldest, "emitted": count()}

    # Without the samples' identities, their places still tell them apart for `Draws`.
    return Cursor(items, current, shuffled.sample if run.needs.samples else lambda: (key, count()))
