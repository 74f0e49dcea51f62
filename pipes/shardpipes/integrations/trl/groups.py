"""Giving each rank its part of GRPO's groups.

A group is one prompt, repeated for each of its completions. TRL lays a step's groups end to end,
and expects rank r to hold the r-th of equal parts. A step may have fewer prompts than there are
ranks, so the prompts can't be sharded: every rank reads them all, and keeps its part.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch
from accelerate.utils import broadcast_object_list

from shardpipes.core.graph import rewrite
from shardpipes.core.stage import Stage
from shardpipes.integrations.transformers import gathering, loaders
from shardpipes.integrations.trl import rows
from shardpipes.integrations.trl.evaluation import MetricsEvaluation
from shardpipes.integrations.trl.rows import Row
from shardpipes.loader.data_loader import DataLoader
from shardpipes.plan.roles import is_shard
from shardpipes.runtime.torch_loader import BasePipe
from shardpipes.stages.shard import WORKERS_ONLY


class PromptLoader(DataLoader[Row]):
    """A loader that gives every rank all the rows of the `sharded` one, one at a time.

    Its state therefore fits any number of ranks, and any number of prompts in a step.
    """

    def __init__(self, sharded: Any, args: Any) -> None:
        if args.world_size > 1 and sharded._epoch_loop.plan.follows_real_ranks:
            raise ValueError(
                "GRPO needs the same prompts on every process, but this stream may split itself "
                "over them. Give sp.source the whole stream, with presharded='none' or 'workers'."
            )
        options: dict[str, Any] = {**loaders.worker_options(args), "pin_memory": False}
        super().__init__(
            BasePipe(rewrite(sharded.dataset._runtime.graph, _over_workers)),
            batch_size=None,
            collate_fn=rows.copied,
            persistent_workers=sharded.persistent_workers,
            lanes=sharded.lanes,
            **options,
        )


def _over_workers(stage: Stage) -> Stage:
    if not is_shard(stage):
        return stage
    return replace(stage, options=replace(WORKERS_ONLY, by=stage.options.by))


def next_prompts(prompts: Iterator[Row], count: int) -> list[Row]:
    """Up to `count` prompts. All ranks take the first rank's, as a random stage may differ."""
    shared: list[Row] = broadcast_object_list([list(islice(prompts, count))])[0]
    return shared


def own_part(prompts: list[Row], generations: int, trainer: Any) -> list[Row]:
    """This rank's rows of the groups. A field that a row lacks is None, as in a `Dataset`."""
    size = len(prompts) * generations // trainer.args.world_size
    start = size * trainer.args.process_index
    missing = dict.fromkeys(name for prompt in prompts for name in prompt)
    part = [missing | rows.copied(prompts[at // generations]) for at in range(start, start + size)]
    collated: list[Row] = trainer._get_collator_with_removed_columns(trainer.data_collator)(part)
    return collated


class GroupEvaluation(MetricsEvaluation):
    """One evaluation pass over a `PromptLoader`.

    If the last step's groups don't divide among the ranks, some are repeated after them as filler.
    `GRPOTrainer` leaves the filler out of its metrics.
    """

    def __init__(self, trainer: Any, loader: DataLoader[Any]) -> None:
        super().__init__(trainer, loader)
        self._generations: int = trainer.num_generations_eval
        size: int = trainer.args.eval_batch_size * self._ranks
        self._prompts: int = size // self._generations
        if size % self._generations:
            raise ValueError(
                f"per_device_eval_batch_size={trainer.args.eval_batch_size} on {self._ranks} "
                f"processes does not hold whole groups of num_generations_eval={self._generations}"
            )
        self._real_rows = 0  # This step's rows on all ranks, without the filler.

    @contextmanager
    def installed(self) -> Iterator[None]:
        with super().installed(), gathering.replaced(self._trainer, "_real_rows", None):
            yield

    def __len__(self) -> int:
        return math.ceil(super().__len__() / self._prompts)

    def __iter__(self) -> Iterator[Any]:
        prompts = iter(self._loader)
        multiple = self._ranks // math.gcd(self._ranks, self._generations)
        while step := next_prompts(prompts, self._prompts):
            self.rows += len(step)
            self._real_rows = len(step) * self._generations
            filled = list(islice(cycle(step), len(step) + -len(step) % multiple))
            part = own_part(filled, self._generations, self._trainer)
            self._counts = [len(part)] * self._ranks
            self._trainer._real_rows = self._real_rows if len(filled) > len(step) else None
            yield part

    def _weight(self, inputs: Any) -> torch.Tensor:
        return torch.tensor(self._real_rows / self._ranks)
