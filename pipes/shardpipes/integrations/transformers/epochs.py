"""A loader's epochs in the Trainer's terms.

The Trainer works out its position in the data from the number of optimizer steps. That fails
without a length, and after a change in the number of processes, so here the loader gives it.
"""

import math
from collections.abc import Generator, Iterator
from functools import partial
from itertools import islice
from typing import Any

from shardpipes.errors import DataError
from shardpipes.integrations.transformers.counting import ONE_TO_ONE, Counts, counts_of
from shardpipes.loader.data_loader import DataLoader
from shardpipes.state.progress import Progress


def too_few_rows() -> DataError:
    return DataError(
        "the training pipe has too few rows to give each process a batch. Check its filters, or if "
        "it drops an incomplete last step, as with dataloader_drop_last, use smaller batches."
    )


class Epochs:
    """The object that the Trainer iterates in place of the training loader.

    Each `iter()` yields the rest of the loader's epoch, in equally many steps on all ranks. An
    "update" is an optimizer step, which takes `accumulation` batches.
    """

    def __init__(self, loader: DataLoader[Any], accumulation: int) -> None:
        self.loader, self._epoch_loop, self._accumulation = loader, loader._epoch_loop, accumulation
        self._epoch_loop.levelled = "always"  # The Trainer would hang in a short last step.
        self.counts: Counts | None = None  # It is set by `count`.
        # A subclass may make several batches from some steps of the loader. `_part_done` of those
        # have then been given to the Trainer, while `_progress` is still before these steps.
        self._ratio, self._part_done = ONE_TO_ONE, 0
        self._running: Generator[Any] | None = None
        # The optimizer step that was last begun, and the loader's progress before its batches.
        self._before_update: tuple[int, Progress] | None = None
        # The loader's progress before a batch that was fetched, but not yet given to the Trainer.
        self._before_held: Progress | None = None

    @property
    def sized(self) -> bool:
        """Whether the epochs have a length. One that comes from `count` may prove a little off."""
        return self._epoch_loop.plan.sized or self.counts is not None

    def count(self, epochs: float, saved: Any) -> None:
        """Give a length to an uncounted pipe. `saved` is None, or the counts of a checkpoint."""
        self.counts = counts = counts_of(
            self.loader, epochs, self._accumulation, saved, self._ratio
        )
        if not all(counts.batches):
            raise too_few_rows()
        # Saved counts can't tell that the epoch is over, as it may be longer than they say.
        if counts.schedule is None and counts.end_of(self.loader.epoch) == self._batches_done:
            self.skip_loaded_epoch()

    def schedule_steps(self, epochs: float, global_step: int) -> int:
        """The steps of the learning rate's schedule. A resume keeps them if it keeps the counts."""
        steps = global_step + self.steps_until(epochs)
        if (counts := self.counts) is None:
            return steps
        if counts.schedule is None or counts.schedule[:2] != (epochs, self._accumulation):
            counts.schedule = epochs, self._accumulation, steps
        return counts.schedule[2]

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        if self.counts is not None:
            return self.counts.of_epoch(self.loader.epoch)
        if not self.sized:
            raise TypeError("the pipe has no len()")
        if not (batches := self._batches_after(Progress(self.loader.epoch))):
            raise too_few_rows()
        return batches

    @property
    def examples(self) -> int:
        """The rows of a whole epoch, over all ranks. It needs a counted pipe."""
        return self._epoch_loop.steps(Progress(self.loader.epoch)).size

    @property
    def batches_left(self) -> int:
        if self.counts is None:
            return self._batches_after(self._progress) - self._part_done
        # Whatever was counted, an epoch lasts until the loader ends it.
        return max(self.counts.end_of(self._progress.epoch) - self._batches_done, 1)

    @property
    def done(self) -> float:
        """The epochs that are done, with a fraction. Needs a length."""
        return self.loader.epoch + max(len(self) - self.batches_left, 0) / len(self)

    def skip_loaded_epoch(self) -> None:
        """Move to the next epoch, as the loaded one has no batches left."""
        self._epoch_loop.move_to(Progress(self.loader.epoch + 1))

    def updates_done(self, global_step: int) -> int:
        """The optimizer steps that this layout would have made in this epoch so far."""
        if self.sized:
            return self._updates(max(len(self) - self.batches_left, 0))
        return min(self._updates(self._batches_done), global_step)

    def steps_until(self, epochs: float) -> int:
        """The optimizer steps that are left until `epochs` epochs are done. Needs a length."""
        now, last, left = self.loader.epoch, math.floor(epochs), self._updates(self.batches_left)
        if last < now:
            return 0
        counts = self.counts or Counts(now, [len(self)], len(self))
        of_last = self._updates(counts.of_epoch(last))
        part = math.ceil(epochs * of_last) - last * of_last
        if last == now:
            return max(part - (of_last - left), 0)
        before = partial(counts.updates_before, accumulation=self._accumulation)
        return left + before(last) - before(now + 1) + part

    def epochs_after(self, steps: int) -> int:
        """How many epochs will have begun after `steps` more optimizer steps. Needs a length."""
        beyond = max(steps - self._updates(self.batches_left), 0)
        return self.loader.epoch + 1 + math.ceil(beyond / self._updates(len(self)))

    def __iter__(self) -> Iterator[Any]:
        self._running = self._rest()
        return self._running

    def _rest(self) -> Generator[Any]:
        left = self.batches_left if self.sized else None
        batches = iter(self.loader)
        if not left:
            yield from batches
            return
        yield from islice(batches, left - 1)
        # The Trainer stops after the last batch, but the loader ends its epoch only when asked for
        # another. So from the batch that should be the last on, fetch one ahead.
        ahead = list(islice(batches, 1))
        while ahead:
            before = self._epoch_loop.progress.copy()
            [batch], ahead = ahead, list(islice(batches, 1))
            self._before_held = before if ahead else None
            yield batch

    def pause(self) -> None:
        """Close the running iterator and release its workers. The loader keeps its position."""
        if self._running is not None:
            self._running.close()

    def leave(self, epoch: int) -> None:
        """Move to the next epoch, if the loader is still in `epoch`."""
        self.pause()
        self._before_update = self._before_held = None
        if self.loader.epoch == epoch:
            self.loader.set_epoch(epoch + 1)

    def begin_update(self, global_step: int) -> None:
        """Remember the position before this optimizer step's batches are fetched."""
        self._before_update = global_step, self._progress.copy()

    def state(self, global_step: int) -> dict[str, Any]:
        """The state of all ranks, from before any batches that an unfinished step has fetched."""
        step, earlier = self._before_update or (None, None)
        earlier = earlier if step == global_step else self._before_held
        return self._epoch_loop.save(gather=False, earlier=earlier)

    def entries(self, global_step: int) -> dict[str, Any]:
        """What a checkpoint's file holds beside `state`."""
        return {"counts": self.counts.saved()} if self.counts else {}

    @property
    def _batches_done(self) -> int:
        """The batches of this epoch that the Trainer has been given."""
        return self._ratio.batches_in(self._progress.steps) + self._part_done

    @property
    def _progress(self) -> Progress:
        """The position after the batches that the Trainer has been given."""
        return self._before_held or self._epoch_loop.progress

    def _batches_after(self, progress: Progress) -> int:
        """The batches that every rank has left in the epoch after `progress`."""
        steps = self._epoch_loop.steps(progress)
        return self._ratio.batches_in(steps.count - progress.steps_since_resume)

    def _updates(self, batches: int) -> int:
        return math.ceil(batches / self._accumulation)
