"""concat. `a.concat(b).concat(c)` runs as one stage, however long the chain."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from shardpipes.core.cursor import Cursor, Sample, State, unpack
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Traits
from shardpipes.core.view import Samples, View
from shardpipes.order.keys import Positions, derive, draws
from shardpipes.order.routing import piece_of
from shardpipes.order.steps import ENDLESS
from shardpipes.stages.joins import Join, merged


class _Branch(NamedTuple):
    """The inputs from `first` to `stop` are parent `which` of one concat in the chain."""

    first: int
    stop: int
    which: int


@dataclass(frozen=True, eq=False)
class Concat(Join):
    width: int = field(init=False)  # the inputs of the whole chain

    name = "concat"

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["width"] = sum(map(self._width_of, self.parents))

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Behaviour.CHAINS, Behaviour.PASSES_ON}

    def _absorbs(self, stage: Stage) -> TypeGuard["Concat"]:
        return isinstance(stage, Concat) and stage.counted == self.counted

    def _width_of(self, stage: Stage) -> int:
        return stage.width if self._absorbs(stage) else 1

    @cached_property
    def _flattened(self) -> tuple[list[Stage], list[_Branch]]:
        """The inputs, and the nesting from the inside out, on which samples' identities depend."""
        inputs: list[Stage] = []
        branches: list[_Branch] = []
        waiting: list[Stage] = [self]
        while waiting:
            if not self._absorbs(stage := waiting.pop()):
                inputs.append(stage)
                continue
            edges = list(accumulate(map(self._width_of, stage.parents), initial=len(inputs)))
            branches += map(_Branch, edges, edges[1:], range(len(stage.parents)))
            waiting += reversed(stage.parents)
        return inputs, branches[::-1]

    def open_view(self, run: Run) -> View:
        inputs, branches = self._flattened
        views = [one.view(run) for one in inputs]
        ends = accumulate(view.length for view in views)
        edges = np.array([0, *(min(end, ENDLESS) for end in ends)])

        def route(positions: Positions) -> tuple[Positions, Positions]:
            inputs = piece_of(edges, positions)
            return inputs, positions - edges[inputs]

        def mark(samples: Samples, inputs: Positions) -> None:
            for first, stop, which in branches:
                inside = (first <= inputs) & (inputs < stop)
                samples[inside, 0] = draws(derive(which), samples[inside, 0])

        view = merged(views, int(edges[-1]), route, 1, mark)
        if self.endless:
            return view
        sizes, files = zip(*(view.files_of_parts() for view in views), strict=True)
        firsts = accumulate((int(one.max(initial=-1)) + 1 for one in files), initial=0)
        renumbered = list(map(np.add, files, firsts))
        return view.arranged(parts=np.concatenate(sizes), files=np.concatenate(renumbered))

    def open_cursor(self, run: Run, state: State) -> Cursor:
        inputs, branches = self._flattened
        at, upstream = self._place(state)
        cursor = inputs[at].cursor(run, upstream)
        path = lru_cache(1)(
            lambda at: [one.which for one in branches if one.first <= at < one.stop]
        )

        def in_turn() -> Iterator[Iterator[Any]]:
            nonlocal at, cursor
            yield cursor.items
            for stage in inputs[at + 1 :]:
                at, cursor = at + 1, stage.cursor(run, None)
                yield cursor.items

        def sample() -> Sample:
            source, lap = cursor.sample()
            for which in path(at):
                source = derive(which, source)
            return source, lap

        items = chain.from_iterable(in_turn())
        return Cursor(items, lambda: {"at": at, "input": cursor.state()}, sample)

    def _place(self, state: State) -> list[Any]:
        """The number of the current input, and its state. Format 1 had a level for each concat."""
        if not isinstance(state, list):
            return unpack(state, at=0, input=None)
        at = 0
        stage: Stage = self
        while state is not None and self._absorbs(stage):
            which, state = state
            at, stage = at + sum(map(self._width_of, stage.parents[:which])), stage.parents[which]
        return [at, state]
