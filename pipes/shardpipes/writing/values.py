"""Checks and conversions of samples that all the writers share."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class UnwritableSample(Exception):
    """The error for a sample that a format can't hold. The caller adds the sample's number."""


def as_array(value: Any) -> NDArray[Any]:
    """Return `value` as a NumPy array. Float types that NumPy lacks become float32."""
    if np.ma.is_masked(value):
        raise UnwritableSample("an array would lose its mask; use its .filled() or .tolist()")
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    widened = value.is_floating_point() and value.dtype not in _NUMPY_FLOATS
    array: NDArray[Any] = (value.float() if widened else value).numpy(force=True)
    return array


def fields_of(sample: Any) -> Mapping[str, Any]:
    """Return `sample`, after checking that it is a mapping whose keys are strings."""
    if not isinstance(sample, Mapping):
        remedy = "Call .unbatch() on batches, or make" if isinstance(sample, list) else "Make"
        raise UnwritableSample(
            f"it is {reprlib.repr(sample)}, and not a dict. {remedy} dicts in a map"
        )
    for name in sample:
        if not isinstance(name, str):
            raise UnwritableSample(f"its field {name!r} must have a str for a name")
    return sample
