"""The stages that depend on an item's position: `enumerate`, `header`, `take` and `skip`.

Positions count the items of all ranks and workers together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from shardpipes.core.cursor import Cursor, State, tally, unpack
from shardpipes.core.graph import counted_expands, having, share_number, splits_itself, walk
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, SourceTrait, Traits
from shardpipes.core.view import View
from shardpipes.errors import PipeOrderError

_SKIPS: WeakKeyDictionary[Stage, set[int]] = WeakKeyDictionary()


def skips_after(stage: Stage) -> set[int]:
    """Return the set that collects the `n` of each `skip(n)` that is chained on `stage`.

    A `take(n)` of the same stage is then the other half of a split, and must be as stable.
    """
    return _SKIPS.setdefault(stage, set())


def _reordering_stage(root: Stage) -> Stage | None:
    """Return a stage that gives the items another order in each epoch, if there is one."""
    # These vary too, but change only the content of items, or run a user's code, which may do so.
    others = {Behaviour.DRAWS, Behaviour.MAY_STOP, SourceTrait.STREAM}
    for stage in having(root, {Behaviour.VARIES}):
        if not stage.traits & others:
            return stage
    # A shuffle inside batches reorders the items once the batches are taken apart.
    inside = {Behaviour.DRAWS, Role.SWITCHED}
    expanded = (stage for stage in walk(root) if stage.effect is Effect.EXPAND)
    return next((one for stage in expanded for one in walk(stage) if one.traits >= inside), None)


def _refuse_reordered(stage: Stage, n: int) -> None:
    """Raise if the first `n` items of the input of `stage` change from epoch to epoch."""
    if not n or stage.parent.endless or (cause := _reordering_stage(stage)) is None:
        return
    name = "shuffle" if SourceTrait.SHUFFLES_ITSELF in cause.traits else cause.name
    also = " (which a loader's shuffle=True also switches on)" * (name == "shuffle")
    key = ", key='record'" * (SourceTrait.NAMES_FILES in stage.upstream)
    raise PipeOrderError(
        f"after {name}{also}, take({n}) and skip({n}) divide the items anew in each epoch, so "
        "held-out items would be trained on. For subsets that stay apart, write\n"
        f"    train, held_out = pipe.random_split([0.9, 0.1], seed=0{key})\n"
        f"or put take and skip before the {name}. If other items in each epoch are what you want, "
        f"write skip({n}, varying=True)."
    )


def _refuse_overlapping(stage: Stage, n: int) -> None:
    """Raise if the first `n` items of the input of `stage` may share rows with the others."""
    if not n or stage.parent.endless:
        return
    if windows := having(stage, {Behaviour.OVERLAPS}):
        call = windows[0].call()
        remedy = f"Split the rows first:\n    rows.take({n}).{call}\n    rows.skip({n}).{call}"
        if within := windows[0].arguments()["within"]:
            remedy = (
                f"Keep the rows of one {within!r} together, with\n"
                "    .random_split([0.9, 0.1], seed=0, key='place')"
            )
        raise PipeOrderError(
            f"neighbouring windows share rows, so after take({n}) and skip({n}) held-out rows "
            f"would be in training windows. {remedy}\n"
            f"If the skipped windows are not held out, write skip({n}, varying=True)."
        )
    if counted_expands(stage):
        raise PipeOrderError(
            f"take({n}) and skip({n}) may divide the items that expand makes of one record, so a "
            "held-out record would be trained on. Use random_split, or put take and skip before "
            f"expand. If the skipped items are not held out, write skip({n}, varying=True)."
        )


def _keeps_positions(stage: Stage) -> bool:
    """Whether the n-th output of `stage`, over all consumers, comes from its n-th input."""
    stays = {Behaviour.KEEPS_POSITIONS, Role.SHARD}
    return stage.effect is Effect.ONE_TO_ONE or bool(stage.traits & stays)


def _refuse_uneven_shares(stage: Stage, n: int, shares: int) -> None:
    """Raise if the first `n` items of an uncounted input depend on its number of `shares`.

    They don't if the consumers take turns in one stream.
    """
    earlier = stage.parent
    while _keeps_positions(earlier) and Role.SHARD not in earlier.traits:
        earlier = earlier.parent
    in_turn = Role.SHARD in earlier.traits and not splits_itself(earlier)
    if n and shares > 1 and not (in_turn or stage.parent.endless):
        raise PipeOrderError(
            f"each worker has its own share here, so take({n}) and skip({n}) divide the items "
            "differently with other ranks or num_workers, and held-out items would be trained on. "
            "For subsets that stay apart, use random_split with a key=. If it does not matter "
            f"which items are skipped, write skip({n}, varying=True)."
        )


def _passes_cuts_to_cycle(stage: Stage) -> bool:
    """Whether `stage` is a cycle, or only shifts the positions of one."""
    while _keeps_positions(stage) or isinstance(stage, Stride):
        stage = stage.parent
    return Behaviour.REPEATS in stage.traits


def _laps_follow_layout(stage: Stage) -> bool:
    """Whether `stage` has an order that would be fixed, but for a cycle of files in it.

    Such a cycle gives each consumer its own stretch of every lap, to read from start to end.
    """
    return (
        stage.upstream >= {Behaviour.REPEATS, SourceTrait.HAS_PARTS}
        and _reordering_stage(stage) is None
        # Each rank cuts its own batches, so those depend on the layout in any case.
        and not any(batch.sharded for batch in having(stage, {Role.BATCH}))
    )


def reads_in_one_lane(stage: Stage) -> bool:
    """Whether `stage` makes all consumers take turns in one sequence, to cut it alike for all."""
    cuts = stage.counted and isinstance(stage, Header | Stride)
    return cuts and _laps_follow_layout(stage.parent) and not _passes_cuts_to_cycle(stage.parent)


def cut_at(cuts: Sequence[int], stage: Stage, run: Run) -> Run:
    """Return a run in which `stage` has the same items before each of `cuts` on any layout."""
    if not (cuts and run.order_format >= 3 and _laps_follow_layout(stage)):
        return replace(run, cuts=())
    if _passes_cuts_to_cycle(stage):
        return replace(run, cuts=tuple(cuts))
    return replace(run, cuts=(), lanes=replace(run.lanes, ranks=1, workers=1))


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
    skips: set[int] = field(default_factory=set, repr=False)  # see `skips_after`

    name = "header"

    def check(self) -> None:
        if self.limit in self.skips:
            _refuse_reordered(self, self.limit)

    def own_traits(self) -> Traits:
        return {
            Behaviour.KEEPS_COUNT,
            Behaviour.CUTS_SHORT,
            Behaviour.PASSES_ON,
            Behaviour.KEEPS_POSITIONS,
            Role.TAKE,
        }

    def never_ends(self) -> bool:
        return False

    def keeps_ranks_even(self, ranks: int) -> bool:
        return not self.sharded or self.limit % ranks == 0

    def arguments(self) -> dict[str, Any]:
        return {"limit": self.limit}

    def code(self) -> str:
        return self.call()

    def open_view(self, run: Run) -> View:
        source = self._input_view(cut_at((*run.cuts, self.limit), self.parent, run))
        length = min(source.length, self.limit)
        if (parts := source.arrangement.parts) is not None:
            parts = np.diff(np.minimum(parts.cumsum(), length), prepend=0)
        return replace(source, length=length).arranged(parts=parts)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        upstream, done = unpack(state, input=None, taken=0)
        parent = self.parent.cursor(run, upstream)
        share, shares = share_number(self, run.consumer)
        if self.limit in self.skips:
            _refuse_uneven_shares(self, self.limit, shares)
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
    varying: bool = False  # the argument of `skip`

    @property
    def name(self) -> str:  # type: ignore[override]
        return "skip" if self.step == 1 else "round_robin_demux"

    def own_traits(self) -> Traits:
        traits = {Behaviour.KEEPS_COUNT, Behaviour.CUTS_SHORT, Behaviour.PASSES_ON}
        return traits | {Behaviour.SKIPS} if self.step == 1 else traits

    @property
    def holds_out(self) -> bool:
        """Whether it is a `skip` that must leave out the same items in every pass."""
        return self.step == 1 and not self.varying

    def stability(self) -> str | None:
        return "varying=True, so the skipped items are not held out" if self.varying else None

    def check(self) -> None:
        if self.holds_out:
            _refuse_overlapping(self, self.start)
            _refuse_reordered(self, self.start)

    def keeps_ranks_even(self, ranks: int) -> bool:
        return not self.sharded or self.step > 1 or self.start % ranks == 0

    def arguments(self) -> dict[str, Any]:
        return {"n": self.start} if self.step == 1 else {"first": self.start, "step": self.step}

    def open_view(self, run: Run) -> View:
        cuts = [self.start + cut * self.step for cut in (0, *run.cuts)]
        source = self._input_view(cut_at(cuts, self.parent, run))
        if (parts := source.arrangement.parts) is not None:
            parts = np.diff(np.maximum(-((self.start - parts.cumsum()) // self.step), 0), prepend=0)
        length = len(range(self.start, source.length, self.step))
        view = source.reindexed(lambda positions: positions * self.step + self.start, parts=parts)
        return view if self.endless else replace(view, length=length)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        upstream, done = unpack(state, input=None, taken=0)
        parent = self.parent.cursor(run, upstream)
        share, shares = share_number(self, run.consumer)
        if self.holds_out:
            _refuse_uneven_shares(self, self.start, shares)
        first = len(range(share, self.start, shares)) if self.step == 1 else self.start
        items, taken = tally(parent.items, done)
        kept = islice(items, max(first - done, (first - done) % self.step), None, self.step)
        return Cursor(kept, lambda: {"input": parent.state(), "taken": taken()}, parent.sample)
