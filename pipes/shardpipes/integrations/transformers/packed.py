"""Keeping packed documents from attending to each other.

A model tells the documents of a row apart by `position_ids`, but only if it gets no attention mask.
"""

from collections.abc import Mapping
from typing import Any

from transformers import DataCollatorWithPadding, default_data_collator

from shardpipes.core.graph import walk
from shardpipes.core.stage import Stage
from shardpipes.loader.data_loader import DataLoader


def collator_for(graph: Stage, collator: Any) -> Any:
    """The collator to use: `collator`, unless it would pad packed rows.

    `DataCollatorWithPadding`, the Trainer's default with a tokenizer, would only add an
    `attention_mask` to them.
    """
    pads = type(collator) is DataCollatorWithPadding
    return default_data_collator if pads and _has_positions(graph) else collator


def check_batch(loader: DataLoader[Any], batch: Any, model: Any) -> None:
    """Warn if the packed documents in this batch may attend to each other."""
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
    """Whether the pipe has a `pack(positions=True)`."""
    return any(getattr(stage, "positions", None) is True for stage in walk(graph))
