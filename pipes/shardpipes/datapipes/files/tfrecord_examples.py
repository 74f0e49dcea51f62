"""Reading the examples of TFRecord files as dicts of tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from shardpipes.datapipes.files.contents import records
from shardpipes.datapipes.files.handles import Item, file_of
from shardpipes.datapipes.files.streams import BadContent
from shardpipes.formats.base import MAX_RECORD_BYTES
from shardpipes.formats.custom import Custom
from shardpipes.formats.tfrecord import TFRecord
from shardpipes.storage.urls import redacted

Shape: TypeAlias = Sequence[int] | None
Spec: TypeAlias = Mapping[str, tuple[Shape, Any] | None]


def checked(spec: Spec | None) -> Spec | None:
    if spec is not None and not (
        isinstance(spec, Mapping)
        and all(
            entry is None or (isinstance(entry, Sequence) and len(entry) == 2)
            for entry in spec.values()
        )
    ):
        raise TypeError(f"spec must map names to (shape, dtype) or to None, not {spec!r}")
    return spec


def examples(spec: Spec | None, item: Item) -> Iterator[dict[str, Any]]:
    path, file = file_of(item)
    for number, features in enumerate(records(path, file, Custom.of(TFRecord(), MAX_RECORD_BYTES))):
        example = {}
        for name in features if spec is None else spec:
            try:
                if name not in features:
                    raise ValueError(f"the record has only {sorted(features)}")
                example[name] = _shaped(features[name], *(spec and spec[name]) or (None, None))
            except (ValueError, TypeError, RuntimeError) as error:
                raise BadContent(
                    f"{redacted(str(path))}, record {number}: {name!r} does not fit spec: {error}"
                ) from None
        yield example


def _shaped(value: Any, shape: Shape, dtype: Any) -> Any:
    """Give a feature the shape and dtype of its spec. A tuple is a `SequenceExample`'s list."""
    to_tensor = isinstance(dtype, torch.dtype)
    if shape is None and not to_tensor:
        return list(map(_plain, value)) if isinstance(value, tuple) else _plain(value)
    rows = value if isinstance(value, tuple) else (value,)
    if to_tensor or any(isinstance(row, np.ndarray) for row in rows):
        if any(isinstance(row, list) and row for row in rows):
            raise TypeError("it holds bytes, whose dtype is None")
        tensor = torch.from_numpy(np.array(value))
        tensor = tensor if shape is None else tensor.reshape(tuple(shape))
        return tensor.to(dtype) if to_tensor else tensor
    return np.array([element for row in rows for element in row], object).reshape(shape).tolist()


def _plain(feature: Any) -> Any:
    """Turn an array into a tensor, and leave a list of bytes as it is."""
    return torch.from_numpy(feature) if isinstance(feature, np.ndarray) else feature
