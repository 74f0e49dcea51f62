"""Ending a run with its last epoch, although an epoch may not have the length that was expected."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from torch.optim.lr_scheduler import LambdaLR

from shardpipes.integrations.transformers.epochs import Epochs


class Ending(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the Trainer's `epoch`, `max_steps` and schedule in line with what the loader gives."""

    def __init__(self, trainer: Any, epochs: Epochs) -> None:
        self._trainer, self._epochs = trainer, epochs

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Run before all other callbacks, as one of those stops the Trainer at `max_steps`."""
        self._trainer.callback_handler.callbacks.insert(0, self)
        try:
            yield
        finally:
            self._trainer.callback_handler.callbacks.remove(self)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.epoch = self._epochs.done
        left = self._epochs.steps_until(args.num_train_epochs)
        state.max_steps = state.global_step + left
        self._hold_schedule(left)

    def _hold_schedule(self, left: int) -> None:
        """Keep `left` steps of the schedule, as steps beyond its end would have a rate of 0."""
        trainer, counts = self._trainer, self._epochs.counts
        scheduler = trainer.lr_scheduler
        # A user's own scheduler has its own length, and only a `LambdaLR` can be set to any step.
        if not (trainer._created_lr_scheduler and isinstance(scheduler, LambdaLR)):
            return
        assert counts is not None
        assert counts.schedule is not None
        if scheduler.last_epoch > (latest := max(counts.schedule[2] - left, 0)):
            scheduler.last_epoch = latest - 1
            scheduler.step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """If the last epoch ended early, save and evaluate as is usual after the last step."""
        if control.should_training_stop:
            return
        self.on_step_end(args, state, control)
        if state.global_step < state.max_steps:
            return
        control.should_training_stop = True
        control.should_save |= args.save_strategy == "steps"
        if args.eval_strategy == "steps" and args.eval_delay <= state.global_step:
            control.should_evaluate |= state.global_step % state.eval_steps != 0
