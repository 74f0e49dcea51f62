"""Keeping packed documents apart, which a model does by `position_ids` if it has no mask."""

from collections.abc import Mapping
from typing import Any

from transformers import DataCollatorWithPadding, default_data_collator

from shardpipes.core.graph import walk
from shardpipes.core.stage import Stage
from shardpipes.loader.data_loader import DataLoader


def collator_for(graph: Stage, collator: Any) -> Any:
    """The Trainer's default with a tokenizer would only add an `attention_mask` to packed rows."""
    pads = type(collator) is DataCollatorWithPadding
    return default_data_collator if pads and _has_positions(graph) else collator


def check_batch(loader: DataLoader[Any], batch: Any, model: Any) -> None:
    runtime = loader._epoch_loop.runtime
    if not (isinstance(batch, Mapping) and _has_positions(runtime.graph)):
        return
    if "position_ids" not in batch:
        cause = "the batch has no position_ids: the model takes none, or the collator drops them"
    elif getattr(batch.get("attention_mask"), "ndim", None) == 2:
        cause = "the batch has an attention_mask. Use transformers.default_data_collator"
    elif getattr(getattr(model, "config", None), "use_cache", False):
        cause = "the model has a cache. Set use_cache=False"
    else:
        return
    runtime.warn(f"packed documents may attend to each other, as {cause}.")


def _has_positions(graph: Stage) -> bool:
    return any(getattr(stage, "positions", None) is True for stage in walk(graph))
