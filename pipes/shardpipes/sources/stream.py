"""A source that can only be iterated: a re-iterable, or a generator function."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from shardpipes.errors import StateError
from shardpipes.order.keys import derive
from shardpipes.stages.base import Source
from shardpipes.stages.calling import blame, calls_user_code, label
from shardpipes.stages.cursor import Cursor, Foreign, Sample, State, discard, tally
from shardpipes.stages.run import Run


@dataclass(frozen=True, eq=False)
class Stream(Source):
    data: Any
    presharded: str | None = None

    name = "source"

    @property
    def split_already(self) -> str:
        return self.presharded or ("unknown" if isinstance(self.data, IterableDataset) else "none")

    def fingerprint(self) -> str:
        return "a stream"

    def open(self, run: Run, state: State) -> Cursor:
        done, saved = state or (0, None)
        stateful = _is_stateful(self.data)
        if stateful and saved is not None:
            self.data.load_state_dict(copy.deepcopy(saved.value))
        elif stateful and getattr(self.data, "_starting_state_dict", None):
            # Hugging Face's data sets would start every later epoch from a loaded state too.
            self.data.load_state_dict(None)
        splits_itself = self.split_already in ("workers", "all")
        iterator = self._iterator() if splits_itself else _nested_iterator(self)
        keeper: Any = self.data if stateful else iterator if _is_stateful(iterator) else None
        if not stateful and saved is not None:
            keeper.load_state_dict(copy.deepcopy(saved.value))
        items = self._noted(iterator) if splits_itself else _nested(self._noted(iterator))
        items, count = tally(items, 0 if saved is None else done)
        if saved is None:
            discard(items, done)
            if count() < done:
                raise StateError(
                    f"the state is {done} items into a stream that now has only {count()}"
                )

        def current() -> State:
            # Until its first item, a generator has not yet acted on the state that it was given.
            if keeper is None or count() == done:
                return [count(), saved]
            return [count(), Foreign(copy.deepcopy(keeper.state_dict()))]

        def sample() -> Sample:
            if not splits_itself:
                return count() - 1, 0
            return derive(run.rank * (self.presharded == "all"), run.worker, count()), 0

        return Cursor(items, current, sample)

    def _iterator(self) -> Iterator[Any]:
        try:
            return iter(self.data if isinstance(self.data, Iterable) else self.data())
        except Exception as error:
            blame(error, label(self.name, self.data))

    def _noted(self, iterator: Iterator[Any]) -> Iterator[Any]:
        try:
            # Not `yield from`, which would close a user's iterator that has a `close`.
            for item in iterator:  # noqa: UP028
                yield item
        except Exception as error:
            blame(error, label(self.name, self.data))


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


@calls_user_code
def _nested_iterator(stream: Stream) -> Iterator[Any]:
    return stream._iterator()


@calls_user_code
def _nested(items: Iterator[Any]) -> Iterator[Any]:
    yield from items
