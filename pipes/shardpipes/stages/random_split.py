"""One of `random_split`'s subsets. Which samples it holds is a format: users train on it."""

import os
import reprlib
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import fold, splits_itself, walk
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Traits
from shardpipes.core.user_code import call, label
from shardpipes.core.view import View
from shardpipes.order import splitting
from shardpipes.order.keys import derive
from shardpipes.order.routing import edges_of


@dataclass(frozen=True, eq=False)
class _Subset(Stage):
    weights: Sequence[float]
    which: int
    split_seed: int

    name = "random_split"

    @property
    def effect(self) -> Effect:
        return Effect.FILTER

    def arguments(self) -> dict[str, Any]:
        return {"weights": list(self.weights), "split_seed": self.split_seed, "subset": self.which}

    def _keeping(self, parent: Cursor, hashed: Callable[[Any], int]) -> Cursor:
        edges = splitting.cuts(1 << 64, self.weights)
        return parent.through(
            lambda items: (
                item for item in items if bisect_right(edges, hashed(item)) - 1 == self.which
            )
        )


@dataclass(frozen=True, eq=False)
class SubsetByPlace(_Subset):
    """Exact over indices, and by a hash of the sample's place in its source if not."""

    by_index: bool

    @property
    def effect(self) -> Effect:
        return Effect.BARRIER if self.by_index else Effect.FILTER

    def own_traits(self) -> Traits:
        counted = {Behaviour.KEEPS_COUNT} if self.by_index else set()
        needs = {Behaviour.NEEDS_SAMPLES, Behaviour.NEEDS_FIXED_SAMPLES}
        return needs | {Behaviour.SELECTS_BY_PLACE, Behaviour.PASSES_ON} | counted

    def advice(self, run: Run) -> Iterator[str]:
        if run.consumer.count > 1 and splits_itself(self):
            yield (
                "random_split goes by places in a stream that splits itself, so the subsets "
                "overlap unless all loaders have the same ranks, workers and lanes. Give it key=."
            )

    @property
    def _key(self) -> int:
        depth = sum(isinstance(one, SubsetByPlace) for one in walk(self))
        return derive(self.name, self.split_seed, depth)

    def open_view(self, run: Run) -> View:
        source = self.parent.view(run)
        subset = splitting.Subset(self._key, source.length, self.weights, self.which)
        if (parts := source.arrangement.parts) is not None:
            parts = np.diff(subset.count_below(edges_of(parts)))
        return replace(source.reindexed(subset, parts=parts), length=subset.length)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        parent, key = self.parent.cursor(run, state), self._key
        return self._keeping(parent, lambda item: derive(key, parent.sample()[0]))


@dataclass(frozen=True, eq=False)
class SubsetByKey(_Subset):
    """By a hash of what `key_fn` makes of the item, wherever that item is stored."""

    key_fn: Callable[[Any], Any]

    def own_traits(self) -> Traits:
        return set()

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"by": "key"}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        # A subset that is split again, with the same seed and key, needs hashes of its own.
        depth: int = fold(self, lambda one, below: max([0, *below]) + isinstance(one, SubsetByKey))
        key, stage = derive(self.name, "key", self.split_seed, depth), label(self.name, self.key_fn)
        return self._keeping(
            self.parent.cursor(run, state),
            lambda item: derive(key, _text(call(stage, self.key_fn, item))),
        )


def _text(key: Any) -> str:
    """The same for 7, 7.0, "7" and b"7", as an id's type depends on the format of its file."""
    if hasattr(key, "tolist"):
        key = key.tolist()
    if isinstance(key, tuple | list):
        return f"({','.join(map(_text, key))})"
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        key = int(key)
    if isinstance(key, int | float | os.PathLike | uuid.UUID):
        key = str(key)
    if isinstance(key, str):
        key = key.encode(errors="surrogatepass")
    if not isinstance(key, bytes):
        raise TypeError(
            "random_split's key must return a str, bytes, a number or a tuple of them, "
            f"not {reprlib.repr(key)}"
        )
    return key.hex()
