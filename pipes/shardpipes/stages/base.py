"""The description side of every stage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, Self

from shardpipes.order.steps import Steps
from shardpipes.stages.cursor import Cursor, State
from shardpipes.stages.run import Run
from shardpipes.stages.view import View, read_share


class Effect(Enum):
    """What a stage does to its input, which decides what may move across it."""

    SOURCE = auto()
    ONE_TO_ONE = auto()  # an output for each item, from that item alone
    FILTER = auto()  # keeps or drops each item by itself
    EXPAND = auto()  # any number of outputs from each item alone
    PACK = auto()  # cuts the items, laid end to end, anew
    GROUP = auto()  # gathers neighbours into batches
    REORDER = auto()
    MERGE = auto()  # passes on the items of several parents
    OPAQUE = auto()  # depends on the order or the position; nothing crosses it


@dataclass(frozen=True, eq=False)
class Stage:
    """An immutable description of one step of a pipe. All state lives in what it opens.

    A counted stage implements `view`; any other implements `open`. A stage that keeps the count
    implements both, as its parent may be either.
    """

    parents: tuple["Stage", ...]

    name: ClassVar[str]

    @property
    def effect(self) -> Effect:
        return Effect.OPAQUE

    @property
    def keeps_count(self) -> bool:
        """Whether the length follows from the parents' lengths, without reading any data."""
        return False

    def view(self, run: Run) -> View:
        raise NotImplementedError

    def open(self, run: Run, state: State) -> Cursor:
        raise NotImplementedError

    def arguments(self) -> dict[str, Any]:
        """The arguments that decide the order or the count. Saved states are checked by them."""
        return {}

    def check(self) -> None:
        """Raise if this stage, once planned, can't keep its meaning."""

    def advice(self, run: Run) -> Iterator[str]:
        """Warnings about running this planned stage on the ranks of `run`."""
        return iter(())

    @property
    def needs_samples(self) -> bool:
        """Whether `open` calls its parent's `Cursor.sample`."""
        return False

    @property
    def regroups(self) -> bool:
        """Whether an output depends on its neighbours, and so on the order and the split."""
        return self.effect in (Effect.GROUP, Effect.PACK, Effect.OPAQUE)

    @property
    def varies(self) -> bool:
        """Whether this stage's own output differs from epoch to epoch."""
        return False

    @property
    def parent(self) -> "Stage":
        return self.parents[0]

    @cached_property
    def counted(self) -> bool:
        return self.keeps_count and all(parent.counted for parent in self.parents)

    @cached_property
    def sharded(self) -> bool:
        """Whether each consumer has only its own share from here on."""
        return any(parent.sharded for parent in self.parents)

    @cached_property
    def endless(self) -> bool:
        return any(parent.endless for parent in self.parents)

    def cursor(self, run: Run, state: State) -> Cursor:
        """Start this stage, whichever side it implements."""
        if not self.counted:
            return self.open(run, state)
        view = self.view(run).dealt(run)
        if not self.sharded:
            run = replace(run, rank=0, ranks=1, worker=0, workers=1, remainder="keep")
        steps = Steps(view.length, run.ranks, remainder=run.remainder)
        return read_share(view, run, steps, state or 0)

    def on(self, *parents: "Stage") -> Self:
        return replace(self, parents=parents)

    def walk(self) -> Iterator["Stage"]:
        """This stage and all before it, sources first."""
        for parent in self.parents:
            yield from parent.walk()
        yield self

    def sources(self) -> list["Source"]:
        return [stage for stage in self.walk() if isinstance(stage, Source)]

    def rewritten(self, rule: Callable[["Stage"], "Stage"]) -> "Stage":
        """The graph with `rule` applied to every stage, sources first."""
        parents = tuple(parent.rewritten(rule) for parent in self.parents)
        return rule(self if parents == self.parents else self.on(*parents))

    def call(self) -> str:
        given = (f"{key}={value!r}" for key, value in self.arguments().items() if value is not None)
        return f"{self.name}({', '.join(given)})"

    def chain(self) -> str:
        """The pipe up to here, as it would be written."""
        if not self.parents:
            return self.call()
        if len(self.parents) == 1:
            return f"{self.parent.chain()}.{self.call()}"
        return f"[{', '.join(parent.chain() for parent in self.parents)}].{self.call()}"


@dataclass(frozen=True, eq=False)
class Source(Stage):
    """A stage with no parents. It is counted if it `keeps_count`."""

    @property
    def effect(self) -> Effect:
        return Effect.SOURCE

    @property
    def has_parts(self) -> bool:
        return False

    @property
    def reads_files(self) -> bool:
        return False

    @property
    def sequential(self) -> bool:
        """Whether a part can only be read forward, or whole."""
        return False

    @property
    def split_already(self) -> str:
        """What the data splits over by itself: "none", "workers", "all", or "unknown"."""
        return "none"

    def fingerprint(self) -> str:
        """A short text that tells this data from other data, wherever it is stored."""
        raise NotImplementedError

    def absorb(self, stage: Stage) -> Stage | None:
        """An uncounted source that does the work of this shuffle or shard itself, if it can."""
        return None
