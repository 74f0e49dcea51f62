"""Stages that look at one item at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Traits
from shardpipes.core.user_code import blame, calls_user_code, label
from shardpipes.core.view import View
from shardpipes.stages.skipping import Failed


@dataclass(frozen=True, eq=False)
class OneToOne(Stage):
    """A stage that yields one output for each item, in order."""

    @property
    def effect(self) -> Effect:
        return Effect.ONE_TO_ONE

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT}

    def transform(self, items: Iterator[Any]) -> Iterator[Any]:
        raise NotImplementedError

    def open_view(self, run: Run) -> View:
        return self.parent.view(run).transformed(self.transform)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        return self.parent.cursor(run, state).through(self.transform)


@dataclass(frozen=True, eq=False)
class Map(OneToOne):
    fn: Callable[[Any], Any]
    # If set, a `Skip` stage follows.
    skips: bool = False

    name = "map"

    # A generator, since the builtin map would take a StopIteration from `fn` for the end.
    @calls_user_code
    def transform(self, items: Iterator[Any]) -> Iterator[Any]:
        fn = self.fn
        for item in items:
            try:
                result = fn(item)
            except Exception as error:
                result = self._failed(error)
            yield result

    def of_one(self, item: Any) -> Any:
        return next(Map.transform(self, iter((item,))))

    def _failed(self, error: Exception) -> Failed:
        stage = label(self.name, self.fn)
        if not self.skips:
            blame(error, stage)
        reason = f"{stage} raised {error!r}"
        return Failed(lambda: reason)


@dataclass(frozen=True, eq=False)
class Filter(Stage):
    fn: Callable[[Any], Any]
    # The method's arguments that decide which items `fn` keeps. States are checked by them.
    options: Mapping[str, Any] = field(default_factory=dict)

    name = "filter"

    def arguments(self) -> dict[str, Any]:
        return dict(self.options)

    @property
    def effect(self) -> Effect:
        return Effect.FILTER

    def own_traits(self) -> Traits:
        return set()

    def open_cursor(self, run: Run, state: State) -> Cursor:
        before = self.parent
        if type(before) is Map and not before.skips and not (run.needs.plain or run.needs.unfused):
            return before.parent.cursor(run, state).through(partial(self._mapped_and_kept, before))
        return self.parent.cursor(run, state).through(self._kept)

    @calls_user_code
    def _mapped_and_kept(self, before: Map, items: Iterator[Any]) -> Iterator[Any]:
        """This common pair in one frame, which saves a resumption for each item."""
        convert, fn = before.fn, self.fn
        for item in items:
            try:
                item = convert(item)
            except Exception as error:
                blame(error, label(before.name, convert))
            try:
                if not fn(item):
                    continue
            except Exception as error:
                blame(error, label(self.name, fn))
            yield item

    @calls_user_code
    def _kept(self, items: Iterator[Any]) -> Iterator[Any]:
        fn = self.fn
        for item in items:
            try:
                if not fn(item):
                    continue
            except Exception as error:
                blame(error, label(self.name, fn))
            yield item
