"""The implementation of `on_error="skip"`.

A stage that fails on an item yields a `Failed` marker instead, and so keeps its count. The
`SkipErrors` stage after it warns of the markers and removes them, and raises if nothing is left.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, product
from typing import Any, Literal, TypeAlias, get_args

from shardpipes import checks
from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import sources
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Traits
from shardpipes.errors import DataError, warn

OnError: TypeAlias = Literal["raise", "skip"]

_REPORTED_ONE_BY_ONE = 10
# How many samples a worker whose own have all failed tries of each other share, and of all.
_TRIED_OF_A_SHARE, _TRIED_OF_ALL_SHARES = 100, 3000
# An endless pipe that starts with this many failures is taken to have nothing else.
_ENDLESS_FAILURES = 10_000


def skips(on_error: OnError) -> bool:
    """Validate `on_error`, and return whether it is "skip"."""
    return checks.choice("on_error", on_error, get_args(OnError)) == "skip"


def warn_skipped(reason: object) -> None:
    """Tell the user of a sample that `on_error="skip"` leaves out."""
    warn(f"skipped a sample: {reason}")


@dataclass(frozen=True)
class Failed:
    """The marker that replaces an item which could not be read or transformed.

    `reason` is a function, because finding a line number for the message reads the file.
    """

    reason: Callable[[], object]


@dataclass(frozen=True)
class PartlyFailed:
    """The marker that replaces a batch of which some samples failed, and the others are `kept`."""

    failures: list[Failed]
    kept: list[Any]


def _failures_apart(items: Iterator[Any]) -> Iterator[Any]:
    """Yield `items`, with the failures of a batch as items of their own before the rest of it."""
    for item in items:
        if type(item) is not PartlyFailed:
            yield item
            continue
        yield from item.failures
        if item.kept:
            yield item.kept


@dataclass(frozen=True, eq=False)
class SkipErrors(Stage):
    """Implements `on_error="skip"`: drops the `Failed` markers, with a warning.

    The chain method `.skip()` is implemented by `positional.Stride`.
    """

    may_skip_all: bool = False

    name = "skip_errors"

    def code(self) -> str:
        return ""  # It is the `on_error=` of the stage before it.

    @property
    def effect(self) -> Effect:
        return Effect.FILTER

    def own_traits(self) -> Traits:
        return {Behaviour.DROPS_FAILURES}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        kept = partial(self._without_failures, run, not (state or self.may_skip_all))
        return self.parent.cursor(run, state).through(kept)

    def _without_failures(self, run: Run, needs_one: bool, items: Iterator[Any]) -> Iterator[Any]:
        skipped, last = 0, None
        for item in _failures_apart(items):
            if type(item) is not Failed:
                needs_one = False
                yield item
                continue
            skipped, last = skipped + 1, item
            if skipped <= _REPORTED_ONE_BY_ONE:
                warn_skipped(item.reason())
            elif needs_one and self.endless and skipped == _ENDLESS_FAILURES:
                break
        if needs_one and last is not None and self._other_shares_fail(run, skipped):
            raise DataError(
                f"every sample failed, so on_error='skip' would leave nothing. The last of "
                f"{skipped:,} here: {last.reason()}"
            )
        if skipped > _REPORTED_ONE_BY_ONE:
            warn(f"this worker skipped {skipped} samples in all")

    def _other_shares_fail(self, run: Run, skipped: int) -> bool:
        """Whether the other workers' samples fail too, as one share may be all bad by chance."""
        own = run.consumer
        if own.count == 1 or (self.endless and skipped == _ENDLESS_FAILURES):
            return True
        if any(source.split_already != "none" for source in sources(self)):
            return skipped >= _TRIED_OF_A_SHARE  # Such a stream shows no other share.
        if not self.sharded:
            return True
        unobserved = replace(run, watcher=None, mix_totals=None, laps=None)
        shares = (
            self.parent.cursor(replace(unobserved, consumer=other), None).items
            for worker, rank in product(range(own.workers), range(own.ranks))
            if (other := replace(own, rank=rank, worker=worker)) != own
        )
        tried = chain.from_iterable(islice(share, _TRIED_OF_A_SHARE) for share in shares)
        items = islice(_failures_apart(tried), _TRIED_OF_ALL_SHARES)
        return all(type(item) is Failed for item in items)
