"""Short hashes of samples, by which a rerun tells whether the pipe still makes them.

A job stores them, so they are part of its format.
"""

import datetime
import hashlib
import uuid
from collections.abc import Mapping
from numbers import Number
from operator import itemgetter
from typing import Any

import torch

from shardpipes.writing.batches import Batch
from shardpipes.writing.values import as_array

_TOLD_BY_TEXT = (str, Number, datetime.date, datetime.time, datetime.timedelta, uuid.UUID)


def prints_of(item: Any, most: int, start: int = 0) -> list[str]:
    """One for each of up to `most` samples in an item, from the one at `start`."""
    rows = [item]
    if isinstance(item, Batch):
        # What Python makes of nanoseconds depends on whether pandas is installed.
        kinds = {name: str(getattr(one, "type", "")) for name, one in item.columns.items()}
        usual = {name: item.columns[name] for name in kinds if "[ns" not in kinds[name]}
        rows = list(Batch(usual, item.size).after(start).rows(most))
    return [_hash(ascii(_content(row)).encode()) for row in rows]


def _content(value: Any) -> Any:
    """All that `value` holds, as it prints in any process."""
    if isinstance(value, bytes | bytearray | memoryview):
        return _hash(bytes(value))
    if isinstance(value, _TOLD_BY_TEXT):
        return str(value)
    if isinstance(value, Mapping):
        # Sorted, as the order of keys may come from a set, and so differ between processes.
        return sorted(((str(key), _content(one)) for key, one in value.items()), key=itemgetter(0))
    if isinstance(value, list | tuple):
        return list(map(_content, value))
    # Pillow's images have that interface too.
    if isinstance(value, torch.Tensor) or hasattr(value, "__array_interface__"):
        array = as_array(value)
        return array.shape, _content(array.tolist() if array.dtype.hasobject else array.tobytes())
    return None


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
