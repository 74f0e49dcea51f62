"""Gathering tensors whose numbers of rows differ between the ranks, as in an epoch's last step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import gather as gather_equal
from accelerate.utils import recursively_apply


def gather(tensor: Any) -> Any:
    """Like `Accelerator.gather`, which needs equal shapes: all rows, in the order of the ranks."""

    def joined(one: torch.Tensor) -> Any:
        return torch.cat(of_each_rank(one)) if one.ndim else gather_equal(one)

    return recursively_apply(joined, tensor, error_on_other_type=True)


def of_each_rank(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Each rank's `tensor`. They are padded to equally many rows for the collective."""
    sizes = gather_equal(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    if not max(sizes):
        return [tensor] * len(sizes)
    filler = tensor.new_zeros(max(sizes) - len(tensor), *tensor.shape[1:])
    padded = gather_equal(torch.cat([tensor, filler])).split(max(sizes))
    return [rows[:size] for rows, size in zip(padded, sizes, strict=True)]


@contextmanager
def of_unequal_rows(accelerator: Any) -> Iterator[None]:
    """Let the `gather` and `gather_for_metrics` of `accelerator` take unequal numbers of rows."""
    chosen = gather if accelerator.num_processes > 1 else accelerator.gather
    with replaced(accelerator, "gather", chosen):
        yield


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute inside this context, and then restore or delete it."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
