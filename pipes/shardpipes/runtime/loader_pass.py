"""Following the passes of torch's `DataLoader` over any iterable data set.

That loader tells a pipe nothing if the pipe is inside a plain `IterableDataset`, and it tells no
pipe its batch size. So the main process looks for the loader's iterator on the call stack: when it
reads the pipe itself, and when it forks a worker or pickles the pipe for one.
"""

import os
import threading
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes import late
from shardpipes.runtime.held import attributes_of, held_by, named_by
from shardpipes.state.clock import EpochClock
from shardpipes.torch_compat import torch_datapipe, torch_iterators
from shardpipes.torch_compat.torch_iterators import Batching, LoaderIterator

if TYPE_CHECKING:
    from shardpipes.plan import advice
else:
    advice = late.Module("shardpipes.plan.advice")


@dataclass(eq=False)
class LoaderPass:
    """One iterator of a loader. A worker has a copy, or the defaults if none could reach it."""

    number: int | None = None  # How many passes over the loader's data set came before.
    batching: Batching | None = None
    persistent: bool = False
    under_fullsync: bool = False
    # Why the ranks can't go on. The pipe raises it when it starts, as a hook of `fork` can't raise.
    error: str | None = None
    is_spent: bool = False  # See `LoaderIterator.is_spent`.
    _finished: bool = False
    _peeked: bool = False
    _attributes: dict[str, Any] | None = None  # Those of the iterator, while it exists.
    _graph: tuple[Any, torch_datapipe.Wrapping] | None = None
    _fetchers: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)
    _fetchers_seen: int = 0

    @property
    def was_peek(self) -> bool:
        """Whether the pass was left after at most one batch."""
        if self._attributes is not None:
            self._peeked = torch_iterators.was_only_peeked_at(self._attributes)
        return self._peeked and not self._finished

    def wrapping(self, dataset: Any) -> torch_datapipe.Wrapping:
        """Walk the data set's graph once. That is slow, and a pass may start a pipe per item."""
        if self._graph is None or self._graph[0] is not dataset:
            self._graph = dataset, torch_datapipe.wrapping(dataset)
        return self._graph[1]

    def number_in_worker(self) -> int:
        """`number`, plus the later passes of a persistent worker, which each have a fetcher."""
        fetcher = torch_iterators.calling_fetcher()
        if fetcher is not None and fetcher not in self._fetchers:
            self._fetchers.add(fetcher)
            self._fetchers_seen += 1
        return (self.number or 0) + max(self._fetchers_seen - 1, 0)

    def finish(self) -> None:
        """Record that the data set has yielded a pipe to its end, so that this was no peek."""
        self._finished = True

    def release(self) -> None:
        """Let go of the data set and the workers' queues, because the iterator is gone."""
        self._peeked, self._attributes, self._graph = self.was_peek, None, None

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.batching, self.persistent, self.under_fullsync
        return LoaderPass, (self.number, *options, self.error)


class PassCounter:
    """Moves a clock on by one epoch for each pass, however the pass ends.

    The first pass does not count if it was a peek at one batch, which one rank may take alone.
    Nor does a pass that was over when its state was saved use up an epoch that the user has set.
    """

    def __init__(self) -> None:
        self.latest: LoaderPass | None = None
        self._is_first = True
        self._epoch = self._times_set = 0  # What the clock said when the latest pass began.

    def begin(self, loader_pass: LoaderPass, clock: EpochClock) -> None:
        """Make the epoch of `loader_pass` the clock's next one, unless that has been done."""
        if loader_pass is self.latest:
            return
        if self.latest is not None:
            if clock.times_set == self._times_set:
                repeats = (self._is_first and self.latest.was_peek) or (
                    self.latest.is_spent and clock.last_set is not None
                )
                clock.upcoming = self._epoch if repeats else max(clock.upcoming, self._epoch + 1)
            self._is_first = False
        self.latest, self._epoch, self._times_set = loader_pass, clock.upcoming, clock.times_set

    def note_resume(self, epoch: int) -> None:
        """Record that the latest pass turned out to continue a saved state of `epoch`."""
        self._epoch, self._is_first = epoch, False


_passes: "weakref.WeakKeyDictionary[Any, LoaderPass]" = weakref.WeakKeyDictionary()  # by iterator
_counts: dict[int, tuple[PassCounter, EpochClock]] = {}  # by the id of a data set
_forking = threading.local()  # Its `loader_pass` is for the child that this thread is forking.
_of_this_worker = LoaderPass()


def calling_loader() -> tuple[Any, LoaderPass] | None:
    """The data set and the pass of the loader that the caller runs under, if there is one."""
    if (info := get_worker_info()) is not None:
        return info.dataset, _of_this_worker
    found = _over_iterable_dataset()
    return None if found is None or found.workers else (found.dataset, _pass_of(found))


def for_new_worker() -> LoaderPass | None:
    """The pass for which a loader is starting a worker, if one is."""
    found = _over_iterable_dataset()
    return _pass_of(found) if found is not None and found.workers else None


def adopt(loader_pass: LoaderPass | None) -> None:
    """In a new process, take the result of its parent's `for_new_worker`."""
    global _of_this_worker
    _of_this_worker = loader_pass or LoaderPass()


def _over_iterable_dataset() -> LoaderIterator | None:
    found = torch_iterators.calling_iterator()
    return found if found is not None and isinstance(found.dataset, IterableDataset) else None


def _pass_of(found: LoaderIterator) -> LoaderPass:
    if (known := _passes.get(found.iterator)) is not None:
        return known
    _passes[found.iterator] = loader_pass = LoaderPass(
        None, found.batching, found.persistent, advice.is_under_fullsync(), is_spent=found.is_spent
    )
    loader_pass._attributes = vars(found.iterator)
    weakref.finalize(found.iterator, loader_pass.release)
    dataset = torch_datapipe.unwrapped(found.dataset)
    if id(dataset) not in _counts:
        _counts[id(dataset)] = PassCounter(), EpochClock()
        weakref.finalize(dataset, _counts.pop, id(dataset), None)
    counter, clock = _counts[id(dataset)]
    counter.begin(loader_pass, clock)
    loader_pass.number = clock.upcoming
    for value in held_by(dataset, *named_by(type(dataset))) if found.workers else ():
        runtime = attributes_of(value).get("_runtime")
        if type(runtime).__module__.startswith("shardpipes."):
            runtime.count_pass(loader_pass)  # type: ignore[union-attr]
    return loader_pass


def _before_fork() -> None:
    _forking.loader_pass = for_new_worker()


def _after_fork() -> None:
    adopt(vars(_forking).pop("loader_pass", None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
