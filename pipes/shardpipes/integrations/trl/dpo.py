"""The subclass of TRL's `DPOTrainer`."""

from typing import Any

import trl

from shardpipes.integrations.transformers.evaluation import Evaluation
from shardpipes.integrations.trl.base import BaseTrainer, is_pipe
from shardpipes.integrations.trl.evaluation import MetricsEvaluation
from shardpipes.loader.data_loader import DataLoader


class DPOTrainer(BaseTrainer, trl.DPOTrainer):  # type: ignore[misc]
    """TRL's `DPOTrainer`, which also takes pipes of rows with a "chosen" and a "rejected" answer.

    TRL's own code prepares each row as it is loaded. Shuffling, resuming and evaluating are as in
    `shardpipes.integrations.transformers.Trainer`.

    Args:
        *arguments: Those of `trl.DPOTrainer`.
        lanes: As in shardpipes' `Trainer`.
        **options: Those of `trl.DPOTrainer`. `train_dataset` and `eval_dataset` may be pipes.
    """

    _base = trl.DPOTrainer
    _overridden = ("_prepare_dataset", "_precompute_ref_logps")

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        prepare = super()._prepare_dataset
        if not is_pipe(dataset):
            return prepare(dataset, *arguments, **options)
        return self._prepared(dataset, lambda rows: prepare(rows, *arguments, **options).pipe)

    def _precompute_ref_logps(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if is_pipe(dataset):
            raise ValueError(
                "precompute_ref_log_probs=True stores a column in the data set, which a pipe can't "
                "hold. Leave it out, so that the reference model runs in each step."
            )
        return super()._precompute_ref_logps(dataset, *arguments, **options)

    def _evaluation_of(self, loader: DataLoader[Any]) -> Evaluation:
        return _PairEvaluation(self, loader)


class _PairEvaluation(MetricsEvaluation):
    """An evaluation whose batches hold two sequences for each row."""

    def _rows_in(self, batch: Any) -> int:
        return super()._rows_in(batch) // 2
