"""Keeping packed documents apart.

A transformers model starts a new sequence wherever `position_ids` restart, but only if it has no
attention mask and no cache. FlashAttention needs the offsets of the documents too. Some models
never keep documents apart, which `probe.py` finds out.
"""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import (
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    PreTrainedConfig,
    default_data_collator,
)
from transformers.utils.generic import is_flash_attention_requested

from shardpipes.core.graph import walk
from shardpipes.core.stage import Stage
from shardpipes.integrations.transformers import probe
from shardpipes.integrations.transformers.labels import IGNORED
from shardpipes.loader.data_loader import DataLoader
from shardpipes.stages.packing.best_fit import BestFit
from shardpipes.stages.packing.pack import Pack
from shardpipes.stages.packing.packed_rows import cu_seqlens

_UNPACKED = "Leave out pack, and let a collator pad the examples"


def collator_for(graph: Stage, collator: Any) -> Any:
    """The collator to use: `collator`, unless it would pad packed rows.

    `DataCollatorWithPadding`, the Trainer's default with a tokenizer, would only add an
    `attention_mask` to them.
    """
    if not _packs(graph):
        return collator
    if type(collator) is DataCollatorWithFlattening:
        raise ValueError(
            "packed documents would attend to each other, because DataCollatorWithFlattening takes "
            "each row for one document. Leave out either pack or that collator."
        )
    return default_data_collator if type(collator) is DataCollatorWithPadding else collator


class Separator:
    """Completes a loader's batches so that the model keeps their documents apart, or raises.

    Batches that are not packed pass unchanged. So do those for a model that is not from
    transformers, and those in which the user's collator has marked the documents.
    """

    def __init__(self, trainer: Any, loader: DataLoader[Any]) -> None:
        self._trainer, self._packs = trainer, _packs(loader._epoch_loop.runtime.graph)
        self._config: Any = getattr(trainer.model, "config", None)
        self._is_probed = False

    def __call__(self, batch: Any) -> Any:
        applies = self._packs and isinstance(self._config, PreTrainedConfig)
        if not (applies and isinstance(batch, Mapping)) or _is_marked(batch):
            return batch
        if "position_ids" not in batch:
            raise ValueError(f"packed documents would attend to each other. {self._remedy()}")
        batch = dict(batch)
        positions = torch.as_tensor(batch["position_ids"])
        continues = positions.diff() == 1  # for each token but a row's first
        _remove_mask(batch, continues)
        if self._trainer._loss_shifts_labels and {"labels", "input_ids"} <= batch.keys():
            _ignore_first_labels(batch, continues)
        if not self._is_probed:
            self._probe(batch, positions.shape)
            self._is_probed = True
        options, gpus = self._model_options(positions), self._trainer.args.n_gpu
        if gpus > 1 and "cu_seq_lens_q" in options:
            # DataParallel would cut the offsets apart. With one row on a GPU, none are needed.
            if len(positions) > gpus:
                raise ValueError(
                    "packed documents would attend to each other under FlashAttention with several "
                    "GPUs in one process. Use torchrun, or a batch size of 1 for each device."
                )
            options = {name: value for name, value in options.items() if name == "use_cache"}
        return batch | options

    def _remedy(self) -> str:
        """What to do about a batch that has no `position_ids`."""
        if not self._takes("position_ids"):
            return f"This {self._config.model_type} model takes no position_ids. {_UNPACKED}."
        if not all(stage.positions for stage in self._packs):
            return "Write .pack(..., split=False, positions=True)."
        return "Keep the field 'position_ids' in the stages after pack, and in the collator."

    def _takes(self, field: str) -> bool:
        """Whether the model's `forward` names this argument."""
        self._trainer._set_signature_columns_if_needed()
        return field in self._trainer._signature_columns

    def _model_options(self, positions: torch.Tensor) -> dict[str, Any]:
        """The arguments that the model needs besides `position_ids`."""
        options: dict[str, Any] = {}
        configs = self._config, self._config.get_text_config()
        if any(getattr(config, "use_cache", False) for config in configs):
            options["use_cache"] = False
        if is_flash_attention_requested(configs[1]):
            edges = cu_seqlens(positions)
            options |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), edges)
            options |= dict.fromkeys(("max_length_q", "max_length_k"), int(edges.diff().max()))
        return options

    def _probe(self, batch: dict[str, Any], shape: torch.Size) -> None:
        """Raise if the model mixes documents. One that reads no tokens can't be tried."""
        trainer, vocabulary = (
            self._trainer,
            getattr(self._config.get_text_config(), "vocab_size", 0),
        )
        fields = {
            name: value
            for name, value in batch.items()
            if isinstance(value, torch.Tensor) and value.shape == shape
            # A document's number may be no valid token type, and the types are optional.
            if (self._takes(name) or name == "seq_idx") and not name.endswith("token_type_ids")
        }
        if not (vocabulary and "input_ids" in batch):
            return
        inputs = probe.inputs(vocabulary, fields)
        options = self._model_options(inputs["position_ids"])
        if layer := probe.mixing_layer(trainer.model, trainer._prepare_input(inputs | options)):
            raise ValueError(
                f"this {self._config.model_type} model does not keep packed documents apart: in "
                f"its layer {layer}, a document depends on the one before it. {_UNPACKED}. To let "
                "documents run into each other, as in pretraining, write .pack(length) with "
                "neither split=False nor positions=True."
            )


def _packs(graph: Stage) -> list[Pack | BestFit]:
    """The stages that pack documents which are meant to stay apart."""
    return [
        stage
        for stage in walk(graph)
        if isinstance(stage, BestFit) or (isinstance(stage, Pack) and stage.positions)
    ]


def _is_marked(batch: Mapping[str, Any]) -> bool:
    """Whether the collator has marked the documents in a way that `pack` does not."""
    shapes = (getattr(batch.get(name), "ndim", 2) for name in ("attention_mask", "position_ids"))
    return "cu_seq_lens_q" in batch or any(dimensions != 2 for dimensions in shapes)


def _ignore_first_labels(batch: dict[str, Any], continues: torch.Tensor) -> None:
    """Mask each document's first token in labels that were copied from the tokens after `pack`."""
    labels, tokens = torch.as_tensor(batch["labels"]).clone(), torch.as_tensor(batch["input_ids"])
    labels[:, 1:][~continues & (labels == tokens)[:, 1:]] = IGNORED
    batch["labels"] = labels


def _remove_mask(batch: dict[str, Any], continues: torch.Tensor) -> None:
    """Remove an `attention_mask` that hides only whole documents, such as a row's padding."""
    mask = batch.pop("attention_mask", None)
    if mask is not None and torch.as_tensor(mask).long().diff()[continues].any():
        raise ValueError(
            "packed documents would attend to each other, because the batch has an attention_mask "
            "that hides part of a document. Remove those tokens before pack, and the mask too."
        )
