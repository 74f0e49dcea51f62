"""Stages with several inputs. Over counted inputs they stay counted."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, count
from typing import Any, Literal, TypeAlias

import numpy as np

from shardpipes.errors import PipeOrderError
from shardpipes.order.keys import Positions, derive, draws, span
from shardpipes.order.mixing import Interleaving
from shardpipes.order.routing import groups, piece_of
from shardpipes.order.steps import ENDLESS
from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.cursor import Cursor, Replay, Sample, State, tally
from shardpipes.stages.run import Run
from shardpipes.stages.shuffle import AnyShuffle
from shardpipes.stages.view import MOST_LOOKAHEAD, Samples, View, routed

Stop: TypeAlias = Literal["first", "all", "never"]
Route: TypeAlias = Callable[[Positions], tuple[Positions, Positions]]

_DRAWS_AT_ONCE = 1024
_END = object()


def _joined(views: Sequence[View], length: int, route: Route, stretch: float, **more: Any) -> View:
    """`stretch` is how much further apart an input's neighbours may lie in the output."""

    def identify(positions: Positions) -> Samples:
        inputs, inner = route(positions)
        samples = np.empty((positions.size, 2), dtype=np.uint64)
        for which, places in groups(inputs):
            samples[places] = views[which].identify(inner[places])
            samples[places, 0] = draws(derive(which), samples[places, 0])
        return samples

    return View(
        length,
        lambda at: routed(views.__getitem__, *route(at)),
        identify,
        **_reading(views, stretch) | more,
    )


def _reading(views: Sequence[View], stretch: float) -> dict[str, Any]:
    orderings = tuple(view.ordering for view in views)
    return {
        "lanes": next((view.lanes for view in views if view.lanes is not None), None),
        "lookahead": int(min(max(view.lookahead for view in views) * stretch, MOST_LOOKAHEAD)),
        "request_size": min(view.request_size for view in views),
        "block_size": min(view.block_size for view in views),
        "grain": max(view.grain for view in views),
        "ordering": orderings if any(orderings) else (),
    }


def _from_input(which: int, cursor: Cursor) -> Sample:
    source, lap = cursor.sample()
    return derive(which, source), lap


@dataclass(frozen=True, eq=False)
class _Join(Stage):
    @property
    def effect(self) -> Effect:
        return Effect.MERGE

    @property
    def keeps_count(self) -> bool:
        return True

    def _views(self, run: Run) -> list[View]:
        return [parent.view(run) for parent in self.parents]

    def _cursors(self, run: Run, states: State) -> list[Cursor]:
        saved = states or [None] * len(self.parents)
        return [parent.cursor(run, one) for parent, one in zip(self.parents, saved, strict=True)]

    def _zipped(self, run: Run, states: State, strict: bool = False) -> Cursor:
        cursors = self._cursors(run, states)
        rows = zip(*(cursor.items for cursor in cursors), strict=strict)
        return Cursor(rows, lambda: [cursor.state() for cursor in cursors], cursors[0].sample)


@dataclass(frozen=True, eq=False)
class Concat(_Join):
    name = "concat"

    def view(self, run: Run) -> View:
        views = self._views(run)
        edges = np.array(
            [0, *(min(end, ENDLESS) for end in accumulate(one.length for one in views))]
        )
        sizes, files = zip(*(view.files_of_parts() for view in views), strict=True)
        firsts = accumulate((int(one.max(initial=-1)) + 1 for one in files), initial=0)
        parts = {
            "parts": np.concatenate(sizes),
            "files": np.concatenate(list(map(np.add, files, firsts))),
        }

        def route(positions: Positions) -> tuple[Positions, Positions]:
            inputs = piece_of(edges, positions)
            return inputs, positions - edges[inputs]

        return _joined(views, int(edges[-1]), route, 1, **({} if self.endless else parts))

    def open(self, run: Run, state: State) -> Cursor:
        which, upstream = state or (0, None)
        cursor = self.parents[which].cursor(run, upstream)

        def inputs() -> Iterator[Iterator[Any]]:
            nonlocal which, cursor
            yield cursor.items
            for parent in self.parents[which + 1 :]:
                which, cursor = which + 1, parent.cursor(run, None)
                yield cursor.items

        items = chain.from_iterable(inputs())
        return Cursor(items, lambda: [which, cursor.state()], lambda: _from_input(which, cursor))


@dataclass(frozen=True, eq=False)
class Mux(_Join):
    name = "mux"

    @property
    def effect(self) -> Effect:
        return Effect.OPAQUE  # split earlier, each consumer would stop at its own shortest input

    @property
    def regroups(self) -> bool:
        return not self.counted

    @cached_property
    def endless(self) -> bool:
        return all(parent.endless for parent in self.parents)

    def view(self, run: Run) -> View:
        views = self._views(run)
        width = len(views)
        length = min(min(view.length for view in views) * width, ENDLESS)
        return _joined(views, length, lambda at: (at % width, at // width), width)

    def open(self, run: Run, state: State) -> Cursor:
        replay = Replay(self._zipped, run, state)
        return replay.cursor(
            chain.from_iterable(row for [row] in replay.chunks(replay.parent.items, 1))
        )


@dataclass(frozen=True, eq=False)
class Zip(Mux):
    name = "zip"

    @property
    def regroups(self) -> bool:
        return False

    def check(self) -> None:
        shuffles = {
            tuple(
                one.call()
                for one in parent.walk()
                if isinstance(one, AnyShuffle) or (one.varies and not one.parents)
            )
            for parent in self.parents
        }
        if len(shuffles) > 1:
            raise _misaligned("are not shuffled alike")
        if self.sharded and not self.counted:
            kinds = {parent.counted for parent in self.parents}
            unsure = any(
                not one.keeps_count and (one.parents or one.sharded) for one in self.walk()
            )
            if unsure or len(kinds) > 1:
                raise _misaligned("are each split in their own way")
        if not self.counted and any(one.varies for one in self.sources()):
            raise _misaligned("are files that are each shuffled in their own way")

    def view(self, run: Run) -> View:
        views = self._views(run)
        if len({view.ordering for view in views}) > 1:
            raise _misaligned(f"have different orders (lengths {[one.length for one in views]})")
        return views[0].yielding(
            lambda at: zip(*(view.take(at) for view in views), strict=True),
            length=min(view.length for view in views),
            parts=views[0].parts if len({view.length for view in views}) == 1 else None,
            **_reading(views, 1) | {"ordering": views[0].ordering},
        )

    def open(self, run: Run, state: State) -> Cursor:
        # Buffers of one seed give one order only for inputs of one length.
        return self._zipped(run, state, any(isinstance(one, AnyShuffle) for one in self.walk()))


def _misaligned(why: str) -> PipeOrderError:
    return PipeOrderError(
        f"the inputs of zip {why}, so their items would not belong together. "
        "Zip them first, and shuffle and shard the result."
    )


@dataclass(frozen=True, eq=False)
class Mix(_Join):
    """All weights are above 0. For `stop="never"` the inputs are cycles."""

    weights: Sequence[float]
    seed: int | None
    stop: Stop

    name = "mix"

    @property
    def varies(self) -> bool:
        return True

    @property
    def keeps_count(self) -> bool:
        # An endless order can't be cut into lanes, so each consumer mixes its own files instead.
        return not (self.endless and any(source.sequential for source in self.sources()))

    @cached_property
    def endless(self) -> bool:
        return (all if self.stop == "first" else any)(parent.endless for parent in self.parents)

    def arguments(self) -> dict[str, Any]:
        return {"weights": list(self.weights), "stop": self.stop, "seed": self.seed}

    def advice(self, run: Run) -> Iterator[str]:
        if self.counted and self.stop == "first" and not self.view(run).length:
            yield "an input of mix is empty, so with stop='first' the mix is too; try stop='all'"

    def _key(self, run: Run) -> int:
        return run.key(self.seed, self.name, sum(isinstance(one, Mix) for one in self.walk()))

    def view(self, run: Run) -> View:
        views, first = self._views(run), self.stop == "first" and not self.endless
        lengths = [view.length for view in views]
        order = Interleaving(self._key(run), lengths, self.weights, until_first=first)
        return _joined(views, order.length, order, sum(self.weights) / min(self.weights))

    def open(self, run: Run, state: State) -> Cursor:
        states, done, spent = state or (None, 0, ())
        cursors, spent, which = self._cursors(run, states), list(spent), 0
        key = derive(self._key(run), run.consumer if self.sharded else 0)
        blocks = (
            draws(key, span(at, at + _DRAWS_AT_ONCE)) / 2.0**64
            for at in count(done, _DRAWS_AT_ONCE)
        )
        chances, drawn = tally(chain.from_iterable(block.tolist() for block in blocks), done)

        def items() -> Iterator[Any]:
            nonlocal which
            while left := [one for one in range(len(cursors)) if one not in spent]:
                if spent and self.stop == "first":
                    return
                edges = list(accumulate(self.weights[one] for one in left))
                for chance in chances:
                    which = left[min(bisect_right(edges, chance * edges[-1]), len(left) - 1)]
                    if (item := next(cursors[which].items, _END)) is _END:
                        spent.append(which)
                        break
                    yield item

        def current() -> State:
            return [[cursor.state() for cursor in cursors], drawn(), list(spent)]

        return Cursor(items(), current, lambda: _from_input(which, cursors[which]))
