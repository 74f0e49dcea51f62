"""Validates the `weights` argument of a named mix, and turns it into a list of phases."""

import reprlib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from shardpipes import checks
from shardpipes.core.mix_totals import Phases


def is_schedule(weights: Any) -> bool:
    """Whether `weights` is a list of `(start, weights)` pairs, rather than one set of weights."""
    return isinstance(weights, list | tuple) and any(
        isinstance(entry, list | tuple) for entry in weights
    )


def phases_of(names: Sequence[str], weights: Any) -> Phases:
    """Return `(start, weights by name)` for each phase. Plain weights make a single phase.

    An input that a phase leaves out gets a weight of 0 in that phase.
    """
    schedule = weights if is_schedule(weights) else [(0, weights)]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in schedule):
        raise ValueError(
            "a schedule is a list of pairs, as in [(0, weights), (1_000_000, later_weights)], "
            f"not {reprlib.repr(weights)}"
        )
    starts, rows = (
        [_start(pair[0]) for pair in schedule],
        [_by_name(names, pair[1]) for pair in schedule],
    )
    if starts[0] or any(early >= late for early, late in pairwise(starts)):
        raise ValueError(
            f"a schedule's starts must begin at 0 and ascend, not {reprlib.repr(starts)}"
        )
    if lacking := [name for name in names if not any(name in row for row in rows)]:
        raise ValueError(f"mix has no weight for {lacking}; a weight of 0 leaves an input out")
    filled = ({name: row.get(name, 0.0) for name in names} for row in rows)
    return list(zip(starts, filled, strict=True))


def _start(value: Any) -> int:
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    return checks.integer("the start of a schedule's weights", whole, 0)


def _by_name(names: Sequence[str], weights: Any) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        if len(shares := checks.weights(weights)) != len(names):
            raise ValueError(
                f"mix got {len(names)} pipes and {len(shares)} weights; give one for each"
            )
        return dict(zip(names, shares, strict=True))
    if unknown := [name for name in weights if name not in names]:
        raise ValueError(f"weights has the keys {unknown}, but the inputs of mix are {list(names)}")
    return dict(zip(weights, checks.weights(list(weights.values())), strict=True))
