"""Weighted draws with replacement. Checkpoints depend on which indices a key gives."""

import hashlib
import reprlib
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes.order.keys import Positions, draws, span

_DRAWS_AT_ONCE = 1 << 20
_FRACTION_BITS = 53


def checked_weights(values: Any) -> NDArray[np.float64]:
    """Return the weights that a user gave as an array, or raise if they are not valid."""
    if hasattr(values, "detach"):  # a tensor, such as a model's losses on its device
        values = values.detach().cpu().double().numpy()
    try:
        numbers = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        numbers = np.empty(0)
    if numbers.ndim != 1 or not numbers.any():
        raise ValueError(
            "weights must be a list or an array with a number for each sample, not all 0; "
            f"got {reprlib.repr(values)}"
        )
    if not (valid := (numbers >= 0) & (numbers < np.inf))[index := valid.argmin()]:
        raise ValueError(
            f"weights must be finite and at least 0, but weights[{index}] is {numbers[index]}"
        )
    return numbers


class Weights:
    """The validated weights of `sample`, one for each index.

    There may be many millions, so they are never turned into Python numbers.
    """

    def __init__(self, values: Any) -> None:
        numbers = checked_weights(values)
        sums = np.cumsum(numbers / numbers.max())
        # The cumulative probabilities: where each index's interval between 0 and 1 ends.
        self.ends = (sums / sums[-1]).astype("<f8", copy=False)
        self.digest = hashlib.blake2b(self.ends.data, digest_size=8).hexdigest()

    def __len__(self) -> int:
        return len(self.ends)


@lru_cache(2)  # a pass opens its view several times
def sorted_draws(weights: Weights, key: int, count: int) -> Positions:
    """`count` independent draws of an index, in ascending order."""
    indices = np.empty(count, np.int64)
    for start in range(0, count, _DRAWS_AT_ONCE):
        bits = draws(key, span(start, min(start + _DRAWS_AT_ONCE, count)))
        chances = (bits >> np.uint64(64 - _FRACTION_BITS)) / 2.0**_FRACTION_BITS
        chances.sort()  # a search for sorted values has fewer cache misses
        indices[start : start + bits.size] = np.searchsorted(weights.ends, chances, side="right")
    indices.sort(kind="stable")  # a stable sort merges the chunks, which are sorted already
    return indices
