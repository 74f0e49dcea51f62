"""A loader's epochs in the Trainer's terms.

The Trainer works out its place in the data from the number of optimizer steps. That fails without
a length, and after a resize, so here the loader says where it is.
"""

import math
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

from shardpipes.errors import DataError
from shardpipes.loader.data_loader import DataLoader
from shardpipes.loader.fullsync import fullsync
from shardpipes.state.progress import Progress


def too_few_rows() -> DataError:
    return DataError(
        "the training pipe has too few rows to give each process a batch. Use fewer processes, or "
        "smaller batches if dataloader_drop_last is set."
    )


class Epochs:
    """Each `iter()` is the rest of the loader's epoch, in steps that all ranks can make."""

    def __init__(self, loader: DataLoader[Any], accumulation: int) -> None:
        self.loader, self._epoch_loop, self._accumulation = loader, loader._epoch_loop, accumulation
        self.sized = self._epoch_loop.plan.sized
        self._running: Generator[Any] | None = None
        self._before_update: tuple[int, Progress] | None = None

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        if not self.sized:
            raise TypeError("the pipe has no len()")
        if not (batches := self._batches_after(Progress(self.loader.epoch))):
            raise too_few_rows()
        return batches

    @property
    def examples(self) -> int:
        return self._epoch_loop.steps(Progress(self.loader.epoch)).size

    @property
    def batches_left(self) -> int:
        return self._batches_after(self._epoch_loop.progress)

    def drop_loaded_rest(self) -> int:
        """Go on to the next epoch. Returns the rows of all ranks that this one had left."""
        rows = self._epoch_loop.steps(self._epoch_loop.progress).size
        self._epoch_loop.move_to(Progress(self.loader.epoch + 1))
        return rows

    def updates_done(self, global_step: int) -> int:
        """The optimizer steps that this layout would have made in this epoch so far."""
        if self.sized:
            return self._updates(max(len(self) - self.batches_left, 0))
        return min(self._updates(self._epoch_loop.progress.steps), global_step)

    def steps_until(self, epochs: float) -> int:
        """The optimizer steps that are left until so many epochs of a sized pipe are done."""
        whole, left = self._updates(len(self)), self._updates(self.batches_left)
        return max(math.ceil(epochs * whole) - (self.loader.epoch + 1) * whole + left, 0)

    def epochs_after(self, steps: int) -> int:
        """How many epochs of a sized pipe have begun after so many more optimizer steps."""
        beyond = max(steps - self._updates(self.batches_left), 0)
        return self.loader.epoch + 1 + math.ceil(beyond / self._updates(len(self)))

    def __iter__(self) -> Iterator[Any]:
        self._running = self._rest()
        return self._running

    def _rest(self) -> Generator[Any]:
        left = self.batches_left if self.sized else None
        batches = iter(fullsync(self.loader, share=True))
        if left:
            yield from islice(batches, left - 1)
            # The Trainer stops at its count, and the loader ends an epoch when asked for more.
            batches = iter(list(batches))
        yield from batches

    def pause(self) -> None:
        """Let go of the pass and its workers. The loader keeps its place."""
        if self._running is not None:
            self._running.close()

    def leave(self, epoch: int) -> None:
        """Go on to the next epoch, if the loader is still in this one."""
        self.pause()
        self._before_update = None
        if self.loader.epoch == epoch:
            self.loader.set_epoch(epoch + 1)

    def begin_update(self, global_step: int) -> None:
        self._before_update = global_step, self._epoch_loop.progress.copy()

    def state(self, global_step: int) -> dict[str, Any]:
        """All ranks' places, before any batches that were fetched for an unfinished step."""
        step, earlier = self._before_update or (None, None)
        return self._epoch_loop.save(gather=True, earlier=earlier if step == global_step else None)

    def _batches_after(self, progress: Progress) -> int:
        steps = self._epoch_loop.steps(progress)
        return steps.batches // steps.ranks - progress.steps_here

    def _updates(self, batches: int) -> int:
        return math.ceil(batches / self._accumulation)
