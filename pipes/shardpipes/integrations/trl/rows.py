"""The rows of a pipe that TRL reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardpipes.errors import DataError
from shardpipes.integrations.transformers import loaders
from shardpipes.plan.switching import unsharded, with_shuffle
from shardpipes.runtime.torch_loader import BasePipe

Row = dict[str, Any]

_TOKEN_FIELDS = ("input_ids", "labels", "completion_mask", "assistant_masks")
# TRL takes a row's content from the first of these fields that it has, or else from its text.
_CONTENT_FIELDS = ("prompt", "chosen", "messages", "conversations")


def first(pipe: BasePipe[Any]) -> Row:
    """The first row of the whole pipe with its shuffles off, which is the same on every rank."""
    graph = with_shuffle(unsharded(loaders.sharded_rows(pipe)), enabled=False)
    for row in BasePipe[Any](graph):
        return copied(row)
    raise DataError("the pipe has no rows. Check its files and its filters.")


def copied(row: Any) -> Row:
    """A copy that TRL may change, down to its messages. Tokens are lists, as TRL expects."""
    if not isinstance(row, Mapping):
        raise TypeError(
            f"TRL's trainers take rows that are dicts, but the pipe gave a {type(row).__name__}. "
            'Map each to a dict, such as {"text": text} or {"input_ids": tokens}.'
        )
    copy = {name: _with_own_dicts(value) for name, value in row.items()}
    for name in _TOKEN_FIELDS:
        if isinstance(copy.get(name), np.ndarray | torch.Tensor):
            copy[name] = copy[name].tolist()
    return copy


def _with_own_dicts(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_own_dicts(member) for name, member in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return list(map(_with_own_dicts, value))
    return value


def form_of(row: Row) -> str:
    """Describe all that TRL goes by when it chooses how to prepare a row."""
    if "input_ids" in row:
        parts = [repr(name) for name in _TOKEN_FIELDS if name in row]
    else:
        parts = [
            f"{'messages' if isinstance(row[name], list) else 'a text'} in {name!r}"
            for name in _CONTENT_FIELDS
            if name in row
        ][:1] or ["a plain text"]
    return " and ".join(parts + [repr(name) for name in ("image", "images") if name in row])


def checked(row: Any, form: str) -> Row:
    """A copy of `row`, which must have the `form` of the first row."""
    copy = copied(row)
    if (own := form_of(copy)) != form:
        raise DataError(
            f"a row has {own}, but the pipe's first row has {form}. TRL prepares all rows as it "
            "does the first, so map them to one form."
        )
    return copy
