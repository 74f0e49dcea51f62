"""Keeping Lightning's fit loop in step with a loader.

Lightning asks for `len` once, before it loads the loader's state, and ends every epoch there. An
epoch that is resumed on another layout has another length, and Lightning has no public way to
say so. This is the one file that touches its private state.
"""

from typing import Any

from shardpipes.loading.callers import LIGHTNING, caller


class FitLoop:
    def __init__(self, loop: Any) -> None:
        self._loop = loop

    @classmethod
    def training_on(cls, sampler: Any) -> "FitLoop | None":
        """The fit loop that is calling, if it trains on the loader that has this sampler."""
        loop = caller(LIGHTNING, "_FitLoop.")
        if loop is None or loop._combined_loader is None:
            return None
        samplers = (getattr(one, "sampler", None) for one in loop._combined_loader.flattened)
        return cls(loop) if any(one is sampler for one in samplers) else None

    @property
    def has_one_loader(self) -> bool:
        return len(self._loop._combined_loader.flattened) == 1

    @property
    def resuming(self) -> bool:
        """Whether this is the first epoch after a checkpoint."""
        return bool(self._loop.restarting or getattr(self._loop, "is_resuming", False))

    @property
    def keeps_its_iterator(self) -> bool:
        """Whether this epoch runs on the iterator that was made before the epoch was named."""
        return self.resuming or not self._loop.trainer.current_epoch

    @property
    def resuming_mid_epoch(self) -> bool:
        batches = self._loop.epoch_loop.batch_progress
        return bool(
            self._loop.restarting and batches.current.processed and not batches.is_last_batch
        )

    @property
    def fetched(self) -> int:
        """Lightning's count of this epoch's batches, which a resume does not always reset."""
        return int(self._loop._data_fetcher.fetched)

    def load_overlooked_states(self) -> None:
        """`estimated_stepping_batches` sets the loaders up before the checkpoint is read."""
        if self._loop.restarting and self._loop._combined_loader_states_to_load:
            self._loop._load_combined_loader_states()
            self.start_again()

    def start_again(self) -> None:
        iter(self._loop._data_fetcher)

    def end_epoch_at(self, batches: int) -> None:
        loop, trainer, fetcher = self._loop, self._loop.trainer, self._loop._data_fetcher
        limit = trainer.limit_train_batches
        limited = limit < (batches if isinstance(limit, int) else 1.0)
        if limited or not batches or fetcher.length is None or not self.has_one_loader:
            return
        loop._combined_loader.limits = [batches]
        loop.max_batches = fetcher.length = batches
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))
