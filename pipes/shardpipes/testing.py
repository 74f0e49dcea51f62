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
        make_pipe: Builds the pipe anew at each call.
        num_workers: Those of the loaders.
        max_steps: Only this many items of an epoch are looked at, so an endless pipe can be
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
    following = list(islice(loader, max_steps))

    for step, state in enumerate(states):
        resumed = make_loader()
        resumed.load_state_dict(json.loads(state))
        saved_again = resumed.state_dict()
        rest = list(islice(resumed, max_steps - step))
        _compare(rest, expected[step:], f"restored after {step} items")
        if step in (0, len(states) // 2, len(states) - 1):
            _compare(list(islice(resumed, max_steps)), following, f"the epoch after step {step}")
        if step and not _same(saved_again, json.loads(state)):
            raise AssertionError(f"loading and saving changed the state of step {step}")


def _compare(got: list[Any], expected: list[Any], when: str) -> None:
    for index, (one, other) in enumerate(zip(got, expected, strict=False)):
        if not _same(one, other):
            raise AssertionError(f"{when}: item {index} is {one!r}, not {other!r}")
    if len(got) != len(expected):
        raise AssertionError(f"{when}: got {len(got)} items, not {len(expected)}")


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor | np.ndarray | np.generic | float):
        equal = np.shape(one) == np.shape(other) and (one == other) | (one != one) & (
            other != other
        )
        return bool(equal if isinstance(equal, bool) else equal.all())
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other)
