"""The subclass of transformers' `Trainer`, which lets a loader track the position in the data."""

import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar

import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from shardpipes import checks
from shardpipes.callstack import Library
from shardpipes.errors import warn
from shardpipes.integrations.transformers import checkpoints, gathering, labels, loaders, packed
from shardpipes.integrations.transformers.ending import Ending
from shardpipes.integrations.transformers.epochs import Epochs, too_few_rows
from shardpipes.integrations.transformers.evaluation import Evaluation
from shardpipes.loader.data_loader import DataLoader
from shardpipes.runtime.torch_loader import BasePipe

TRANSFORMERS = Library("transformers", "5.27", ("transformers",))

# The overridden methods, each with the arguments that the override reads or changes. They are
# checked, as an override that transformers no longer calls would fail silently.
_OVERRIDDEN = {
    "_validate_args": (),
    "set_initial_training_values": (),
    "get_resumed_dataloader": (),
    "get_batch_samples": (),
    "_init_training_state": (),
    "_load_rng_state": (),
    "_save_checkpoint": (),
    "_run_epoch": (
        *("epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch"),
        *("epochs_trained", "steps_trained_in_current_epoch", "resume_from_checkpoint"),
    ),
}


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """transformers' `Trainer`, which also takes pipes and `sp.DataLoader`s as data sets.

    Its checkpoints hold the position in the data, so a resume is exact in any epoch and on any
    number of processes. `evaluate` and `predict` count each row once. Packed documents are kept
    apart. Other data sets work as usual, except that a causal model's loss never counts a row's
    first label.

    Args:
        *arguments: Those of `transformers.Trainer`.
        lanes: Split an uncounted training pipe (see `pipe.explain()`) into this many streams, which
            gives the same batches on any number of processes and workers. `train_dataset` must be a
            pipe.
        **options: Those of `transformers.Trainer`. A pipe as `train_dataset` or `eval_dataset`
            gives rows, which the Trainer shards, batches and collates. It shuffles a training pipe
            that is not shuffled, unless `train_sampling_strategy` is "sequential".

    Attributes:
        train_loader: The `sp.DataLoader` of the latest `train`, with its `stats()`; or None.

    >>> rows = sp.source(range(11)).map(lambda n: {"input_ids": [n, 0], "labels": [-100, 0]})
    >>> config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)
    >>> model = transformers.GPT2LMHeadModel(config)
    >>> arguments = transformers.TrainingArguments("out", save_steps=3, use_cpu=True)
    >>> trainer = Trainer(model, arguments, train_dataset=rows.shuffle(), eval_dataset=rows)
    >>> _ = trainer.train()  # or train(resume_from_checkpoint=True), after a kill
    >>> loss = trainer.evaluate()["eval_loss"]
    """

    # The class whose ways of choosing rows this one reproduces for pipes.
    _base: ClassVar[Any] = transformers.Trainer

    def __init__(self, *arguments: Any, lanes: int | None = None, **options: Any) -> None:
        _check_version()
        self.lanes = checks.optional_integer("lanes", lanes)
        self.train_loader: DataLoader[Any] | None = None
        self._epochs: Epochs | None = None
        self._separator: packed.Separator | None = None
        self._checkpoint: Path | None = None
        # `_has_random_state` is True while `_run_epoch` has loaded the generators' state already.
        self._allow_changes = self._has_random_state = False
        self._epoch = 0
        super().__init__(*arguments, **options)
        TRANSFORMERS.require(self, "_loss_shifts_labels", "_created_lr_scheduler")
        self._loss_shifts_labels: bool = self._loss_shifts_labels or labels.is_causal(self.model)

    def _validate_args(self) -> None:
        """Hide a pipe from the check that asks for `max_steps`, as `train` can count its steps."""
        is_ours = isinstance(self.train_dataset, BasePipe | DataLoader)
        with gathering.replaced(self, "train_dataset", None if is_ours else self.train_dataset):
            super()._validate_args()

    def train(
        self,
        resume_from_checkpoint: Any = None,
        *arguments: Any,
        allow_changes: bool = False,
        **options: Any,
    ) -> Any:
        """Train as `transformers.Trainer` does.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last finished one in
                `output_dir`.
            *arguments: Those of transformers' `train`.
            allow_changes: Resume although a mix has other weights or inputs, or, at the end of an
                epoch, although the data differs. See `sp.DataLoader.load_state_dict`.
            **options: Those of transformers' `train`.
        """
        self._allow_changes = checks.flag("allow_changes", allow_changes)
        if (folder := resume_from_checkpoint) is True:
            folder = self._last_checkpoint()
        self._checkpoint = Path(folder) if folder else None
        return super().train(folder or resume_from_checkpoint, *arguments, **options)

    def _last_checkpoint(self) -> str | None:
        output, on_each_node = self.args.output_dir, self.args.save_on_each_node
        if finished := checkpoints.last_finished(output, on_each_node=on_each_node):
            return finished
        # With other data sets, transformers also starts from a checkpoint that has only weights.
        last: str | None = get_last_checkpoint(output)
        if last and isinstance(self.train_dataset, BasePipe | DataLoader):
            raise ValueError(
                f"{output} has no finished checkpoint. {last} lacks a file or a part of one"
                f"{' on some node' if on_each_node else ''}, as after a kill during the save. To "
                "start from the beginning, delete it and call train() without "
                "resume_from_checkpoint."
            )
        return last

    def get_train_dataloader(self) -> Any:
        data = self.train_dataset
        if isinstance(data, BasePipe | DataLoader):
            self._refuse_own_rule("get_train_dataloader", "_get_train_sampler")
        if isinstance(data, BasePipe):
            size, collator = self._train_batch_size, self._collator_for(data, "Training")
            resumed = None if self.args.ignore_data_skip else self._checkpoint
            is_old = resumed is not None and checkpoints.predates_shuffling(resumed)
            return loaders.for_training(
                data, self.args, size, collator, lanes=self.lanes, keep_order=is_old
            )
        if self.lanes is not None:
            raise ValueError(
                f"lanes= is for a train_dataset that is a pipe, not a {type(data).__name__}. "
                "An sp.DataLoader takes lanes= itself."
            )
        return data if isinstance(data, DataLoader) else super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        loader = self._evaluation_loader(data, "get_eval_dataloader")
        return super().get_eval_dataloader(eval_dataset) if loader is None else loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loader = self._evaluation_loader(test_dataset, "get_test_dataloader")
        return super().get_test_dataloader(test_dataset) if loader is None else loader

    def _evaluation_loader(self, data: Any, method: str) -> DataLoader[Any] | None:
        if not isinstance(data, BasePipe | DataLoader):
            return None
        self._refuse_own_rule(method, "_get_eval_sampler")
        if isinstance(data, DataLoader):
            return data
        return loaders.for_evaluation(data, self.args, self._collator_for(data, "Evaluation"))

    def _refuse_own_rule(self, method: str, sampler: str) -> None:
        """Raise if another class chooses the rows of `method`, as a pipe would bypass its rule."""
        for owner, name in ((super(), method), (self, sampler), (self, "_get_dataloader")):
            function = getattr(getattr(owner, name), "__func__", None)
            if function is not getattr(self._base, name):
                raise TypeError(
                    f"{type(self).__name__} chooses its rows with its own {name}, which a pipe "
                    f"would bypass. Give it the data set that it expects, or override {method} "
                    "to return an sp.DataLoader whose pipe follows the same rule."
                )

    def _collator_for(self, pipe: BasePipe[Any], purpose: str) -> Any:
        collator = packed.collator_for(pipe._runtime.graph, self.data_collator)
        return self._get_collator_with_removed_columns(collator, purpose)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, DataLoader):
            return super().evaluation_loop(dataloader, *arguments)
        self._check(dataloader)
        if self.is_in_train and dataloader is self.train_loader:
            raise ValueError(
                "this sp.DataLoader is being trained on, and evaluating it would lose its "
                "position in the epoch. Evaluate its pipe, or another loader over that pipe."
            )
        loaders.check_evaluable(dataloader)
        evaluation = self._evaluation_of(dataloader)
        with evaluation.installed():
            output = super().evaluation_loop(evaluation, *arguments)
        if (loss := evaluation.loss()) is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        return output._replace(num_samples=evaluation.rows)

    def _evaluation_of(self, loader: DataLoader[Any]) -> Evaluation:
        return Evaluation(self, loader)

    def _epochs_of(self, loader: DataLoader[Any]) -> Epochs:
        return Epochs(loader, self.args.gradient_accumulation_steps)

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(dataloader, Epochs) and dataloader.counts is not None:
            batch = self.get_total_train_batch_size(self.args)
            return len(dataloader) * batch // self.args.gradient_accumulation_steps
        if isinstance(dataloader, Epochs | Evaluation):
            return dataloader.examples
        return super().num_examples(dataloader)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Position the loader, and correct the numbers of epochs and steps to match it."""
        self.train_loader = self._epochs = self._separator = None
        if not isinstance(dataloader, DataLoader):
            return super().set_initial_training_values(args, dataloader)
        self._check(dataloader)
        self.train_loader = dataloader
        self._epochs = epochs = self._epochs_of(dataloader)
        self._separator = packed.Separator(self, dataloader)
        done = self._position_loader(epochs)
        if not epochs.sized and args.max_steps <= 0:
            resumed = None if args.ignore_data_skip else self._checkpoint
            saved = resumed and checkpoints.saved_entry(resumed, "counts")
            epochs.count(args.num_train_epochs, saved)
        values = super().set_initial_training_values(args, epochs)
        if not epochs.sized:
            return values
        _, updates, examples, samples, batch, batches, planned = values
        if args.max_steps > 0:
            last, steps = epochs.epochs_after(planned - done), planned
        else:
            last = math.ceil(args.num_train_epochs)
            steps = epochs.schedule_steps(args.num_train_epochs, done)
        return last, updates, examples, samples * steps / max(planned, 1), batch, batches, steps

    def _position_loader(self, epochs: Epochs) -> int:
        """Move the loader to where training starts, and return the optimizer steps done so far."""
        loader = epochs.loader
        if self._checkpoint is None:
            loader.set_epoch(0)
            return 0
        saved = transformers.TrainerState.load_from_json(self._checkpoint / TRAINER_STATE_NAME)
        if self.args.ignore_data_skip:
            loader.set_epoch(int(saved.epoch or 0))
            warn(
                f"with ignore_data_skip=True, epoch {loader.epoch} begins at its first sample. "
                "Without it, the resume is exact."
            )
        else:
            checkpoints.restore(self._checkpoint, loader, allow_changes=self._allow_changes)
            if epochs.sized and not epochs.batches_left:
                epochs.skip_loaded_epoch()
        return int(saved.global_step)

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        """Return the epoch to start in and its batches that are done, as the loader has them."""
        default = super()._init_training_state(*arguments, **options)
        if (epochs := self._epochs) is None:
            return default
        state = self.state
        if epochs.counts is not None:
            state.max_steps = state.global_step + epochs.steps_until(self.args.num_train_epochs)
        if state.global_step >= state.max_steps:
            return state.num_train_epochs, 0
        done = epochs.updates_done(state.global_step)
        return epochs.loader.epoch, done * self.args.gradient_accumulation_steps

    def _run_epoch(self, **options: Any) -> None:
        """Run the rest of the loader's epoch, with the Trainer's step counts set to match."""
        if (epochs := self._epochs) is None:
            super()._run_epoch(**options)
            return
        self._epoch, accumulation = options["epoch"], self.args.gradient_accumulation_steps
        options["train_dataloader"] = epochs
        first = self._epoch == options["epochs_trained"]
        ending = nullcontext() if epochs.counts is None else Ending(self, epochs).installed()
        if epochs.sized:
            batches = first * options["steps_trained_in_current_epoch"] + epochs.batches_left
            if epochs.counts is not None:  # Only the loader knows where the epoch really ends.
                batches = sys.maxsize
            options["steps_in_epoch"] = batches
            options["num_update_steps_per_epoch"] = -(-batches // accumulation)
        try:
            if first:
                # The Trainer would load this only after the first fetch, in which a collator may
                # draw random numbers.
                self._load_rng_state(options["resume_from_checkpoint"])
                self._has_random_state = True
            with ending, gathering.of_unequal_rows(self.accelerator):
                super()._run_epoch(**options)
        finally:
            self._has_random_state = False
            epochs.pause()
        if not self.control.should_training_stop:
            epochs.leave(self._epoch)

    def _load_rng_state(self, checkpoint: Any) -> None:
        if not self._has_random_state:
            super()._load_rng_state(checkpoint)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip no batches of a pipe, as its loader is at the saved position already."""
        if isinstance(dataloader, Epochs):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *arguments: Any) -> Any:
        """Fetch one optimizer step's batches, and end the epoch if there are none."""
        if (epochs := self._epochs) is None or self._separator is None:
            return super().get_batch_samples(epoch_iterator, *arguments)
        epochs.begin_update(step := self.state.global_step)
        separated = (self._separator(batch) for batch in epoch_iterator)
        batches, items = super().get_batch_samples(separated, *arguments)
        if not (batches or step):
            raise too_few_rows()
        if not batches:  # the Trainer would ask again, up to max_steps times
            self.control.should_epoch_stop = True
        return batches, items

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if (epochs := self._epochs) is not None:
            step = self.state.global_step
            # `should_save` is False if a signal asks for the checkpoint, which may be in mid-step.
            if self.control.should_save and self.control.should_epoch_stop:
                epochs.leave(self._epoch)
            # Write this first, so that any folder or upload with the Trainer's state has it too.
            if self.args.should_save:
                folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
                checkpoints.write(folder, epochs.state(step), epochs.entries(step))
        super()._save_checkpoint(model, trial)

    def _check(self, loader: DataLoader[Any]) -> None:
        """Raise if the Trainer can't use this loader."""
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise NotImplementedError(
                "shardpipes' Trainer gives each process different rows, which tensor, context and "
                "sequence parallelism don't allow. See docs/reference/trainers.md."
            )
        if self.accelerator.split_batches:
            raise ValueError("split_batches has no meaning for a pipe; give the size per device")
        loaders.check_split(loader, self.args)


def _check_version() -> None:
    """Raise if the installed transformers lacks a method or an argument in `_OVERRIDDEN`."""
    TRANSFORMERS.require(transformers.Trainer, *_OVERRIDDEN)
    for method, needed in _OVERRIDDEN.items():
        parameters = inspect.signature(getattr(transformers.Trainer, method)).parameters
        if missing := set(needed) - set(parameters):
            raise TRANSFORMERS.changed(f"{min(missing)} in Trainer.{method}")
