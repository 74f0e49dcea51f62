"""GRPO's training batches, and the position among them.

A "generation" is the prompts for which TRL generates completions at once. TRL then trains on those
completions for several batches, and expects to be given the same prompts for each of them.
"""

from collections.abc import Generator
from typing import Any

from shardpipes.errors import StateError
from shardpipes.integrations.transformers.counting import Ratio
from shardpipes.integrations.transformers.epochs import Epochs
from shardpipes.integrations.trl import groups
from shardpipes.integrations.trl.rows import Row
from shardpipes.loader.data_loader import DataLoader

ENTRY = "generation"  # the key in the checkpoint's file
FORMAT = 1


class Batch(list[Row]):
    """A rank's rows of a generation, with the `number` of this batch in its epoch."""

    def __init__(self, rows: list[Row], number: int) -> None:
        super().__init__(rows)
        self.number = number


class Generations(Epochs):
    """The epochs of a `PromptLoader`. As in TRL, prompts that fill no generation are left out."""

    def __init__(self, loader: DataLoader[Any], trainer: Any) -> None:
        args = trainer.args
        super().__init__(loader, args.gradient_accumulation_steps)
        self._trainer = trainer
        self._prompts = args.generation_batch_size // trainer.num_generations
        self._batches = args.steps_per_generation * trainer.num_iterations
        self._ratio = Ratio(self._prompts, self._batches)
        self._done_before_update = 0  # `_part_done` at the time of `begin_update`

    def _rest(self) -> Generator[Batch]:
        prompts = iter(self.loader)

        def next_generation() -> list[Row]:
            before = self._epoch_loop.progress.copy()
            taken = groups.next_prompts(prompts, self._prompts)
            if len(taken) < self._prompts:
                self._before_held = None
                return []
            self._before_held = before
            return groups.own_part(taken, self._trainer.num_generations, self._trainer)

        rows = next_generation()
        while rows:
            batch = Batch(rows, self._batches_done)
            self._part_done = (self._part_done + 1) % self._batches
            if not self._part_done:  # Fetch ahead, so that the epoch ends with its last batch.
                rows = next_generation()
            yield batch

    def leave(self, epoch: int) -> None:
        super().leave(epoch)
        self._part_done = 0

    def begin_update(self, global_step: int) -> None:
        super().begin_update(global_step)
        self._done_before_update = self._part_done

    def entries(self, global_step: int) -> dict[str, Any]:
        is_unfinished = self._before_update and self._before_update[0] == global_step
        done = self._done_before_update if is_unfinished else self._part_done
        sizes = {"prompts": self._prompts, "batches": self._batches, "done": done}
        return super().entries(global_step) | {ENTRY: {"format": FORMAT, **sizes}}

    def restore(self, saved: Any, *, allow_changes: bool) -> None:
        """Go on within the generation at which the loader stands. `saved` is its entry."""
        try:
            prompts, batches, done = (int(saved[name]) for name in ("prompts", "batches", "done"))
            is_valid = saved["format"] == FORMAT and 0 <= done < batches
        except (KeyError, TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise StateError(
                f"the checkpoint's entry {ENTRY!r} is {saved!r}, which this version of shardpipes' "
                "GRPOTrainer did not write. To restart the epoch, which repeats prompts, set "
                "ignore_data_skip=True."
            )
        if prompts == self._prompts:
            self._part_done = done * self._batches // batches
        elif done and not allow_changes:
            raise StateError(
                f"the checkpoint was saved within a generation of {prompts} prompts, but this "
                f"run's have {self._prompts}. Set generation_batch_size="
                f"{prompts * self._trainer.num_generations}. Or, to train on all those prompts "
                "again, write train(resume_from_checkpoint=..., allow_changes=True)."
            )
