"""Running the Trainer's evaluation loop on ranks that have unequal shares.

That loop gathers after every step, and a sharded model needs all ranks in every forward pass. So a
rank with no batch runs another's, and gathering leaves that out. No batch is padded with rows,
which would enter its loss.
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

from shardpipes.integrations.transformers import packed
from shardpipes.loader.data_loader import DataLoader
from shardpipes.loader.fullsync import silencing_uneven
from shardpipes.loader.levelling import summed
from shardpipes.order.schedule import Schedule
from shardpipes.state.progress import Progress


class Evaluation:
    """One pass. The loop takes it for a loader that Accelerate has prepared."""

    remainder = -1  # the rows that Accelerate should cut off: none

    def __init__(self, trainer: Any, loader: DataLoader[Any]) -> None:
        self._trainer, self._loader, self._epoch_loop = trainer, loader, loader._epoch_loop
        self._rank, self._ranks = trainer.args.process_index, trainer.args.world_size
        self.end_of_dataloader = False
        self.rows = 0
        self._counts: list[int] = []  # each rank's rows in this step
        self._loss_comes_next = False
        self._losses: list[torch.Tensor] = []  # each batch's, with its weight
        loader.set_epoch(0)

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer, gradients = self._trainer, self._trainer.accelerator.gradient_state
        with ExitStack() as stack:
            for owner, name, value in (
                (trainer, "gather_function", self._gathered),
                # On the instance, so that a subclass's own step is seen too.
                (trainer, "prediction_step", self._noting_loss(trainer.prediction_step)),
                # Or a batch's loss would depend on the other ranks' batches.
                (trainer.args, "average_tokens_across_devices", False),
            ):
                stack.enter_context(_replaced(owner, name, value))
            gradients._add_dataloader(self)
            stack.callback(gradients._remove_dataloader, self)
            stack.enter_context(silencing_uneven(self._epoch_loop.runtime))
            yield

    def __len__(self) -> int:
        if not self._epoch_loop.plan.sized:
            raise TypeError("the pipe has no len()")
        return self._epoch_loop.steps(Progress(0)).count

    @property
    def examples(self) -> int:
        return self._epoch_loop.steps(Progress(0)).size

    def __iter__(self) -> Iterator[Any]:
        steps = self._steps()
        if (ahead := next(steps, None)) is not None:
            packed.check_batch(self._loader, ahead[0], self._trainer.model)
        while ahead is not None:
            (batch, self._counts), ahead = ahead, next(steps, None)
            self.end_of_dataloader = ahead is None
            self.rows += sum(self._counts)
            yield batch

    def loss(self) -> float | None:
        """The mean over all that the model averages a batch over: labelled tokens, or rows."""
        if not self._losses:
            return None
        gathered = self._trainer.accelerator.gather(torch.stack(self._losses))
        pairs = [(loss, weight) for loss, weight in gathered.tolist() if weight]
        if self._trainer.args.logging_nan_inf_filter:
            pairs = [pair for pair in pairs if math.isfinite(pair[0])] or pairs
        weights = sum(weight for _, weight in pairs)
        return sum(loss * weight for loss, weight in pairs) / weights if weights else math.nan

    def _steps(self) -> Iterator[tuple[Any, list[int]]]:
        batches, ranks = iter(self._loader), range(self._ranks)
        while True:
            held = list(islice(batches, 1))
            rows = (find_batch_size(held[0]) or 1) if held else 0
            counts = [rows * (rank == self._rank) for rank in ranks]
            counts = summed(counts, None) if self._ranks > 1 else counts
            if not any(counts):
                return
            if not all(counts):
                lent = held[:1] or [None]
                dist.broadcast_object_list(lent, src=counts.index(max(counts)))
                held = held or lent
            yield held[0], counts

    def _noting_loss(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def noting(model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            weight = self._weight(inputs)
            outputs = step(model, inputs, *arguments, **options)
            if (loss := outputs[0]) is not None:
                self._loss_comes_next = True
                self._losses.append(torch.stack([loss.float().mean(), weight.to(loss.device)]))
            return outputs

        return noting

    def _weight(self, inputs: Any) -> torch.Tensor:
        rows, trainer = self._counts[self._rank], self._trainer
        labels = trainer._get_num_items_in_batch([inputs], trainer.args.device) if rows else None
        return torch.as_tensor(rows if labels is None else labels).sum().float()

    def _gathered(self, outputs: Any) -> Any:
        if self._loss_comes_next:  # repeated as often as a full batch has rows
            self._loss_comes_next = False
            outputs = outputs[:1].repeat(self._counts[self._rank])
        elif self._ranks > 1 and self._trainer.args.eval_use_gather_object:
            shares = gather_object([list(outputs) if self._counts[self._rank] else []])
            return [shares[rank][at] for rank, at in self._order(list(map(len, shares)))]
        if self._ranks == 1:
            return outputs
        return recursively_apply(self._gathered_tensor, outputs, error_on_other_type=True)

    def _gathered_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator = self._trainer.accelerator
        tensor = torch.atleast_1d(tensor)[: None if self._counts[self._rank] else 0]
        sizes = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        filler = tensor.new_zeros(max(sizes) - len(tensor), *tensor.shape[1:])
        gathered: torch.Tensor = accelerator.gather(torch.cat([tensor, filler]))
        return gathered[[rank * max(sizes) + at for rank, at in self._order(sizes)]]

    def _order(self, sizes: list[int]) -> list[tuple[int, int]]:
        """A step's outputs in the pipe's order, each as a rank and a place in its batch."""
        places = [(rank, at) for rank, size in enumerate(sizes) for at in range(size)]
        # The ranks of a counted pipe take a step's rows in turn, and those of one lane its batches.
        if self._epoch_loop.plan.counted:
            if self._epoch_loop.plan.batch and sizes == self._counts:
                places.sort(key=lambda place: place[1])
        elif self._loader.lanes == 1:
            schedule = Schedule(1, self._ranks)
            places.sort(key=lambda place: schedule.position(place[0], turn=0))
        return places


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    held = vars(owner)
    before = {name: held[name]} if name in held else {}
    held[name] = value
    try:
        yield
    finally:
        del held[name]
        held.update(before)
