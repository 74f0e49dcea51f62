"""The stages behind `.map()` and `.filter()`, which look at one item at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from shardpipes.core.cursor import Cursor, State, Transform
from shardpipes.core.draws import Draws
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Traits
from shardpipes.core.user_code import calls_user_code, code_of, label, reraise_in_stage
from shardpipes.core.view import View
from shardpipes.stages.skipping import Failed


@dataclass(frozen=True, eq=False)
class OneToOne(Stage):
    """The base class of stages that yield one output for each item, in order.

    A subclass only has to implement `transform`, which serves counted and uncounted pipes alike.
    """

    # The errors that `on_error="skip"` does not cover, as they are no fault of the sample.
    never_skipped: ClassVar[tuple[type[Exception], ...]] = ()

    @property
    def effect(self) -> Effect:
        return Effect.ONE_TO_ONE

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT}

    def transform(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield one output for each of `items`."""
        raise NotImplementedError

    def open_view(self, run: Run) -> View:
        return self.parent.view(run).transformed(self.transform)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        return self.parent.cursor(run, state).through(self.transform)


@dataclass(frozen=True, eq=False)
class Map(OneToOne):
    """Implements `.map()`: yields `fn(item)`. Other methods use it with a built-in `fn`."""

    fn: Callable[[Any], Any]
    # If set, an error yields a `Failed` marker, and a `SkipErrors` stage follows to remove it.
    skips: bool = False

    name = "map"

    def code(self) -> str:
        is_plain = type(self) is Map and not self.skips
        return f"{self.name}({code_of(self.fn)})" if is_plain else super().code()

    def open_cursor(self, run: Run, state: State) -> Cursor:
        return each_item(self, run, state, self.transform)

    # The builtin `map` would mistake a StopIteration from `fn` for the end of the items.
    @calls_user_code
    def transform(self, items: Iterator[Any]) -> Iterator[Any]:
        fn = self.fn
        for item in items:
            try:
                result = fn(item)
            except Exception as error:
                result = self._failed(error)
            yield result

    def apply_to(self, item: Any) -> Any:
        """Apply `fn` to a single item, with the same error handling as `transform`."""
        return next(Map.transform(self, iter((item,))))

    def _failed(self, error: Exception) -> Failed:
        """Raise `error` with a note, or return a marker for it under `on_error="skip"`."""
        stage = label(self.name, self.fn)
        if not self.skips or isinstance(error, self.never_skipped):
            reraise_in_stage(error, stage)
        reason = f"{stage} raised {error!r}"
        return Failed(lambda: reason)


@dataclass(frozen=True, eq=False)
class Filter(Stage):
    """Implements `.filter()` and each branch of `.demux()`: keeps the items that `fn` accepts."""

    fn: Callable[[Any], Any]
    # The method's arguments that decide which items `fn` keeps. A saved state must match them.
    options: Mapping[str, Any] = field(default_factory=dict)

    name = "filter"

    def arguments(self) -> dict[str, Any]:
        return dict(self.options)

    def code(self) -> str:
        return f"{self.name}({code_of(self.fn)})"

    @property
    def effect(self) -> Effect:
        return Effect.FILTER

    def own_traits(self) -> Traits:
        return set()

    def open_cursor(self, run: Run, state: State) -> Cursor:
        before = self.parent
        if type(before) is Map and not (before.skips or run.needs.plain or run.needs.unfused):
            draws = [found for stage in (self, before) if (found := Draws.of(stage, run))]
            # Fused stages share their seeds, so they would not match the audit's plain pass.
            if not any(run.watcher or found.is_certain for found in draws):
                fused = partial(self._mapped_and_kept, before)
                return _through(before.parent, run, state, fused, next(iter(draws), None))
        return each_item(self, run, state, self._kept)

    @calls_user_code
    def _mapped_and_kept(self, before: Map, items: Iterator[Any]) -> Iterator[Any]:
        """Run a map and this filter in one generator, which is faster than two nested ones."""
        convert, fn = before.fn, self.fn
        for item in items:
            try:
                item = convert(item)
            except Exception as error:
                reraise_in_stage(error, label(before.name, convert))
            try:
                if not fn(item):
                    continue
            except Exception as error:
                reraise_in_stage(error, label(self.name, fn))
            yield item

    @calls_user_code
    def _kept(self, items: Iterator[Any]) -> Iterator[Any]:
        fn = self.fn
        for item in items:
            try:
                if not fn(item):
                    continue
            except Exception as error:
                reraise_in_stage(error, label(self.name, fn))
            yield item


def each_item(stage: Stage, run: Run, state: State, transform: Transform) -> Cursor:
    """Return a cursor over the stage's transformed input, seeded for each item if it may draw."""
    return _through(stage.parent, run, state, transform, Draws.of(stage, run))


def _through(
    before: Stage, run: Run, state: State, transform: Transform, draws: Draws | None
) -> Cursor:
    if draws is None:
        return before.cursor(run, state).through(transform)
    parent = before.cursor(draws.input_run, state)
    return parent.through(lambda items: draws.each_input(transform, items, parent.sample))
