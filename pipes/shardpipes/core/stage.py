"""A stage: an immutable description of one step of a pipe."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.reading import read_share
from shardpipes.core.run import Consumer, Run
from shardpipes.core.traits import Behaviour, Effect, Role, Traits
from shardpipes.core.view import View
from shardpipes.order.steps import Steps


@dataclass(frozen=True, eq=False)
class Stage:
    """All state lives in what a stage opens.

    A counted stage implements `open_view`, and any other `open_cursor`. One that keeps the count
    implements both, as its parent may be either. They read a parent by its `view` or `cursor`.
    """

    parents: tuple["Stage", ...] = field(repr=False)

    # Settled when the stage is made, so that asking never walks the chain.
    endless: bool = field(init=False)
    sharded: bool = field(init=False)
    counted: bool = field(init=False)
    traits: Traits = field(init=False)
    upstream: Traits = field(init=False)  # the traits of this stage and of all before it

    name: ClassVar[str]

    def __post_init__(self) -> None:
        parents, settled = self.parents, vars(self)
        settled.update(endless=self.never_ends(), sharded=any(one.sharded for one in parents))
        upstream = traits = frozenset(self.own_traits())
        for parent in parents:
            upstream |= parent.upstream
        counted = Behaviour.KEEPS_COUNT in traits and all(parent.counted for parent in parents)
        sharded = Role.SPLITS in upstream
        settled.update(traits=traits, upstream=upstream, counted=counted, sharded=sharded)

    # What a stage implements. The defaults are the safe ones.

    @property
    def effect(self) -> Effect:
        return Effect.BARRIER

    def own_traits(self) -> Traits:
        return {Behaviour.REGROUPS}

    def open_view(self, run: Run) -> View:
        raise NotImplementedError

    def open_cursor(self, run: Run, state: State) -> Cursor:
        raise NotImplementedError

    def arguments(self) -> dict[str, Any]:
        """The arguments that decide the order or the count. Saved states are checked by them."""
        return {}

    def never_ends(self) -> bool:
        return any(parent.endless for parent in self.parents)

    def keeps_level(self, ranks: int) -> bool:
        """Whether ranks that get equally many items from a cursor pass on equally many."""
        return Behaviour.KEEPS_COUNT in self.traits

    def check(self) -> None:
        """Raise if this stage, once planned, can't keep its meaning."""

    def advice(self, run: Run) -> Iterator[str]:
        """Warnings about running this planned stage on the ranks of `run`."""
        return iter(())

    # What others call.

    @property
    def parent(self) -> "Stage":
        return self.parents[0]

    def on(self, *parents: "Stage") -> Self:
        return replace(self, parents=parents)

    def view(self, run: Run) -> View:
        return run.watcher.view(self, run) if run.watcher else self.open_view(run)

    def cursor(self, run: Run, state: State) -> Cursor:
        """Start this stage, whichever side it implements."""
        if not self.counted:
            watcher = run.watcher
            return watcher.cursor(self, run, state) if watcher else self.open_cursor(run, state)
        view = self.view(run).interleaved(run)
        if not self.sharded:
            run = replace(run, consumer=Consumer(), remainder="keep")
        steps = Steps(view.length, run.consumer.ranks, remainder=run.remainder)
        cursor, me = read_share(view, run, steps, state or 0), run.consumer
        if run.laps is not None and view.arrangement.lap_samples:
            run.laps.read = lambda: view.lap_of(max(cursor.state() - 1, 0) * me.count + me.number)
        return cursor

    def call(self) -> str:
        given = (f"{key}={value!r}" for key, value in self.arguments().items() if value is not None)
        return f"{self.name}({', '.join(given)})"


@dataclass(frozen=True, eq=False)
class Source(Stage):
    """A stage with no parents."""

    @property
    def effect(self) -> Effect:
        return Effect.SOURCE

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT}

    @property
    def split_already(self) -> str:
        """What the data splits over by itself: "none", "workers", "all", or "unknown"."""
        return "none"

    def outline(self) -> str:
        """The data's size and names, wherever it is stored. States of format 1 hold this text."""
        raise NotImplementedError

    def fingerprint(self, *, sampled: bool) -> str:
        """A short text that tells this data from other data; if `sampled`, by some content too."""
        return self.outline()

    def content_digests(self) -> dict[str, int] | None:
        """Hashes of samples of its files, by name, if `fingerprint` does not cover those."""
        return None

    def column_types(self) -> dict[Any, Any] | None:
        """By name, if what it gathers can be joined with what a source of equal types gathers."""
        return None

    def has_unequal_shares(self, run: Run) -> bool:
        """Whether a worker of this rank gets much more or less than the average consumer."""
        return False

    def for_one_lane(self) -> "Source":
        """A source that can be read beside this one, in the same process."""
        return self

    def absorb(self, stage: Stage) -> Stage | None:
        """An uncounted source that does the work of this shuffle or shard itself, if it can."""
        return None
