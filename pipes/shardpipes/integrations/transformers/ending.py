"""Ending a run with its last epoch, although an epoch may not have the length that was expected."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from shardpipes.integrations.transformers.epochs import Epochs


class Ending(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the Trainer's `epoch` and `max_steps` in line with what the loader really gives."""

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs

    @contextmanager
    def installed(self, trainer: Any) -> Iterator[None]:
        """Run before all other callbacks, as one of those stops the Trainer at `max_steps`."""
        trainer.callback_handler.callbacks.insert(0, self)
        try:
            yield
        finally:
            trainer.callback_handler.callbacks.remove(self)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.epoch = self._epochs.done
        state.max_steps = state.global_step + self._epochs.steps_until(args.num_train_epochs)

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
