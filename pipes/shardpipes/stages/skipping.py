"""on_error="skip": a failed item travels as a marker, which a filter reports and removes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from shardpipes import checks
from shardpipes.core.cursor import Cursor, State
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Traits
from shardpipes.errors import warn

OnError: TypeAlias = Literal["raise", "skip"]

_REPORTED_ONE_BY_ONE = 10


def skips(on_error: OnError) -> bool:
    return checks.choice("on_error", on_error, get_args(OnError)) == "skip"


@dataclass(frozen=True)
class Failed:
    """Stands in an item's place. `reason` is lazy, as finding a line number reads the file."""

    reason: Callable[[], object]


@dataclass(frozen=True, eq=False)
class Skip(Stage):
    name = "skip_errors"

    @property
    def effect(self) -> Effect:
        return Effect.FILTER

    def own_traits(self) -> Traits:
        return {Behaviour.DROPS_FAILURES}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        return self.parent.cursor(run, state).through(_without_failures)


def _without_failures(items: Iterator[Any]) -> Iterator[Any]:
    skipped = 0
    for item in items:
        if type(item) is not Failed:
            yield item
        elif (skipped := skipped + 1) <= _REPORTED_ONE_BY_ONE:
            warn(f"skipped a sample: {item.reason()}")
    if skipped > _REPORTED_ONE_BY_ONE:
        warn(f"this consumer skipped {skipped} samples in all")
