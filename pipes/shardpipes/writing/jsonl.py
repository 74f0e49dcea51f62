"""The writer of JSON Lines shards."""

import datetime
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardpipes.writing.shards import RecordWriter
from shardpipes.writing.values import UnwritableSample, as_array


def _plain(value: Any) -> Any:
    """Convert a value that the json module does not know into one that it does."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        array = as_array(value)
        # `tolist` would turn times in nanoseconds into plain integers.
        if array.dtype.kind == "m":
            raise TypeError("JSON can't hold a value of type timedelta64")
        if array.dtype.kind == "M":
            array = np.where(np.isnat(array), np.array(None), np.datetime_as_string(array))
        return array.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat() if value == value else None  # pandas' NaT is unequal to itself
    raise TypeError(f"JSON can't hold a value of type {type(value).__name__}")


# msgspec is not used here, because it silently writes NaN as null and bytes as text.
_encode, _encode_as_ascii = (
    json.JSONEncoder(ensure_ascii=escapes, separators=(",", ":"), default=_plain).encode
    for escapes in (False, True)
)


def json_of(value: Any) -> bytes:
    try:
        return _encode(value).encode()
    except UnicodeEncodeError:  # half of a surrogate pair
        return _encode_as_ascii(value).encode()


class JsonLinesWriter(RecordWriter):
    """A writer that stores each sample as one line of JSON."""

    compressions = (".gz", ".zst")
    separator = b"\n"

    def add(self, sample: Any) -> None:
        try:
            line = json_of(sample)
        except (TypeError, ValueError) as error:
            remedy = "Convert it in a map, or write .parquet or .tar"
            raise UnwritableSample(f"{_blamed_field(sample)}{error}. {remedy}") from error
        self._add_record(line)


def _blamed_field(sample: Any) -> str:
    """Return the start of a message that names the field that JSON can't hold, or ""."""
    for name, value in sample.items() if isinstance(sample, Mapping) else ():
        try:
            json_of(value)
        except (TypeError, ValueError):
            return f"in the field {name!r}, "
    return ""
