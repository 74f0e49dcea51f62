"""The stage behind `.concat()`."""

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
from shardpipes.order.routing import segment_of
from shardpipes.order.steps import ENDLESS
from shardpipes.stages.joins import Join, merged


class _Branch(NamedTuple):
    """The flattened inputs from `first` to `stop`, which are parent number `parent` of a concat."""

    first: int
    stop: int
    parent: int


@dataclass(frozen=True, eq=False)
class Concat(Join):
    """Implements `.concat()`: yields all items of each input, one input after another.

    `a.concat(b).concat(c)` runs as one stage with three inputs, so long chains don't recurse.
    """

    width: int = field(init=False)  # the number of inputs of the whole chain

    name = "concat"

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["width"] = sum(map(self._width_of, self.parents))

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Behaviour.CHAINS, Behaviour.PASSES_ON}

    def _absorbs(self, stage: Stage) -> TypeGuard["Concat"]:
        """Whether `stage` is a concat whose inputs this stage reads directly."""
        return isinstance(stage, Concat) and stage.counted == self.counted

    def _width_of(self, stage: Stage) -> int:
        return stage.width if self._absorbs(stage) else 1

    @cached_property
    def _flattened(self) -> tuple[list[Stage], list[_Branch]]:
        """The inputs of the whole chain, and its branches from the innermost to the outermost.

        A sample's identity depends on the branches that it passes through.
        """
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
        views = [stage.view(run) for stage in inputs]
        ends = accumulate(view.length for view in views)
        edges = np.array([0, *(min(end, ENDLESS) for end in ends)])

        def route(positions: Positions) -> tuple[Positions, Positions]:
            inputs = segment_of(edges, positions)
            return inputs, positions - edges[inputs]

        def mark(samples: Samples, inputs: Positions) -> None:
            for first, stop, parent in branches:
                inside = (first <= inputs) & (inputs < stop)
                samples[inside, 0] = draws(derive(parent), samples[inside, 0])

        view = merged(views, int(edges[-1]), route, 1, mark)
        if self.endless:
            return view
        sizes, files = zip(*(view.files_of_parts() for view in views), strict=True)
        firsts = accumulate((int(numbers.max(initial=-1)) + 1 for numbers in files), initial=0)
        renumbered = list(map(np.add, files, firsts))
        return view.arranged(parts=np.concatenate(sizes), files=np.concatenate(renumbered))

    def open_cursor(self, run: Run, state: State) -> Cursor:
        inputs, branches = self._flattened
        index, upstream = self._current_input(state)
        cursor = inputs[index].cursor(run.on_branch(index), upstream)
        path = lru_cache(1)(
            lambda index: [
                branch.parent for branch in branches if branch.first <= index < branch.stop
            ]
        )

        def in_turn() -> Iterator[Iterator[Any]]:
            nonlocal index, cursor
            yield cursor.items
            for stage in inputs[index + 1 :]:
                index, cursor = index + 1, stage.cursor(run.on_branch(index + 1), None)
                yield cursor.items

        def sample() -> Sample:
            source, lap = cursor.sample()
            for parent in path(index):
                source = derive(parent, source)
            return source, lap

        items = chain.from_iterable(in_turn())
        return Cursor(items, lambda: {"at": index, "input": cursor.state()}, sample)

    def _current_input(self, state: State) -> list[Any]:
        """The number of the current input, and that input's state.

        A state of format 1 is a nested list, with one level for each concat of the chain.
        """
        if not isinstance(state, list):
            return unpack(state, at=0, input=None)
        index = 0
        stage: Stage = self
        while state is not None and self._absorbs(stage):
            parent, state = state
            index, stage = (
                index + sum(map(self._width_of, stage.parents[:parent])),
                stage.parents[parent],
            )
        return [index, state]
