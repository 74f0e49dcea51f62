"""A source that can only be iterated: a re-iterable, or a generator function."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from shardpipes.core.cursor import Cursor, Foreign, Sample, State, discard, tally, unpack
from shardpipes.core.run import Run
from shardpipes.core.stage import Source
from shardpipes.core.traits import Trait
from shardpipes.core.user_code import Host, blame, calls_user_code, label
from shardpipes.errors import StateError
from shardpipes.integrations import huggingface
from shardpipes.order.keys import derive


@dataclass(frozen=True, eq=False)
class Stream(Source):
    data: Any
    presharded: str | None = None
    stated: str | None = None  # the user's `fingerprint=`

    name = "source"

    def own_traits(self) -> Trait:
        return Trait.STREAM

    @property
    def split_already(self) -> str:
        return self.presharded or ("unknown" if isinstance(self.data, IterableDataset) else "none")

    def outline(self) -> str:
        return "a stream"

    def fingerprint(self, *, sampled: bool) -> str:
        return self.outline() if self.stated is None else f"{self.outline()} {self.stated!r}"

    def open_cursor(self, run: Run, state: State) -> Cursor:
        done, saved = unpack(state, taken=0, own=None)
        if huggingface.state_loses_samples(self.data):
            saved = None
        host = Host(run, self.split_already)
        iterator, keeper = self._started(host, saved)
        items, count = tally(self._items(iterator, host), 0 if saved is None else done)
        if saved is None:
            discard(items, done)
            if count() < done:
                raise StateError(
                    f"the state is {done} items into a stream that now has only {count()}"
                )

        def current() -> State:
            # Until its first item, a generator has not yet acted on the state that it was given.
            if keeper is None or count() == done:
                return {"taken": count(), "own": saved}
            return {"taken": count(), "own": Foreign(copy.deepcopy(keeper.state_dict()))}

        def sample() -> Sample:
            if self.split_already not in ("workers", "all"):
                return count() - 1, 0
            me = run.consumer
            return derive(me.rank * (self.presharded == "all"), me.worker, count()), 0

        return Cursor(items, current, sample)

    def _started(self, host: Host, saved: Foreign | None) -> tuple[Iterator[Any], Any]:
        """An iterator that goes on from `saved`, and what keeps its state, if anything does."""
        if not _is_stateful(self.data):
            iterator = self._iterator(host)
            keeper: Any = iterator if _is_stateful(iterator) else None
            if saved is not None:
                keeper.load_state_dict(copy.deepcopy(saved.value))
            return iterator, keeper
        if saved is None:
            huggingface.forget_loaded_state(self.data)
        else:
            self.data.load_state_dict(copy.deepcopy(saved.value))
        keeper = None if huggingface.state_loses_samples(self.data) else self.data
        return self._iterator(host), keeper

    @calls_user_code
    def _iterator(self, host: Host) -> Iterator[Any]:
        try:
            return iter(self.data if isinstance(self.data, Iterable) else self.data())
        except Exception as error:
            blame(error, label(self.name, self.data))

    @calls_user_code
    def _items(self, iterator: Iterator[Any], host: Host) -> Iterator[Any]:
        try:
            # Not `yield from`, which would close a user's iterator that has a `close`.
            for item in iterator:  # noqa: UP028
                yield item
        except Exception as error:
            blame(error, label(self.name, self.data))


def _is_stateful(value: Any) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)
