"""Running the Trainer's evaluation loop on ranks that have unequal shares.

That loop gathers after every step, and a sharded model needs all ranks in every forward pass. So a
rank that has no batch runs another rank's batch, and gathering leaves that result out. No batch is
padded with extra rows, as they would enter its loss.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import gather_object, recursively_apply
from transformers.trainer_pt_utils import find_batch_size

from shardpipes.integrations.transformers import gathering, packed
from shardpipes.integrations.transformers.labels import IGNORED
from shardpipes.loader.data_loader import DataLoader
from shardpipes.loader.equal_steps import from_each_rank
from shardpipes.order.schedule import Schedule
from shardpipes.state.progress import Progress


class Evaluation:
    """One evaluation pass, which the Trainer's loop takes for a loader from Accelerate."""

    remainder = -1  # the rows that Accelerate should cut off: none

    def __init__(self, trainer: Any, loader: DataLoader[Any]) -> None:
        self._trainer, self._loader, self._epoch_loop = trainer, loader, loader._epoch_loop
        self._rank, self._ranks = trainer.args.process_index, trainer.args.world_size
        self.end_of_dataloader = False
        self.rows = 0  # so far, over all ranks
        self._counts: list[int] = []  # each rank's rows in this step
        self._loss_comes_next = False  # whether the loop's next gather is that of the loss
        self._losses: list[torch.Tensor] = []  # (loss, weight) for each batch
        loader.set_epoch(0)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Replace the Trainer's gathering, and record each step's loss, inside this context."""
        trainer, gradients = self._trainer, self._trainer.accelerator.gradient_state
        with ExitStack() as stack:
            for owner, name, value in (
                (trainer, "gather_function", self._gathered),
                (trainer.accelerator, "gather_for_metrics", self._gathered_for_metrics),
                # This is set on the instance, so that it also wraps a subclass's own step.
                (trainer, "prediction_step", self._recording_loss(trainer.prediction_step)),
                # Otherwise a batch's loss would depend on the other ranks' batches.
                (trainer.args, "average_tokens_across_devices", False),
                # Each row must count once, in the order of one process.
                (self._epoch_loop, "levelled", "never"),
            ):
                stack.enter_context(gathering.replaced(owner, name, value))
            stack.enter_context(gathering.of_unequal_rows(trainer.accelerator))
            gradients._add_dataloader(self)
            stack.callback(gradients._remove_dataloader, self)
            yield

    def __len__(self) -> int:
        if not self._epoch_loop.plan.sized:
            raise TypeError("the pipe has no len()")
        return self._epoch_loop.steps(Progress(0)).count

    @property
    def examples(self) -> int:
        """The rows of the whole pass, over all ranks."""
        return self._epoch_loop.steps(Progress(0)).size

    def __iter__(self) -> Iterator[Any]:
        steps, separated = self._steps(), packed.Separator(self._trainer, self._loader)
        ahead = next(steps, None)
        while ahead is not None:
            (batch, self._counts), ahead = ahead, next(steps, None)
            self.end_of_dataloader = ahead is None
            self.rows += sum(self._counts)
            yield separated(batch)

    def loss(self) -> float | None:
        """The pass's mean loss, per predicted token of a language model, or else per row."""
        if not self._losses:
            return None
        gathered = self._trainer.accelerator.gather(torch.stack(self._losses))
        pairs = [(loss, weight) for loss, weight in gathered.tolist() if weight]
        if self._trainer.args.logging_nan_inf_filter:
            pairs = [pair for pair in pairs if math.isfinite(pair[0])] or pairs
        weights = sum(weight for _, weight in pairs)
        return sum(loss * weight for loss, weight in pairs) / weights if weights else math.nan

    def _steps(self) -> Iterator[tuple[Any, list[int]]]:
        """Yield a batch and each rank's number of rows, for as long as any rank has a batch."""
        batches = iter(self._loader)
        while True:
            fetched = list(islice(batches, 1))  # empty once this rank has run out
            rows = self._rows_in(fetched[0]) if fetched else 0
            counts = from_each_rank(rows, None) if self._ranks > 1 else [rows]
            if not any(counts):
                return
            if not all(counts):
                shared = fetched[:1] or [None]
                dist.broadcast_object_list(shared, src=counts.index(max(counts)))
                fetched = fetched or shared
            yield fetched[0], counts

    def _rows_in(self, batch: Any) -> int:
        return int(find_batch_size(batch) or 1)

    def _recording_loss(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def recording(model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            weight = self._weight(inputs)
            outputs = step(model, inputs, *arguments, **options)
            if (loss := outputs[0]) is not None:
                self._loss_comes_next = True
                self._losses.append(torch.stack([loss.float().mean(), weight.to(loss.device)]))
            return outputs

        return recording

    def _weight(self, inputs: Any) -> torch.Tensor:
        """A batch's weight in the loss: its labelled tokens or rows, or 0 if it is borrowed."""
        rows, trainer = self._counts[self._rank], self._trainer
        counted = trainer._get_num_items_in_batch([inputs], trainer.args.device) if rows else None
        if rows and trainer._loss_shifts_labels and inputs.get("labels") is not None:
            labels = torch.as_tensor(inputs["labels"])
            if labels.numel() == rows:  # A subclass, such as a reward model, labels whole rows.
                counted = None
            elif counted is None:  # The Trainer counts only for a model that takes the count.
                counted = labels[..., 1:] != IGNORED
        return torch.as_tensor(rows if counted is None else counted).sum().float()

    def _gathered(self, outputs: Any) -> Any:
        """The Trainer's `gather_function`: all ranks' real outputs, in the pipe's order."""
        if self._loss_comes_next:  # the loop has repeated it for each row of a full batch
            self._loss_comes_next = False
            outputs = outputs[:1].repeat(self._counts[self._rank])
            return self._gathered_for_metrics(outputs)
        return self._gathered_for_metrics(outputs, self._trainer.args.eval_use_gather_object)

    def _gathered_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Accelerate's `gather_for_metrics`, without the results of a borrowed batch."""
        if self._ranks == 1:
            return input_data
        if use_gather_object or not _has_only_tensors(input_data):
            shares = gather_object([list(input_data) if self._counts[self._rank] else []])
            return [shares[rank][row] for rank, row in self._order(list(map(len, shares)))]
        return recursively_apply(self._gathered_tensor, input_data)

    def _gathered_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        own = torch.atleast_1d(tensor)[: None if self._counts[self._rank] else 0]
        shares = gathering.of_each_rank(own)
        sizes = list(map(len, shares))
        return torch.cat(shares)[[sum(sizes[:rank]) + row for rank, row in self._order(sizes)]]

    def _order(self, sizes: list[int]) -> list[tuple[int, int]]:
        """A step's outputs in the pipe's order, each as a rank and a row of its batch."""
        pairs = [(rank, row) for rank, size in enumerate(sizes) for row in range(size)]
        # With a counted pipe the ranks take turns by row. With one lane they take turns by batch.
        if self._epoch_loop.plan.counted:
            if self._epoch_loop.plan.batch and sizes == self._counts:
                pairs.sort(key=lambda pair: pair[1])
        elif self._loader.lanes == 1:
            schedule = Schedule(1, self._ranks)
            pairs.sort(key=lambda pair: schedule.position(pair[0], turn=0))
        return pairs


def _has_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
