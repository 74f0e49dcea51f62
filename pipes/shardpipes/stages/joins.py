"""What the stages with several inputs share. Over counted inputs they stay counted."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, pairwise, starmap
from operator import call
from typing import Any, TypeAlias

import numpy as np
import torch

from shardpipes.core.cursor import Cursor, Sample, State
from shardpipes.core.reading import MOST_LOOKAHEAD
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Traits
from shardpipes.core.view import Arrangement, Pacing, Samples, Shortcuts, View
from shardpipes.order.keys import Positions, derive, draws, span
from shardpipes.order.routing import groups, inverse

# From positions to the input that holds each, and the position in that input.
Route: TypeAlias = Callable[[Positions], tuple[Positions, Positions]]


@dataclass(frozen=True, eq=False)
class Join(Stage):
    @property
    def effect(self) -> Effect:
        return Effect.MERGE

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT}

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
    takes: Callable[[int], Any], which: Positions, inner: Positions, *, lazily: bool = False
) -> Iterator[Any]:
    """Item `inner[i]` of input `which[i]`, for each i, with one request to each input."""
    inputs = {
        one: _requested(lambda one=one, at=inner[places]: takes(one)(at), lazily)  # type: ignore[misc]
        for one, places in groups(which)
    }
    return map(next, map(inputs.__getitem__, which.tolist()))


def _requested(request: Callable[[], Iterator[Any]], lazily: bool) -> Iterator[Any]:
    """`lazily` makes the request only when its first item is due."""
    return chain.from_iterable(map(call, [request])) if lazily else request()


def routed_shortcuts(
    examples: Sequence[View], views: Callable[[int], View], route: Route, *, lazily: bool = False
) -> Shortcuts:
    """Those that all the inputs have. Whoever uses one makes sure that their columns agree."""

    def gather(positions: Positions, sizes: list[int]) -> Iterator[Any]:
        which, inner = route(positions)
        batch_of = span(0, len(sizes)).repeat(sizes)

        def request(one: int, places: Positions) -> Iterator[Any]:
            shares, own = np.bincount(batch_of[places]), views(one).shortcuts.gather
            assert own is not None
            return own(inner[places], shares[shares > 0].tolist())

        inputs = {one: _requested(partial(request, one, at), lazily) for one, at in groups(which)}

        def batch(start: int, stop: int) -> Any:
            ones, places = zip(*groups(which[start:stop]), strict=True)
            parts = [next(inputs[one]) for one in ones]
            return parts[0] if len(parts) == 1 else _joined(parts, inverse(np.concatenate(places)))

        return starmap(batch, pairwise([0, *accumulate(sizes)]))

    def gathered(positions: Positions) -> Iterator[Any]:
        return routed(lambda one: views(one).shortcuts.gathered, *route(positions), lazily=lazily)

    each = [view.shortcuts for view in examples]
    return Shortcuts(
        gather if all(one.gather for one in each) else None,
        gathered if all(one.gathered for one in each) else None,
        max(one.ahead for one in each),
    )


def _joined(parts: Sequence[Any], order: Positions) -> Any:
    """Gathered batches as one: blocks, tensors, or dicts or lists of tensors."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(list(parts))[torch.from_numpy(order)]
    if isinstance(first, dict):
        return {name: _joined([part[name] for part in parts], order) for name in first}
    if isinstance(first, list):
        return [_joined(column, order) for column in zip(*parts, strict=True)]
    return first.joined(parts).take(order)


def sample_of_input(which: int, cursor: Cursor) -> Sample:
    """The last sample of input `which`, kept apart from those of the others."""
    source, lap = cursor.sample()
    return derive(which, source), lap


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
        lambda at: routed(lambda one: views[one].take, *route(at)),
        identify,
        common_arrangement(views),
        common_pacing(views, stretch),
        routed_shortcuts(views, views.__getitem__, route),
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
