"""The base class and helpers of stages with several inputs, such as `concat`, `zip` and `mix`.

A join of counted inputs is counted. Its view maps each position to an input and to a position in
that input, with a `Route`.
"""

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
from shardpipes.core.places import marked
from shardpipes.core.reading import MOST_LOOKAHEAD
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Traits
from shardpipes.core.view import Arrangement, Pacing, Samples, Shortcuts, View
from shardpipes.order.keys import Positions, derive, draws, span
from shardpipes.order.routing import groups, inverse

# Maps output positions to two arrays: the number of each one's input, and its position there.
Route: TypeAlias = Callable[[Positions], tuple[Positions, Positions]]


@dataclass(frozen=True, eq=False)
class Join(Stage):
    """The base class of stages that read several parents."""

    @property
    def effect(self) -> Effect:
        return Effect.MERGE

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT}

    def views(self, run: Run) -> list[View]:
        return [parent.view(run) for parent in self.parents]

    def cursors(self, run: Run, states: State, weights: Sequence[float] = ()) -> list[Cursor]:
        """Open a cursor on each parent. `weights` divide the memory for blocks among them."""
        saved, weights = states or [None] * len(self.parents), weights or [1] * len(self.parents)
        total = math.fsum(weights)
        return [
            parent.cursor(run.of_input(weights[index] / total).on_branch(index), state)
            for index, (parent, state) in enumerate(zip(self.parents, saved, strict=True))
        ]


def routed(
    take_of: Callable[[int], Any], numbers: Positions, inner: Positions, *, lazily: bool = False
) -> Iterator[Any]:
    """Yield item `inner[i]` of input `numbers[i]` for each i, with one request to each input.

    `take_of` gives the `View.take` of the input with a given number.
    """
    inputs = {
        number: _requested(lambda n=number, wanted=inner[indices]: take_of(n)(wanted), lazily)  # type: ignore[misc]
        for number, indices in groups(numbers)
    }
    order = marked(numbers.tolist(), lambda index: inputs[int(numbers[index])])
    return map(next, map(inputs.__getitem__, order))


def _requested(request: Callable[[], Iterator[Any]], lazily: bool) -> Iterator[Any]:
    """Call `request` at once, or if `lazily`, only when its first item is needed."""
    return chain.from_iterable(map(call, [request])) if lazily else request()


def routed_shortcuts(
    examples: Sequence[View], views: Callable[[int], View], route: Route, *, lazily: bool = False
) -> Shortcuts:
    """The shortcuts of a joined view, which has only those that all of `examples` have.

    `views` gives the view of the input with a given number. The caller of a shortcut must make sure
    that the inputs have the same columns.
    """
    in_blocks = all(view.shortcuts.in_blocks for view in examples)

    def gather(positions: Positions, sizes: list[int]) -> Iterator[Any]:
        if in_blocks and len(sizes) > 1 and not lazily:  # Join and copy once for all the batches.
            edges, joined = [0, *accumulate(sizes)], gather(positions, [positions.size])
            return chain.from_iterable(block.cut(edges) for block in joined)
        numbers, inner = route(positions)
        batch_of = span(0, len(sizes)).repeat(sizes)

        def request(number: int, indices: Positions) -> Iterator[Any]:
            counts, gather_input = np.bincount(batch_of[indices]), views(number).shortcuts.gather
            assert gather_input is not None
            return gather_input(inner[indices], counts[counts > 0].tolist())

        inputs = {
            number: _requested(partial(request, number, indices), lazily)
            for number, indices in groups(numbers)
        }

        def batch(start: int, stop: int) -> Any:
            present, indices = zip(*groups(numbers[start:stop]), strict=True)
            parts = [next(inputs[number]) for number in present]
            return parts[0] if len(parts) == 1 else _joined(parts, inverse(np.concatenate(indices)))

        return starmap(batch, pairwise([0, *accumulate(sizes)]))

    def gathered(positions: Positions) -> Iterator[Any]:
        return routed(
            lambda number: views(number).shortcuts.gathered, *route(positions), lazily=lazily
        )

    return Shortcuts(
        gather if all(view.shortcuts.gather for view in examples) else None,
        gathered if all(view.shortcuts.gathered for view in examples) else None,
        max(view.shortcuts.ahead for view in examples),
        in_blocks=in_blocks,
    )


def _joined(parts: Sequence[Any], order: Positions) -> Any:
    """Concatenate blocks, tensors, or dicts or lists of tensors, and put the rows in `order`."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(list(parts))[torch.from_numpy(order)]
    if isinstance(first, dict):
        return {name: _joined([part[name] for part in parts], order) for name in first}
    if isinstance(first, list):
        return [_joined(column, order) for column in zip(*parts, strict=True)]
    return first.joined(parts).take(order)


def sample_of_input(number: int, cursor: Cursor) -> Sample:
    """The identity of the last sample of input `number`, made distinct from other inputs'."""
    source, lap = cursor.sample()
    return derive(number, source), lap


def _mark_with_input(samples: Samples, inputs: Positions) -> None:
    """Change the identities in `samples`, so that those from different inputs are distinct."""
    for number, indices in groups(inputs):
        samples[indices, 0] = draws(derive(number), samples[indices, 0])


def merged(
    views: Sequence[View],
    length: int,
    route: Route,
    spread: float,
    mark: Callable[[Samples, Positions], None] = _mark_with_input,
) -> View:
    """A view of `length` items that takes each item from the input that `route` names.

    `spread` is the factor by which the join may increase the distance between two items of one
    input. `mark` makes the identities of samples from different inputs distinct.
    """

    def identify(positions: Positions) -> Samples:
        inputs, inner = route(positions)
        samples = np.empty((positions.size, 2), dtype=np.uint64)
        for number, indices in groups(inputs):
            samples[indices] = views[number].identify(inner[indices])
        mark(samples, inputs)
        return samples

    return View(
        length,
        lambda positions: routed(lambda number: views[number].take, *route(positions)),
        identify,
        common_arrangement(views),
        common_pacing(views, spread),
        routed_shortcuts(views, views.__getitem__, route),
    )


def common_arrangement(views: Sequence[View]) -> Arrangement:
    """The arrangement of a view that joins `views`."""
    permutations = tuple(view.arrangement.permutations for view in views)
    lane_counts = (view.arrangement.lanes for view in views)
    return Arrangement(
        lanes=next((lanes for lanes in lane_counts if lanes is not None), None),
        follows_layout=any(view.arrangement.follows_layout for view in views),
        permutations=permutations if any(permutations) else (),
        block_size=min(view.arrangement.block_size for view in views),
        samples_per_item=max(view.arrangement.samples_per_item for view in views),
    )


def common_pacing(views: Sequence[View], spread: float) -> Pacing:
    """The pacing of a view that joins `views`. See `merged` for `spread`."""
    largest = max(view.arrangement.samples_per_item for view in views)

    def needed(view: View) -> int:
        """The join counts all items as its largest, which shortens the reach of smaller ones."""
        size = view.arrangement.samples_per_item
        own = min(view.pacing.lookahead, view.length * size)
        return own * largest // size if view.pacing.scattered else own

    lookahead, scattered = max(map(needed, views)), any(view.pacing.scattered for view in views)
    request_size = min(view.pacing.request_size for view in views)
    return Pacing(int(min(lookahead * spread, MOST_LOOKAHEAD)), request_size, scattered)
