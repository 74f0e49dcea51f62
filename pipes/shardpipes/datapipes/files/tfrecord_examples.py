"""TFRecord's examples as dicts of tensors."""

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
from shardpipes.storage.urls import public

Shape: TypeAlias = Sequence[int] | None
Spec: TypeAlias = Mapping[str, tuple[Shape, Any] | None]


def checked(spec: Spec | None) -> Spec | None:
    if spec is not None and not (
        isinstance(spec, Mapping)
        and all(
            one is None or (isinstance(one, Sequence) and len(one) == 2) for one in spec.values()
        )
    ):
        raise TypeError(f"spec must map names to (shape, dtype) or to None, not {spec!r}")
    return spec


def examples(spec: Spec | None, item: Item) -> Iterator[dict[str, Any]]:
    path, file = file_of(item)
    for number, found in enumerate(records(path, file, Custom.of(TFRecord(), MAX_RECORD_BYTES))):
        example = {}
        for name in found if spec is None else spec:
            try:
                if name not in found:
                    raise ValueError(f"the record has only {sorted(found)}")
                example[name] = _shaped(found[name], *(spec and spec[name]) or (None, None))
            except (ValueError, TypeError, RuntimeError) as error:
                raise BadContent(
                    f"{public(str(path))}, record {number}: {name!r} does not fit spec: {error}"
                ) from None
        yield example


def _shaped(value: Any, shape: Shape, dtype: Any) -> Any:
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
    return np.array([one for row in rows for one in row], object).reshape(shape).tolist()


def _plain(feature: Any) -> Any:
    return torch.from_numpy(feature) if isinstance(feature, np.ndarray) else feature
