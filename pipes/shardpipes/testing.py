"""Checks for your own sources and stages."""

import json
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from shardpipes.loader.data_loader import DataLoader
from shardpipes.pipe import Pipe
from shardpipes.stages.expand import itself

__all__ = ["assert_resumable"]


def assert_resumable(
    make_pipe: Callable[[], Pipe[Any]], *, num_workers: int = 0, max_steps: int = 1000
) -> None:
    """Save after every item of an epoch, restore into a new pipe, and compare what follows.

    Each state passes through JSON, and the epoch after the restored one is compared too.

    Args:
        make_pipe: A function that builds the pipe again at each call.
        num_workers: The `num_workers` of the loaders that the check makes.
        max_steps: Only this many items of an epoch are compared, so an endless pipe can be
            checked.

    Examples:
        >>> sp.testing.assert_resumable(lambda: sp.source(range(9)).shuffle().filter(bool))
    """

    def make_loader() -> DataLoader[Any]:
        return DataLoader(make_pipe(), None, num_workers=num_workers, collate_fn=itself)

    loader = make_loader()
    states, expected = [json.dumps(loader.state_dict())], []
    for item in islice(loader, max_steps):
        expected.append(item)
        states.append(json.dumps(loader.state_dict()))
    next_epoch = list(islice(loader, max_steps))

    for step, state in enumerate(states):
        resumed = make_loader()
        resumed.load_state_dict(json.loads(state))
        saved_again = resumed.state_dict()
        rest = list(islice(resumed, max_steps - step))
        _compare(rest, expected[step:], f"restored after {step} items")
        # A pass that is cut short after one item is a peek, and is not followed by the next epoch.
        if step in (0, len(states) // 2, len(states) - 1) and 1 not in (
            max_steps,
            max_steps - step,
        ):
            _compare(list(islice(resumed, max_steps)), next_epoch, f"the epoch after step {step}")
        if step and not _same(saved_again, json.loads(state)):
            raise AssertionError(f"loading and saving changed the state of step {step}")


def _compare(got: list[Any], expected: list[Any], when: str) -> None:
    for index, (item, wanted) in enumerate(zip(got, expected, strict=False)):
        if not _same(item, wanted):
            raise AssertionError(f"{when}: item {index} is {item!r}, not {wanted!r}")
    if len(got) != len(expected):
        raise AssertionError(f"{when}: got {len(got)} items, not {len(expected)}")


def _same(a: Any, b: Any) -> bool:
    """Whether two nested values have the same types and contents. NaN equals NaN."""
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor | np.ndarray | np.generic | float):
        equal = np.shape(a) == np.shape(b) and (a == b) | (a != a) & (b != b)
        return bool(equal if isinstance(equal, bool) else equal.all())
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b)
