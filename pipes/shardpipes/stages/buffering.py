"""The buffered shuffle over items whose number is unknown.

The state holds no items. It holds the parent's state from before the oldest item in the buffer
arrived, and a resume runs the buffer again from there.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor, State, discard, tally, unpack
from shardpipes.core.run import Run
from shardpipes.order.buffer import drain_order, slots
from shardpipes.stages.replay import holding

_FILLING = -1
# Stands for what a resumed buffer held at its mark. A pair, as `holding` may tag the items.
_DELIVERED = (None, (0, 0))


def buffered(
    open_parent: Callable[[Run, State], Cursor], run: Run, state: State, key: int, size: int
) -> Cursor:
    upstream, first_round, emitted = unpack(state, input=None, round=_FILLING, emitted=0)
    parent = open_parent(run, upstream)
    stride = max(size, 64)
    marks = {first_round: upstream}

    def shuffle(items: Iterator[Any]) -> Iterator[Any]:
        held = list(islice(items, size)) if first_round == _FILLING else [_DELIVERED] * size
        written_in = np.full(len(held), first_round)
        number, more = max(first_round, 0), len(held) == size
        while more:
            chosen = slots(key, size, number * stride, (number + 1) * stride)
            if run.needs.states:
                marks[number] = parent.state()
                for stale in range(next(iter(marks)), written_in.min()):
                    del marks[stale]
                written_in[chosen] = number
            arrivals, arrived = tally(islice(items, stride))
            for item, slot in zip(arrivals, chosen.tolist(), strict=False):
                out, held[slot] = held[slot], item
                yield out
            number, more = number + 1, arrived() == stride
        yield from map(held.__getitem__, drain_order(key, len(held)).tolist())

    shuffled = holding(parent, run, shuffle)
    replayed_from = max(first_round, 0) * stride
    items, count = tally(shuffled.items, replayed_from)
    discard(items, emitted - replayed_from)

    def current() -> State:
        oldest = next(iter(marks))
        return {"input": marks[oldest], "round": oldest, "emitted": count()}

    return Cursor(items, current, shuffled.sample)
