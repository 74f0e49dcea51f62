"""The subclass of TRL's `GRPOTrainer`."""

import math
from typing import Any

import torch
import trl

from shardpipes.integrations.transformers import checkpoints, gathering
from shardpipes.integrations.transformers.epochs import Epochs
from shardpipes.integrations.transformers.evaluation import Evaluation
from shardpipes.integrations.trl import generations, groups
from shardpipes.integrations.trl.base import BaseTrainer, is_pipe
from shardpipes.integrations.trl.version import TRL
from shardpipes.loader.data_loader import DataLoader

# The losses that TRL divides by `num_items_in_batch`.
_OVER_ALL_TOKENS = ("cispo", "dapo", "vespo")


class GRPOTrainer(BaseTrainer, trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's `GRPOTrainer`, which also takes pipes of rows with a "prompt".

    Every process reads all the prompts, and takes its part of the groups, which may span processes.
    Resuming is as in `shardpipes.integrations.transformers.Trainer`.

    Args:
        *arguments: Those of `trl.GRPOTrainer`.
        lanes: As in shardpipes' `Trainer`.
        **options: Those of `trl.GRPOTrainer`. `train_dataset` and `eval_dataset` may be pipes.
    """

    _base = trl.GRPOTrainer
    _overridden = (
        "_prepare_inputs",
        "_generate",
        "_calculate_rewards",
        "_generate_and_score_completions",
    )
    # In an evaluation step that has filler: the rows of all ranks that come before it.
    _real_rows: int | None = None

    def _sampling_strategy(self) -> str:
        return "random" if self.shuffle_dataset else "sequential"

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        return self._of_prompts(loader) if is_pipe(self.train_dataset) else loader

    def _evaluation_loader(self, data: Any, method: str) -> DataLoader[Any] | None:
        loader = super()._evaluation_loader(data, method) if is_pipe(data) else None
        return None if loader is None else self._of_prompts(loader)

    def _of_prompts(self, sharded: DataLoader[Any]) -> DataLoader[Any]:
        super()._check(sharded)
        return groups.PromptLoader(sharded, self.args)

    def _check(self, loader: DataLoader[Any]) -> None:
        if not isinstance(loader, groups.PromptLoader):
            raise TypeError("GRPOTrainer forms its own groups; give it a pipe, and not a loader")

    def _epochs_of(self, loader: DataLoader[Any]) -> Epochs:
        TRL.require(self, "_step", "_buffered_inputs")
        self._buffered_inputs = None  # An earlier `train` may have left its completions.
        return generations.Generations(loader, self)

    def _position_loader(self, epochs: Epochs) -> int:
        done = super()._position_loader(epochs)
        if self._checkpoint is not None and not self.args.ignore_data_skip:
            assert isinstance(epochs, generations.Generations)
            saved = checkpoints.saved_entry(self._checkpoint, generations.ENTRY)
            epochs.restore(saved, allow_changes=self._allow_changes)
        return done

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        """Tell TRL which batch this is, from which it knows when to generate."""
        if not isinstance(generation_batch, generations.Batch):
            return super()._prepare_inputs(generation_batch)
        self._step = generation_batch.number
        # Otherwise TRL derives the number from the optimizer steps, which fails after a resize.
        with gathering.replaced(self.args, "ignore_data_skip", True):
            return super()._prepare_inputs(generation_batch)

    def _evaluation_of(self, loader: DataLoader[Any]) -> Evaluation:
        return groups.GroupEvaluation(self, loader)

    # The methods below leave the filler of an evaluation's last step out of TRL's metrics.

    def _generate(self, prompts: list[Any]) -> Any:
        if (real := self._real_rows) is None:
            return super()._generate(prompts)
        gather = self.accelerator.gather

        def without_filler(values: torch.Tensor) -> Any:
            return gather(values)[: real if values.ndim else None]

        with gathering.replaced(self.accelerator, "gather", without_filler):
            return super()._generate(prompts)

    def _calculate_rewards(self, *arguments: Any, **options: Any) -> Any:
        rewards = super()._calculate_rewards(*arguments, **options)
        if self._real_rows is not None:
            rewards[self._real_rows :] = torch.nan  # TRL takes such a row to have no reward.
        return rewards

    def _generate_and_score_completions(self, inputs: list[Any]) -> Any:
        scored = super()._generate_and_score_completions(inputs)
        if (real := self._real_rows) is not None:
            mask = scored["completion_mask"]
            mask[max(real - self.args.process_index * len(inputs), 0) :] = 0
            tokens = (mask * scored.get("tool_mask", 1)).sum()
            scored["num_items_in_batch"] = self.accelerator.gather(tokens).sum()
            summed = self.multi_objective_aggregation == "sum_then_normalize"
            # Only then does each group have a deviation of its own, which is NaN for the filler.
            if summed and self.scale_rewards != "batch" and self.num_generations_eval > 1:
                rows = len(inputs) * self.args.world_size
                self._metrics["eval"]["frac_reward_zero_std"][-1] *= rows / real
        return scored

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        loss = super().compute_loss(model, inputs, *arguments, **options)
        if (real := self._real_rows) is None or self.loss_type in _OVER_ALL_TOKENS:
            return loss
        # The other losses are means over rows, or for "bnpo" over ranks, in which filler is 0.
        part = len(inputs["completion_mask"])
        counted = math.ceil(real / part) if self.loss_type == "bnpo" else real / part
        return loss * self.args.world_size / counted
