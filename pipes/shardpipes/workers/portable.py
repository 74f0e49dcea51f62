"""Pickling a sample or a batch for another rank."""

import io
import pickle
from typing import Any

import cloudpickle
import torch


def dumps(value: Any) -> bytes:
    """Pickle `value`, which `pickle.loads` restores."""
    file = io.BytesIO()
    Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Stores only a tensor's own elements, and moves it to the GPU of the rank that loads it."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            if value.device.type not in ("cpu", "meta"):
                return torch.Tensor.to, (value.cpu(), value.device.type)
            if not value.is_nested and value.untyped_storage().nbytes() > value.nbytes:
                return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)
