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

_HASHED_AS_TEXT = (str, Number, datetime.date, datetime.time, datetime.timedelta, uuid.UUID)


def hashes_of(item: Any, most: int, start: int = 0) -> list[str]:
    """Return the hashes of up to `most` samples of a batch from row `start`, or of one sample."""
    rows = [item]
    if isinstance(item, Batch):
        # What Python makes of nanoseconds depends on whether pandas is installed.
        types = {name: str(getattr(column, "type", "")) for name, column in item.columns.items()}
        stable = {name: item.columns[name] for name in types if "[ns" not in types[name]}
        rows = list(Batch(stable, item.size).after(start).rows(most))
    return [_hash(ascii(_content(row)).encode()) for row in rows]


def _content(value: Any) -> Any:
    """Reduce `value` to plain data whose repr is the same in every process; None if unknown."""
    if isinstance(value, bytes | bytearray | memoryview):
        return _hash(bytes(value))
    if isinstance(value, _HASHED_AS_TEXT):
        return str(value)
    if isinstance(value, Mapping):
        # Sorted, as the order of keys may come from a set, and so differ between processes.
        return sorted(
            ((str(key), _content(child)) for key, child in value.items()), key=itemgetter(0)
        )
    if isinstance(value, list | tuple):
        return list(map(_content, value))
    # Pillow's images have that interface too.
    if isinstance(value, torch.Tensor) or hasattr(value, "__array_interface__"):
        array = as_array(value)
        return array.shape, _content(array.tolist() if array.dtype.hasobject else array.tobytes())
    return None


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
