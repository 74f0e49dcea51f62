"""The implementation of `on_error="skip"`.

A stage that fails on an item yields a `Failed` marker instead, and so keeps its count. The
`SkipErrors` stage after it warns of the markers and removes them.
"""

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
    """Validate `on_error`, and return whether it is "skip"."""
    return checks.choice("on_error", on_error, get_args(OnError)) == "skip"


@dataclass(frozen=True)
class Failed:
    """The marker that replaces an item which could not be read or transformed.

    `reason` is a function, because finding a line number for the message reads the file.
    """

    reason: Callable[[], object]


@dataclass(frozen=True, eq=False)
class SkipErrors(Stage):
    """Implements `on_error="skip"`: drops the `Failed` markers, with a warning.

    The chain method `.skip()` is implemented by `positional.Stride`.
    """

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
        warn(f"this worker skipped {skipped} samples in all")
