"""The subclass of TRL's `SFTTrainer`, and packing as its config asks."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import trl

from shardpipes import checks
from shardpipes.core.graph import walk
from shardpipes.integrations.trl.base import BaseTrainer, is_pipe, stand_in
from shardpipes.integrations.trl.rows import Row
from shardpipes.integrations.trl.stand_in import StandIn
from shardpipes.pipe import Pipe
from shardpipes.stages.packing.best_fit import BestFit
from shardpipes.stages.packing.pack import Pack

_FIELDS = ("input_ids", "labels")
_PADDING = -1  # This is no token, so a packed row's padding can be told from its examples.


class SFTTrainer(BaseTrainer, trl.SFTTrainer):  # type: ignore[misc]
    """TRL's `SFTTrainer`, which also takes pipes of texts, chats, completions or tokens.

    TRL's own code prepares each row as it is loaded, and `packing=True` packs anew in each epoch.
    Shuffling, resuming and evaluating are as in `shardpipes.integrations.transformers.Trainer`.

    Args:
        *arguments: Those of `trl.SFTTrainer`.
        lanes: As in shardpipes' `Trainer`.
        **options: Those of `trl.SFTTrainer`. `train_dataset` and `eval_dataset` may be pipes.
    """

    _base = trl.SFTTrainer
    _overridden = ("_prepare_dataset", "_reject_skip_prepare_without_labels")

    def _prepare_dataset(
        self,
        dataset: Any,
        processing_class: Any,
        args: Any,
        packing: bool,
        formatting_func: Callable[[Row], str] | None,
        dataset_name: str,
    ) -> Any:
        prepare = super()._prepare_dataset
        if not is_pipe(dataset):
            return prepare(dataset, processing_class, args, packing, formatting_func, dataset_name)
        # TRL packs and shuffles whole tables, so here it does neither. To pack, it must not cut.
        row_args = copy.copy(args)
        row_args.shuffle_dataset, row_args.max_length = False, None if packing else args.max_length

        def prepared(rows: StandIn) -> Pipe[Any]:
            _check_own_packing(rows.pipe, args.max_length)
            rows = prepare(rows, processing_class, row_args, False, formatting_func, dataset_name)
            return _packed(rows.pipe, args) if packing else rows.pipe

        return self._prepared(dataset, prepared)

    def _reject_skip_prepare_without_labels(
        self, datasets: dict[str, Any], data_collator: Any
    ) -> None:
        if self._skip_prepare_dataset:
            datasets = {
                name: stand_in(data) if is_pipe(data) else data for name, data in datasets.items()
            }
        super()._reject_skip_prepare_without_labels(datasets, data_collator)

    def _sampling_strategy(self) -> str:
        strategy = super()._sampling_strategy()
        return "random" if self.args.shuffle_dataset and strategy == "sequential" else strategy


def _check_own_packing(pipe: Pipe[Any], max_length: int | None) -> None:
    """Raise if the pipe packs rows that TRL would take apart, or would learn the padding of."""
    for stage in walk(pipe._runtime.graph):
        if not isinstance(stage, Pack | BestFit):
            continue
        if isinstance(stage, BestFit) or stage.positions or stage.pad is not None:
            raise ValueError(
                "SFTTrainer takes each row for one example, and would ignore the positions and "
                "the padding that pack gives it. Leave out pack, and write "
                f"SFTConfig(packing=True, max_length={stage.length})."
            )
        if max_length is not None and stage.length > max_length:
            raise ValueError(
                f"max_length={max_length} would cut every row of pack({stage.length}). Write "
                "SFTConfig(max_length=None)."
            )


def _packed(pipe: Pipe[Row], args: Any) -> Pipe[Row]:
    """The examples in rows of `max_length` tokens, as TRL's collator takes them."""
    strategies = "bfd", "bfd_split", "wrapped"
    strategy = checks.choice("packing_strategy", args.packing_strategy, strategies)
    if (length := args.max_length) is None:
        raise ValueError("packing=True needs max_length, which is the number of tokens in a row")
    if strategy == "bfd_split":
        examples = pipe.flatmap(partial(_pieces, length=length))
    else:
        examples = pipe.map(_tokens_and_labels)
    if strategy == "wrapped":
        return examples.pack(length)
    padding = {"input_ids": _PADDING}
    rows = examples.pack(length, split=False, pad=padding, positions=True, too_long="truncate")
    return rows.map(_with_lengths)


def _tokens_and_labels(example: Row) -> Row:
    return {name: example[name] for name in _FIELDS}


def _pieces(example: Row, length: int) -> Iterator[Row]:
    for start in range(0, len(example["input_ids"]), length):
        yield {name: example[name][start : start + length] for name in _FIELDS}


def _with_lengths(row: Row) -> Row:
    """A packed row without its padding, and with its examples' lengths in place of positions."""
    size = np.count_nonzero(row["input_ids"] != _PADDING)
    starts = np.flatnonzero(row["position_ids"][:size] == 0)
    lengths = np.diff(starts, append=size).tolist()
    return {name: row[name][:size] for name in _FIELDS} | {"seq_lengths": lengths}
