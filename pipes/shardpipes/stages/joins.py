"""What the stages with several inputs share. Over counted inputs they stay counted."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import call
from typing import Any, TypeAlias

import numpy as np

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.reading import MOST_LOOKAHEAD
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Effect, Trait
from shardpipes.core.view import Arrangement, Pacing, Samples, View
from shardpipes.order.keys import Positions, derive, draws
from shardpipes.order.routing import groups

# From positions to the input that holds each, and the position in that input.
Route: TypeAlias = Callable[[Positions], tuple[Positions, Positions]]


@dataclass(frozen=True, eq=False)
class Join(Stage):
    @property
    def effect(self) -> Effect:
        return Effect.MERGE

    def own_traits(self) -> Trait:
        return Trait.KEEPS_COUNT

    def views(self, run: Run) -> list[View]:
        return [parent.view(run) for parent in self.parents]

    def cursors(self, run: Run, states: State, weights: Sequence[float] = ()) -> list[Cursor]:
        saved, weights = states or [None] * len(self.parents), weights or [1] * len(self.parents)
        total = math.fsum(weights)
        return [
            parent.cursor(run.of_input(weight / total), state)
            for parent, state, weight in zip(self.parents, saved, weights, strict=True)
        ]


def routed(
    views: Callable[[int], View], which: Positions, inner: Positions, *, lazily: bool = False
) -> Iterator[Any]:
    """Item `inner[i]` of view `which[i]`, for each i, with one request to each view.

    `lazily` makes each request only when its first item is due.
    """

    def take(one: int, places: Positions) -> Iterator[Any]:
        return views(one).take(inner[places])

    def later(one: int, places: Positions) -> Iterator[Any]:
        return chain.from_iterable(map(call, [partial(take, one, places)]))

    inputs = {one: (later if lazily else take)(one, places) for one, places in groups(which)}
    return map(next, map(inputs.__getitem__, which.tolist()))


def marked_with_input(samples: Samples, inputs: Positions) -> None:
    """Keep the samples of different inputs apart."""
    for which, places in groups(inputs):
        samples[places, 0] = draws(derive(which), samples[places, 0])


def merged(
    views: Sequence[View],
    length: int,
    route: Route,
    stretch: float,
    mark: Callable[[Samples, Positions], None] = marked_with_input,
) -> View:
    """`stretch` is how much further apart an input's neighbours may lie in the output."""

    def identify(positions: Positions) -> Samples:
        inputs, inner = route(positions)
        samples = np.empty((positions.size, 2), dtype=np.uint64)
        for which, places in groups(inputs):
            samples[places] = views[which].identify(inner[places])
        mark(samples, inputs)
        return samples

    return View(
        length,
        lambda at: routed(views.__getitem__, *route(at)),
        identify,
        common_arrangement(views),
        common_pacing(views, stretch),
    )


def common_arrangement(views: Sequence[View]) -> Arrangement:
    each = [view.arrangement for view in views]
    permutations = tuple(one.permutations for one in each)
    return Arrangement(
        lanes=next((one.lanes for one in each if one.lanes is not None), None),
        follows_layout=any(one.follows_layout for one in each),
        permutations=permutations if any(permutations) else (),
        block_size=min(one.block_size for one in each),
        samples_per_item=max(one.samples_per_item for one in each),
    )


def common_pacing(views: Sequence[View], stretch: float) -> Pacing:
    sizes = (view.length * view.arrangement.samples_per_item for view in views)
    lookahead = max(map(min, (view.pacing.lookahead for view in views), sizes)) * stretch
    request_size = min(view.pacing.request_size for view in views)
    return Pacing(int(min(lookahead, MOST_LOOKAHEAD)), request_size)
