"""The base of the stages that merge neighbouring `(path, content)` items into one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from shardpipes.core.cursor import NO_SAMPLE, Cursor, State
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role, Traits
from shardpipes.datapipes.files.handles import Item, pair
from shardpipes.errors import PipeOrderError

# The keys of items that are in no group. `GAP` also ends the current group.
LEFT_OUT, GAP = object(), object()


@dataclass(frozen=True, eq=False)
class Neighbours(Stage):
    """Joins consecutive items that have the same key.

    It reads one item ahead to find a group's end, so it saves its input's state from before that
    item.
    """

    # For the error message: what must be side by side, and the method that reads it from a file.
    members: ClassVar[str]
    maker: ClassVar[str]

    def key(self, path: Any, content: Any) -> Any:
        """Return the item's key, or `LEFT_OUT`, or `GAP`."""
        raise NotImplementedError

    def joined(self, key: Any, group: list[Item]) -> Any:
        """Make one output from a group."""
        raise NotImplementedError

    def gives_whole_groups(self, below: Stage) -> bool:
        """Whether each group comes from a single input of `below`, which is an expanding stage."""
        return True

    @classmethod
    def checked(cls, parent: Stage, *args: Any) -> Self:
        """Make the stage, or raise if an earlier shuffle or shard would break up the groups."""
        stage = cls((parent,), *args)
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
        """The nearest earlier stage that is not a map or a filter."""
        below = self.parent
        while below.effect in (Effect.ONE_TO_ONE, Effect.FILTER):
            below = below.parent
        return below

    @property
    def effect(self) -> Effect:
        # The planner may shuffle and split whole files before this stage, but not their members.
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
                if (item_key := self.key(*item)) is GAP:
                    ended = True
                elif item_key is not LEFT_OUT:
                    if group and (ended or item_key != key):
                        yield self.joined(key, group)
                        group = []
                    group.append(item)
                    key, ended = item_key, False
                    identity = parent.sample() if run.needs.samples else identity
                before = parent.state() if run.needs.states else None
            if group:
                yield self.joined(key, group)

        return Cursor(groups(), lambda: before, lambda: identity)
