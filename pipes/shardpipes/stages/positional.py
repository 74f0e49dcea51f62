"""The stages that depend on an item's position: `enumerate`, `header`, `take` and `skip`.

Positions count the items of all ranks and workers together.
"""

from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor, State, tally, unpack
from shardpipes.core.graph import share_number
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Traits
from shardpipes.core.view import View


@dataclass(frozen=True, eq=False)
class _Positional(Stage):
    """The base class of stages that depend on an item's position among all consumers' items."""

    def _input_view(self, run: Run) -> View:
        """The parent's view. Fixed lanes are interleaved, so their order holds on any layout."""
        source = self.parent.view(run)
        return source.interleaved(run) if isinstance(source.arrangement.lanes, int) else source


@dataclass(frozen=True, eq=False)
class Enumerate(_Positional):
    """Implements `.enumerate()`: yields `(index, item)`, counting from `start`."""

    start: int

    name = "enumerate"

    def own_traits(self) -> Traits:
        return {
            Behaviour.KEEPS_COUNT,
            Behaviour.REGROUPS,
            Behaviour.FOLLOWS_SAMPLES,
            Behaviour.KEEPS_POSITIONS,
        }

    def open_view(self, run: Run) -> View:
        source = self._input_view(run)
        return source.yielding(
            lambda positions: zip(
                (positions + self.start).tolist(), source.take(positions), strict=True
            )
        )

    def open_cursor(self, run: Run, state: State) -> Cursor:
        upstream, done = unpack(state, input=None, taken=0)
        parent = self.parent.cursor(run, upstream)
        share, shares = share_number(self, run.consumer)
        items, taken = tally(parent.items, done)
        numbered = zip(count(self.start + share + done * shares, shares), items)
        return Cursor(numbered, lambda: {"input": parent.state(), "taken": taken()}, parent.sample)


@dataclass(frozen=True, eq=False)
class Header(_Positional):
    """Implements `.header()` and `.take()`: stops after `limit` items over all consumers."""

    limit: int

    name = "header"

    def own_traits(self) -> Traits:
        return {
            Behaviour.KEEPS_COUNT,
            Behaviour.CUTS_SHORT,
            Behaviour.PASSES_ON,
            Behaviour.KEEPS_POSITIONS,
        }

    def never_ends(self) -> bool:
        return False

    def keeps_ranks_even(self, ranks: int) -> bool:
        return not self.sharded or self.limit % ranks == 0

    def arguments(self) -> dict[str, Any]:
        return {"limit": self.limit}

    def open_view(self, run: Run) -> View:
        source = self._input_view(run)
        length = min(source.length, self.limit)
        if (parts := source.arrangement.parts) is not None:
            parts = np.diff(np.minimum(parts.cumsum(), length), prepend=0)
        return replace(source, length=length).arranged(parts=parts)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        upstream, done = unpack(state, input=None, taken=0)
        parent = self.parent.cursor(run, upstream)
        share, shares = share_number(self, run.consumer)
        left = max(len(range(share, self.limit, shares)) - done, 0)
        items, taken = tally(islice(parent.items, left), done)
        return Cursor(items, lambda: {"input": parent.state(), "taken": taken()}, parent.sample)


@dataclass(frozen=True, eq=False)
class Stride(_Positional):
    """Implements `.skip()`, and each branch of the DataPipes' `.round_robin_demux()`.

    It yields every `step`-th item, beginning at position `start`.
    """

    start: int
    step: int = 1

    @property
    def name(self) -> str:  # type: ignore[override]
        return "skip" if self.step == 1 else "round_robin_demux"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Behaviour.CUTS_SHORT, Behaviour.PASSES_ON}

    def keeps_ranks_even(self, ranks: int) -> bool:
        return not self.sharded or self.step > 1 or self.start % ranks == 0

    def arguments(self) -> dict[str, Any]:
        return {"n": self.start} if self.step == 1 else {"first": self.start, "step": self.step}

    def open_view(self, run: Run) -> View:
        source = self._input_view(run)
        if (parts := source.arrangement.parts) is not None:
            parts = np.diff(np.maximum(-((self.start - parts.cumsum()) // self.step), 0), prepend=0)
        length = len(range(self.start, source.length, self.step))
        view = source.reindexed(lambda positions: positions * self.step + self.start, parts=parts)
        return view if self.endless else replace(view, length=length)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        upstream, done = unpack(state, input=None, taken=0)
        parent = self.parent.cursor(run, upstream)
        share, shares = share_number(self, run.consumer)
        first = len(range(share, self.start, shares)) if self.step == 1 else self.start
        items, taken = tally(parent.items, done)
        kept = islice(items, max(first - done, (first - done) % self.step), None, self.step)
        return Cursor(kept, lambda: {"input": parent.state(), "taken": taken()}, parent.sample)
