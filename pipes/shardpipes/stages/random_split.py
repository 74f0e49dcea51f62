"""The stages behind `.random_split()`. Each stage yields one of the subsets.

Which samples go into which subset must never change between releases, or users would validate their
models on data that they trained on.
"""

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
    """The base class of the stages that yield one subset of a `.random_split()`."""

    weights: Sequence[float]
    subset: int  # the index of this subset in `weights`
    split_seed: int

    name = "random_split"

    @property
    def effect(self) -> Effect:
        return Effect.FILTER

    def arguments(self) -> dict[str, Any]:
        return {"weights": list(self.weights), "split_seed": self.split_seed, "subset": self.subset}

    def _filtered(self, parent: Cursor, hashed: Callable[[Any], int]) -> Cursor:
        """Keep the items whose 64-bit hash falls into this subset's range."""
        edges = splitting.cuts(1 << 64, self.weights)
        return parent.through(
            lambda items: (
                item for item in items if bisect_right(edges, hashed(item)) - 1 == self.subset
            )
        )


@dataclass(frozen=True, eq=False)
class SubsetByPosition(_Subset):
    """Implements `.random_split()` without `key=`: selects samples by position.

    With `by_index` it selects an exact number of indices. Otherwise it filters by a hash of each
    sample's position in its source, so the subset's size is approximate.
    """

    by_index: bool  # whether the input is counted, and has the same order in every epoch

    @property
    def effect(self) -> Effect:
        return Effect.BARRIER if self.by_index else Effect.FILTER

    def own_traits(self) -> Traits:
        traits = {
            Behaviour.NEEDS_SAMPLES,
            Behaviour.NEEDS_FIXED_SAMPLES,
            Behaviour.SELECTS_BY_POSITION,
            Behaviour.PASSES_ON,
        }
        if self.by_index:
            traits.add(Behaviour.KEEPS_COUNT)
        return traits

    def advice(self, run: Run) -> Iterator[str]:
        if run.consumer.count > 1 and splits_itself(self):
            yield (
                "random_split chooses samples by their position, but this source gives each "
                "worker different samples (presharded=). So the subsets overlap unless all "
                "loaders have the same number of ranks, num_workers and lanes=. Pass key= to "
                "random_split."
            )

    @property
    def _key(self) -> int:
        # The key includes the number of splits so far, so that a split of a subset differs from it.
        depth = sum(isinstance(stage, SubsetByPosition) for stage in walk(self))
        return derive(self.name, self.split_seed, depth)

    def open_view(self, run: Run) -> View:
        source = self.parent.view(run)
        subset = splitting.Subset(self._key, source.length, self.weights, self.subset)
        if (parts := source.arrangement.parts) is not None:
            parts = np.diff(subset.count_below(edges_of(parts)))
        return replace(source.reindexed(subset, parts=parts), length=subset.length)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        parent, key = self.parent.cursor(run, state), self._key
        return self._filtered(parent, lambda item: derive(key, parent.sample()[0]))


@dataclass(frozen=True, eq=False)
class SubsetByKey(_Subset):
    """Implements `.random_split(key=)`: selects items by a hash of `key_fn(item)`.

    An item therefore stays in its subset wherever it is stored.
    """

    key_fn: Callable[[Any], Any]

    def own_traits(self) -> Traits:
        return set()

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"by": "key"}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        # A subset that is split again, with the same seed and key, needs hashes of its own.
        depth: int = fold(
            self, lambda earlier, depths: max([0, *depths]) + isinstance(earlier, SubsetByKey)
        )
        key, stage = derive(self.name, "key", self.split_seed, depth), label(self.name, self.key_fn)
        return self._filtered(
            self.parent.cursor(run, state),
            lambda item: derive(key, _key_text(call(stage, self.key_fn, item))),
        )


def _key_text(key: Any) -> str:
    """The text that is hashed for a key.

    7, 7.0, "7" and b"7" give the same text, because an id's type depends on its file's format.
    """
    if hasattr(key, "tolist"):
        key = key.tolist()
    if isinstance(key, tuple | list):
        return f"({','.join(map(_key_text, key))})"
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
