"""Keeping Lightning's fit loop in step with a loader.

Lightning asks for `len` once, before it loads the loader's state, and ends every epoch after that
many batches. An epoch resumed on another layout has another length, and there is no public way to
say so. This is the one file that touches its private state.
"""

from typing import TYPE_CHECKING, Any

from shardpipes import late
from shardpipes.callstack import CallSite, Library
from shardpipes.errors import StateError
from shardpipes.torch_compat.hooks import TrainerHooks

if TYPE_CHECKING:
    from shardpipes.core import recipes
    from shardpipes.loader import epoch_sampler
    from shardpipes.loader.epoch_sampler import EpochSampler
else:
    recipes = late.Module("shardpipes.core.recipes")
    epoch_sampler = late.Module("shardpipes.loader.epoch_sampler")

LIGHTNING = Library("Lightning", "2.5 to 2.6", ("lightning.pytorch", "pytorch_lightning"))

_BATCH_COUNTS = ("ready", "started", "processed", "completed")
_FIT_LOOP = CallSite(LIGHTNING, "loops.fit_loop", "_FitLoop")
_PREFETCH = CallSite(
    LIGHTNING, "loops.fetchers", "_PrefetchDataFetcher.__iter__", ("prefetch_batches",)
)


class LightningHooks(TrainerHooks):
    """Keeps Lightning's epoch number and length equal to the loader's."""

    def set_epoch(self, sampler: "EpochSampler", epoch: int) -> bool:
        if fit := FitLoop.calling(sampler):
            fit.pad_short_steps()
            fit.set_epoch(epoch)
        return fit is not None

    def iterator_begins(self, sampler: "EpochSampler") -> None:
        # This comes before Lightning decides that `max_epochs` are done already.
        if fit := FitLoop.calling(sampler):
            fit.reopen_epoch()
            fit.reopen_epoch_once_restored()

    def pass_begins(self, sampler: "EpochSampler", steps_left: int | None) -> None:
        if fit := FitLoop.calling(sampler):
            fit.pad_short_steps()
            if steps_left is not None:
                fit.end_epoch_at(fit.fetched + steps_left)

    def fetches_ahead(self) -> bool:
        return _PREFETCH.frame() is not None


class FitLoop:
    """A wrapper of Lightning's private `_FitLoop` that trains on the loader of `sampler`."""

    def __init__(self, loop: Any, sampler: "EpochSampler") -> None:
        # Setting an attribute that was renamed would fail silently.
        LIGHTNING.require(loop, "max_batches", "_data_fetcher", "_combined_loader_states_to_load")
        LIGHTNING.require(loop, "setup_data")
        LIGHTNING.require(loop._data_fetcher, "length", "fetched")
        LIGHTNING.require(loop._combined_loader, "limits")
        LIGHTNING.require(loop.trainer, "val_check_batch")
        self._loop, self._sampler, self._epoch_loop = loop, sampler, sampler.epoch_loop

    @classmethod
    def calling(cls, sampler: "EpochSampler") -> "FitLoop | None":
        """The fit loop on the call stack, if there is one and it trains on this loader."""
        if (loop := _FIT_LOOP.caller()) is None:
            return None
        LIGHTNING.require(loop, "_combined_loader")
        loaders = () if loop._combined_loader is None else loop._combined_loader.flattened
        uses_sampler = any(getattr(loader, "sampler", None) is sampler for loader in loaders)
        return cls(loop, sampler) if uses_sampler else None

    def pad_short_steps(self) -> None:
        """Give every rank a last batch even if the pipe is not shuffled, or training would hang."""
        if self._loop.trainer.world_size > 1 and self._epoch_loop.plan.options.remainder == "auto":
            self._epoch_loop.levelled = "always"

    def set_epoch(self, epoch: int) -> None:
        """Handle Lightning's `sampler.set_epoch(epoch)`, and correct the epoch's length."""
        epoch_loop = self._epoch_loop
        if not (self.resuming and self._continues_loaded_epoch(epoch)):
            self._sampler.set_loader_epoch(epoch)
            self._fetch_again_if_stale(epoch)
            self._go_to_saved_commits(epoch)
        self._check_length_at_commit()
        # After a resume at an epoch's end, Lightning needs the old length to reset its batch count.
        if epoch_loop.plan.sized and (not self.resuming or epoch_loop.progress.steps):
            self.end_epoch_at(self._sampler.steps())

    def _continues_loaded_epoch(self, epoch: int) -> bool:
        """Prepare a resume. Return True if the loaded epoch continues, even if it isn't `epoch`."""
        epoch_loop = self._epoch_loop
        # This attribute marks Lightning 2.5 or later. Earlier versions misnumber the epochs after a
        # checkpoint from an epoch's last batch, and so may repeat an epoch.
        LIGHTNING.require(self._loop, "restarted_mid_epoch")
        self.load_overlooked_states()
        if epoch_loop.progress.loaded and epoch_loop.plan.sized and not self.has_one_loader:
            resumed_steps, full_steps = self._sampler.steps(), epoch_loop.whole_length(epoch)
            if resumed_steps != full_steps:
                raise StateError(
                    f"the resumed epoch has {resumed_steps} steps and later epochs have "
                    f"{full_steps}, which Lightning can't follow with several training loaders. "
                    "Resume with the number of devices and the batch size that the checkpoint was "
                    "saved with, or join the pipes and use one loader."
                )
        if self.resuming_mid_epoch:
            if epoch_loop.progress.loaded:
                if not epoch_loop.plan.counted and epoch_loop.progress.steps_before_resume:
                    self.align_accumulation()
                return True
            done = self._loop.epoch_loop.batch_progress.current.processed
            raise StateError(
                f"the checkpoint is from the middle of epoch {epoch}, and holds no state of this "
                "loader, so samples would be lost and repeated. Resume from the end of an epoch. "
                f"To accept that instead, call loader.set_epoch({epoch}) and loader.skip({done}) "
                "before you give Lightning the loader."
            )
        return False

    def reopen_epoch(self) -> bool:
        """Make Lightning resume in mid-epoch where it would not. Return whether that was needed.

        When `max_steps`, `max_time` or a callback stops `fit`, Lightning counts the epoch as done.
        And after a resume from an epoch's last batch, it does not count the next epoch as begun.
        """
        loop, batches = self._loop, self._loop.epoch_loop.batch_progress
        epochs = loop.epoch_progress.current
        has_state = loop._combined_loader_states_to_load or self._epoch_loop.progress.loaded
        is_mid_epoch = batches.current.processed and not batches.is_last_batch
        if not (self.resuming and has_state and is_mid_epoch) or epochs.started > epochs.processed:
            return False
        LIGHTNING.require(loop, "restarted_mid_epoch", "update_restart_stage")
        self._put_in_epoch(epochs.processed)
        loop._load_combined_loader_states()
        if any(one.epoch_loop.progress.epoch < epochs.processed for one in self._samplers):
            self._put_in_epoch(epochs.processed - 1)
        return True

    def reopen_epoch_once_restored(self) -> None:
        """Defer `reopen_epoch` if Lightning has not restored its counts from the checkpoint yet.

        That is so when `estimated_stepping_batches` sets the loaders up. Lightning then calls
        `setup_data` again as `fit` starts, and may return without calling a loader.
        """
        loop = self._loop
        if not loop.trainer.ckpt_path or self.resuming or loop.epoch_progress.total.ready:
            return

        def setup_data_once() -> None:
            del loop.setup_data
            loop.setup_data()
            if (fit := FitLoop.calling(self._sampler)) and fit.reopen_epoch():
                fit.restart_iterator()

        loop.setup_data = setup_data_once

    def _put_in_epoch(self, epoch: int) -> None:
        """Give Lightning the counts that a checkpoint from the middle of `epoch` has."""
        for counts in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
            counts.ready = counts.started = epoch + 1
            counts.processed = counts.completed = epoch
        self._loop.restarting = True
        self._loop.update_restart_stage()

    def _fetch_again_if_stale(self, epoch: int) -> None:
        """Restart Lightning's iterator if it began in another epoch than `epoch`."""
        epoch_loop = self._epoch_loop
        running = epoch_loop.running_epoch
        if running is None or running == epoch or not self.keeps_its_iterator:
            return
        if epoch_loop.progress.loaded and running > epoch:
            return  # `epoch` has no batches left, as Lightning is about to find
        self._restart_at(epoch)

    def _restart_at(self, epoch: int) -> None:
        for sampler in self._samplers:  # All loaders restart together.
            sampler.set_loader_epoch(epoch)
        self.restart_iterator()

    def _go_to_saved_commits(self, epoch: int) -> None:
        """Keep a checkpoint's commits on the Hub. After an epoch, Lightning loads no state."""
        loop = self._loop
        loaders = [one for one in loop._combined_loader.flattened if hasattr(one, "state_dict")]
        if len(states := loop._combined_loader_states_to_load) != len(loaders):
            return
        pairs = zip(loaders, states, strict=True)
        ours = [(one, state) for one, state in pairs if hasattr(one, "_go_to_commits_of")]
        if [one for one, state in ours if one._go_to_commits_of(state)]:
            loop._combined_loader_states_to_load = []
            self._restart_at(epoch)

    def _check_length_at_commit(self) -> None:
        """Raise if Lightning keeps a length from another commit, and that can't be corrected."""
        epoch_loop, combined = self._epoch_loop, self._loop._combined_loader
        limit, pins = (
            self._loop.trainer.limit_train_batches,
            recipes.commits_of(epoch_loop.runtime.graph),
        )
        if self.has_one_loader or not (pins and self.resuming and epoch_loop.plan.sized):
            return
        samplers = [getattr(one, "sampler", None) for one in combined.flattened]
        seen, steps = combined.limits[samplers.index(self._sampler)], epoch_loop.whole_length(0)
        if seen != (min(steps, limit) if isinstance(limit, int) else int(steps * limit)):
            old = " and ".join(f"{commit} of {name.repo.name}" for name, commit in pins)
            raise StateError(
                f"the checkpoint reads the commit {old}, but Lightning has taken the length of a "
                "later one, and can't correct it with several training loaders. Name the "
                "checkpoint's commit as the revision."
            )

    @property
    def _samplers(self) -> list["EpochSampler"]:
        """Those of all training loaders that are an `sp.DataLoader`."""
        samplers = (getattr(one, "sampler", None) for one in self._loop._combined_loader.flattened)
        return [sampler for sampler in samplers if isinstance(sampler, epoch_sampler.EpochSampler)]

    @property
    def has_one_loader(self) -> bool:
        return len(self._loop._combined_loader.flattened) == 1

    @property
    def resuming(self) -> bool:
        """Whether this is the first epoch after a checkpoint."""
        return bool(self._loop.restarting or getattr(self._loop, "is_resuming", False))

    @property
    def keeps_its_iterator(self) -> bool:
        """Whether this epoch runs on the iterator that was made before the epoch was set."""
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
        """Load the loaders' states, if Lightning has not.

        It overlooks them when `estimated_stepping_batches` has set the loaders up before the
        checkpoint was read.
        """
        if self._loop.restarting and self._loop._combined_loader_states_to_load:
            self._loop._load_combined_loader_states()
            self.restart_iterator()

    def align_accumulation(self) -> None:
        """Round Lightning's batch count up to a multiple of `accumulate_grad_batches`.

        Lightning steps the optimizer by that count, so after a change of the factor the first step
        would have too few batches.
        """
        done = self._loop.epoch_loop.batch_progress.current
        LIGHTNING.require(done, *_BATCH_COUNTS)
        missing = -done.processed % self._loop.trainer.accumulate_grad_batches
        for name in _BATCH_COUNTS:
            setattr(done, name, getattr(done, name) + missing)

    def restart_iterator(self) -> None:
        iter(self._loop._data_fetcher)

    def end_epoch_at(self, batches: int) -> None:
        """Make Lightning end this epoch after `batches`, unless `limit_train_batches` cuts it."""
        loop, trainer, fetcher = self._loop, self._loop.trainer, self._loop._data_fetcher
        limit = trainer.limit_train_batches
        limited = limit < (batches if isinstance(limit, int) else 1.0)
        if limited or not batches or fetcher.length is None or not self.has_one_loader:
            return
        loop._combined_loader.limits = [batches]
        loop.max_batches = fetcher.length = batches
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))
