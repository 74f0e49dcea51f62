"""A source that can only be iterated: a re-iterable, or a generator function."""

import copy
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes.core.cursor import Cursor, Foreign, Sample, State, discard, tally, unpack
from shardpipes.core.draws import Draws
from shardpipes.core.generators import Seeded
from shardpipes.core.places import Place
from shardpipes.core.run import Run
from shardpipes.core.stage import Source
from shardpipes.core.traits import SourceTrait, Traits
from shardpipes.core.user_code import CallingStage, calls_user_code, label, reraise_in_stage
from shardpipes.errors import StateError
from shardpipes.order.keys import derive
from shardpipes.sources import huggingface
from shardpipes.torch_compat.torch_internals import call_as_worker

# A field of the state, which is there only if `_ItemSeeds.only_first_drew` is true.
_DREW_FIRST = "drew_first"


@dataclass(frozen=True, eq=False)
class Stream(Source):
    """A source over a user's iterable or generator function.

    It resumes through the stream's own `state_dict` and `load_state_dict` if it has them, and
    otherwise by reading and discarding the items that were already taken.
    """

    data: Any
    presharded: str | None = None
    user_fingerprint: str | None = None  # the user's `fingerprint=`
    # Whether this is a lane's copy. `get_worker_info()` must then report the lane's worker to the
    # stream, not the real one.
    in_lane: bool = False

    name = "source"

    def own_traits(self) -> Traits:
        return {SourceTrait.STREAM}

    @property
    def split_already(self) -> str:
        return self.presharded or ("unknown" if isinstance(self.data, IterableDataset) else "none")

    def arguments(self) -> dict[str, Any]:
        return {"presharded": None if self.presharded == "none" else self.presharded}

    def resume_cost(self) -> str | None:
        if huggingface.state_loses_samples(self.data):
            return "the stream replays the epoch, as its own state leaves out its shuffle buffer"
        if _is_stateful(self.data):
            return None
        return (
            "the stream replays the epoch, unless its iterator has state_dict and load_state_dict"
        )

    def outline(self) -> str:
        return "a stream"

    def fingerprint(self, *, sampled: bool) -> str:
        return (
            self.outline()
            if self.user_fingerprint is None
            else f"{self.outline()} {self.user_fingerprint!r}"
        )

    def for_one_lane(self) -> Source:
        """Copy the stream, which may keep its position in itself, as a worker process would."""
        try:
            return replace(self, data=copy.deepcopy(self.data), in_lane=True)
        except (TypeError, RuntimeError, copy.Error, pickle.PickleError) as error:
            raise TypeError(
                f"{label(self.name, self.data)} can't be copied: {error}. It needs its own copy "
                "for each pass that shares a process, as with lanes=, batch_at or a resume on "
                "other ranks or workers. Open files and connections in __iter__, or give sp.source "
                "a generator function that builds the stream."
            ) from error

    def open_cursor(self, run: Run, state: State) -> Cursor:
        done, saved = unpack(state, taken=0, own=None)
        if huggingface.state_loses_samples(self.data):
            saved = None
        caller = CallingStage(run, self.split_already)
        alone = run.consumer.workers == 1 and get_worker_info() is None
        start, draws = partial(self._started, caller, saved), Draws.of(self, run)
        if draws:
            start = partial(draws.call, draws.sequence, start)
        if self.in_lane and self.split_already in ("workers", "all") and not alone:
            as_worker = partial(
                call_as_worker, run.consumer.worker, run.consumer.workers, self.data
            )
            iterator, stateful = as_worker(start)
            iterator = each_through(as_worker, iterator)
        else:
            iterator, stateful = start()
        place = Place(
            lambda: f"item {count() - 1} of {label(self.name, self.data)}" if count() else None
        )
        items, first, seeds = (
            self._items(iterator, caller, place),
            0 if saved is None else done,
            None,
        )
        if draws and stateful is not None:
            seeds = _ItemSeeds(draws, first, isinstance(state, dict) and _DREW_FIRST in state)
            items = draws.each_output(items, seeds.of)
        elif draws:
            items = draws.in_sequence(items)
        items, count = tally(items, first)
        if saved is None:
            discard(items, done)
            if count() < done:
                raise StateError(
                    f"the state is {done} items into a stream that now has only {count()}"
                )

        def current() -> State:
            # Until its first item, a generator has not yet acted on the state that it was given.
            is_stale = stateful is None or count() == done
            own = saved if is_stale else Foreign(copy.deepcopy(stateful.state_dict()))
            position = {"taken": count(), "own": own}
            return position | {_DREW_FIRST: True} if seeds and seeds.only_first_drew else position

        def sample() -> Sample:
            if self.split_already not in ("workers", "all"):
                return count() - 1, 0
            consumer = run.consumer
            return derive(consumer.rank * (self.presharded == "all"), consumer.worker, count()), 0

        return Cursor(items, current, sample)

    def _started(self, caller: CallingStage, saved: Foreign | None) -> tuple[Iterator[Any], Any]:
        """Return an iterator that continues from `saved`, and the object with its state, if any."""
        if not _is_stateful(self.data):
            iterator = self._iterator(caller)
            stateful: Any = iterator if _is_stateful(iterator) else None
            if saved is not None:
                stateful.load_state_dict(copy.deepcopy(saved.value))
            return iterator, stateful
        if saved is None:
            huggingface.forget_loaded_state(self.data)
        else:
            self.data.load_state_dict(copy.deepcopy(saved.value))
        stateful = None if huggingface.state_loses_samples(self.data) else self.data
        return self._iterator(caller), stateful

    @calls_user_code
    def _iterator(self, caller: CallingStage) -> Iterator[Any]:
        try:
            return iter(self.data if isinstance(self.data, Iterable) else self.data())
        except Exception as error:
            reraise_in_stage(error, label(self.name, self.data))

    @calls_user_code
    def _items(self, iterator: Iterator[Any], caller: CallingStage, place: Place) -> Iterator[Any]:
        try:
            # Not `yield from`, which would close a user's iterator that has a `close`.
            for item in iterator:  # noqa: UP028
                yield item
        except Exception as error:
            reraise_in_stage(error, label(self.name, self.data))


class _ItemSeeds:
    """Seeds each item of a stream that resumes from its own state, and so skips earlier draws.

    A generator that shuffles before its first item does that again on a resume. If nothing else has
    drawn, the first item after a resume therefore gets the seed of the stream's first item.
    """

    def __init__(self, draws: Draws, first: int, only_first_drew: bool) -> None:
        self._draws, self._first = draws, first
        self._start = draws.of_consumer(0 if only_first_drew else first)
        self._latest, self._only_first = self._start, only_first_drew

    def of(self, number: int) -> Seeded:
        """Return the generators for an item, by its number since the stream was opened."""
        if number:
            self._only_first = self.only_first_drew
            self._latest = self._draws.of_consumer(self._first + number)
        return self._latest

    @property
    def only_first_drew(self) -> bool:
        if self._latest is self._start:
            return self._only_first or (self._first == 0 and self._start.drew)
        return self._only_first and not self._latest.drew


def each_through(call: Callable[..., Any], iterator: Iterator[Any]) -> Iterator[Any]:
    """Yield the items of `iterator`, making each `next` through `call(function, *arguments)`."""
    end = object()
    while (item := call(next, iterator, end)) is not end:
        yield item


def _is_stateful(value: Any) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)
