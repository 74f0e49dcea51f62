"""The iterator that `iter(loader)` returns."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from shardpipes.errors import StateError
from shardpipes.loader.deliveries import Delivery
from shardpipes.loader.iterator_phase import Event, IteratorStatus, Phase
from shardpipes.runtime.error_guard import guarded
from shardpipes.state.progress import Progress
from shardpipes.workers.pool import Workers

if TYPE_CHECKING:
    from shardpipes.loader.epoch_loop import EpochLoop

_RUNNING = Phase.RUNNING  # Looking up an enum's member is slow enough to show in cheap batches.


class PassSetup(NamedTuple):
    """What the `DataLoader` provides for one pass. Nothing is called before the first `next()`."""

    # It is called before the first batch, with the number of steps left if that is known.
    on_begin: Callable[[int | None], None]
    get_workers: Callable[[], Workers]
    # It wraps the batches before they count as delivered, as `device=` does, and may read ahead.
    wrap: Callable[[Iterator[Delivery]], Iterator[Delivery]]


class EpochIterator:
    """Iterates one epoch. It starts on the first `next()`, so `set_epoch` can follow `iter()`."""

    def __init__(self, epoch_loop: "EpochLoop", setup: PassSetup, status: IteratorStatus) -> None:
        self.progress, self._status = epoch_loop.progress, status
        self._epoch_loop, self._setup = epoch_loop, setup
        self._batches: Iterator[Any] | None = None
        self._returned: float | None = None  # The time at which the last batch was returned.

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Any:
        if (phase := self._status.phase) is not _RUNNING:
            if phase is Phase.OUTDATED:
                raise StateError(
                    "this iterator had begun before load_state_dict, so it can't continue from the "
                    "loaded state. Call iter(loader) again, or leave the loop and start a new one."
                )
            if phase.has_epoch_set:
                self._epoch_loop.clock.count(self.progress.epoch)
            self._status.record(Event.NEXT)
        if self._batches is None:
            self._batches = guarded(self._epoch_loop.batches(self.progress, self._setup))
        asked, last = perf_counter(), self._returned
        try:
            return next(self._batches)
        finally:
            self._returned = perf_counter()
            self._epoch_loop.stopwatch.note(last, asked, self._returned)

    def continue_from(self, progress: Progress | None) -> None:
        """Restart at another position in this epoch. With None, end the iteration."""
        self.progress, self._batches = progress or self.progress, None if progress else iter(())

    def __len__(self) -> int:
        return self._epoch_loop.length()
