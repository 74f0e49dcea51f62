"""Stages that make one item of neighbouring `(path, content)` items."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from shardpipes.core.cursor import NO_SAMPLE, Cursor, State
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role, Traits
from shardpipes.datapipes.files.handles import Item, pair
from shardpipes.errors import PipeOrderError

# The keys of items that are in no group. The second also ends the group before it.
LEFT_OUT, GAP = object(), object()


@dataclass(frozen=True, eq=False)
class Neighbours(Stage):
    """Groups by key. It reads one item ahead, so its state is from before that one."""

    # For the error: what must be side by side, and the method that makes it of a file.
    members: ClassVar[str]
    maker: ClassVar[str]

    def key(self, path: Any, content: Any) -> Any:
        raise NotImplementedError

    def joined(self, key: Any, group: list[Item]) -> Any:
        raise NotImplementedError

    def gives_whole_groups(self, below: Stage) -> bool:
        """Whether no group spans two inputs of this expanding stage."""
        return True

    @classmethod
    def checked(cls, parent: Stage, *given: Any) -> Self:
        stage = cls((parent,), *given)
        below = stage._below
        expands = below.effect is Effect.EXPAND or Behaviour.MAY_EXPAND in below.traits
        if not expands and stage.upstream & ({Role.SPLITS} | ANY_SHUFFLE):
            raise PipeOrderError(
                f"{cls.name}() needs {cls.members} side by side; shuffle and shard "
                f"before {cls.maker}(), or after {cls.name}()"
            )
        return stage

    def own_traits(self) -> Traits:
        return {Behaviour.COMBINES} | (
            set() if self.effect is Effect.EXPAND else {Behaviour.REGROUPS}
        )

    @property
    def _below(self) -> Stage:
        below = self.parent
        while below.effect in (Effect.ONE_TO_ONE, Effect.FILTER):
            below = below.parent
        return below

    @property
    def effect(self) -> Effect:
        # Whole files may be shuffled and split under it, but not their members.
        below = self._below
        whole = below.effect is Effect.EXPAND and self.gives_whole_groups(below)
        return Effect.EXPAND if whole else Effect.BARRIER

    def open_cursor(self, run: Run, state: State) -> Cursor:
        parent = self.parent.cursor(run, state)
        before, identity = state, NO_SAMPLE

        def groups() -> Iterator[Any]:
            nonlocal before, identity
            group: list[Item] = []
            key, ended = None, False
            for item in map(pair, parent.items):
                if (found := self.key(*item)) is GAP:
                    ended = True
                elif found is not LEFT_OUT:
                    if group and (ended or found != key):
                        yield self.joined(key, group)
                        group = []
                    group.append(item)
                    key, ended = found, False
                    identity = parent.sample() if run.needs.samples else identity
                before = parent.state() if run.needs.states else None
            if group:
                yield self.joined(key, group)

        return Cursor(groups(), lambda: before, lambda: identity)
