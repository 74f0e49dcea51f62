"""Making TRL's own evaluation metrics count each row once.

In each step, TRL gathers a metric over the ranks, and appends its mean to a list. At the end it
logs the mean of that list. So a borrowed batch would count, and a short step as much as a full one.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import recursively_apply

from shardpipes.integrations.transformers import gathering
from shardpipes.integrations.transformers.evaluation import Evaluation


class MetricsEvaluation(Evaluation):
    """An evaluation in which TRL's metrics leave out borrowed batches, and weigh the steps."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        accelerator = self._trainer.accelerator
        with super().installed(), gathering.replaced(accelerator, "gather", self._gather):
            yield
        self._weigh_steps()

    def _gather(self, tensors: Any) -> Any:
        """Accelerate's `gather`, without the results of a borrowed batch."""

        def joined(tensor: torch.Tensor) -> torch.Tensor:
            shares = gathering.of_each_rank(torch.atleast_1d(tensor))
            return torch.cat([one for one, rows in zip(shares, self._counts, strict=True) if rows])

        return recursively_apply(joined, tensors, error_on_other_type=True)

    def _weigh_steps(self) -> None:
        """Replace each list of the steps' metrics by its mean, weighted as the loss is."""
        if not self._losses:
            return
        own = torch.stack(self._losses)[:, 1]
        weights = self._trainer.accelerator.gather(own).view(-1, len(own)).sum(0).tolist()
        for values in self._trainer._metrics["eval"].values():
            if len(values) == len(weights):
                pairs = [p for p in zip(values, weights, strict=True) if not math.isnan(p[0])]
                if total := sum(weight for _, weight in pairs):
                    values[:] = [sum(value * weight for value, weight in pairs) / total]
