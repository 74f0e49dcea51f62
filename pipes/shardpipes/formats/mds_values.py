"""Decoding a sample of MosaicML's MDS format: the sizes of its columns, and then their values.

Values are those of MosaicML's own reader, except that images stay the bytes of a file, for
`decode`. Numbers are little-endian.
"""

import io
import json
import re
import struct
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shardpipes import checks
from shardpipes.formats.base import Record

Decode = Callable[[Record], Any]

# An array's type is stored as its width in bits, plus 1 if it is signed, or 2 if it is a float.
_DTYPES = {
    bits + kind: np.dtype(f"<{letter}{bits // 8}")
    for kind, letter in enumerate("uif")
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
_DTYPES_BY_NAME = {dtype.name: dtype for dtype in _DTYPES.values()}
_ARRAY = re.compile(rf"ndarray(?::(?:({'|'.join(_DTYPES_BY_NAME)})(?::([\d ]+(?:,[\d ]+)*))?)?)?")


class Column(NamedTuple):
    """A column of a shard. `size` is in bytes, or None if each sample states it."""

    name: str
    encoding: str
    size: int | None


def _text(data: Record) -> str:
    return str(data, "utf-8")


def _json(data: Record) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, msgspec.DecodeError):  # Python's json also writes NaN and lone surrogates.
        return json.loads(_text(data))


def _scalar(dtype: np.dtype[Any], data: Record) -> Any:
    [value] = np.frombuffer(data, dtype)
    return value


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None, data: Record) -> Any:
    """Decode an array. What its encoding leaves open of `dtype` and `shape` comes first."""
    start = 0
    if dtype is None:
        if (dtype := _DTYPES.get(data[0])) is None:
            raise ValueError(f"{data[0]} stands for no type of array")
        start = 1
    if shape is None:
        dimensions, width = divmod(data[start], 4)
        shape = struct.unpack_from(f"<{dimensions}{'BHIQ'[width]}", data, start + 1)
        start += 1 + (dimensions << width)
    return np.frombuffer(data, dtype, offset=start).reshape(shape).copy()


def _pixels(data: Record) -> bytes:
    """Wrap raw pixels in an uncompressed TIFF file, which can hold nearly all of Pillow's modes."""
    width, height, length = struct.unpack_from("<3I", data)
    mode, pixels = _text(data[12 : 12 + length]), bytes(data[12 + length :])
    if width * height > 8 * len(pixels):
        raise ValueError(f"{len(pixels)} bytes are too few for {width} x {height} pixels")
    # A palette is not stored, so its indices are kept as shades of grey.
    mode = {"P": "L", "PA": "LA"}.get(mode, mode)
    image = checks.optional_module("PIL.Image", "mds").frombytes(mode, (width, height), pixels)
    (image.convert("RGB") if mode == "HSV" else image).save(file := io.BytesIO(), "TIFF")
    return file.getvalue()


def _list(decode: Decode, start: int, data: Record) -> list[Any]:
    """Decode a count at `start`, that many sizes, and then the items."""
    [count] = struct.unpack_from("<I", data, start)
    sizes = struct.unpack_from(f"<{count}I", data, start + 4)
    edges = list(accumulate(sizes, initial=start + 4 + 4 * count))
    if edges[-1] != len(data):
        raise ValueError("the sizes of its items don't add up")
    return [decode(data[low:high]) for low, high in pairwise(edges)]


_DECODERS: dict[str, Decode] = {
    **dict.fromkeys(("bytes", "jpeg", "png"), bytes),
    "str": _text,
    "json": _json,
    "int": partial(int.from_bytes, byteorder="little", signed=True),
    **{name: partial(_scalar, dtype) for name, dtype in _DTYPES_BY_NAME.items()},
    "str_int": lambda data: int(_text(data)),
    "str_float": lambda data: float(_text(data)),
    "str_decimal": lambda data: Decimal(_text(data)),
    "pil": _pixels,
    "list[pil]": partial(_list, _pixels, 4),
    **dict.fromkeys(("list[jpeg]", "list[png]"), partial(_list, bytes, 4)),
    **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_list, bytes, 0)),
}


def _decoder(column: Column) -> Decode:
    if array := _ARRAY.fullmatch(column.encoding):
        shape = tuple(map(int, array[2].split(","))) if array[2] else None
        return partial(_array, _DTYPES_BY_NAME.get(array[1]), shape)
    if "pil" in column.encoding:
        checks.optional_module("PIL.Image", "mds")
    if column.encoding in _DECODERS:
        return _DECODERS[column.encoding]
    fault = "which is unknown"
    if column.encoding == "pkl":
        fault = "which is never loaded, as a pickle can run any code"
    raise ValueError(
        f"the column {column.name!r} has the encoding {column.encoding!r}, {fault}. Leave it out "
        "with columns=, or write it in another encoding"
    )


@lru_cache(256)
def sample_decoder(columns: tuple[Column, ...], chosen: tuple[str, ...] | None) -> Decode:
    """Return a function that decodes a sample's `chosen` columns, or all of them.

    This and the function raise ValueError, with a message for the user.
    """
    places = {column.name: place for place, column in enumerate(columns)}
    if missing := [name for name in chosen or () if name not in places]:
        raise ValueError(f"there is no column {missing[0]!r}, only {list(places)}")
    fields = [(name, places[name], _decoder(columns[places[name]])) for name in chosen or places]
    head = struct.Struct(f"<{sum(column.size is None for column in columns)}I")
    fixed = [(place, size) for place, (_, _, size) in enumerate(columns) if size is not None]

    def decode(record: Record) -> dict[str, Any]:
        if len(record) < head.size:
            raise ValueError("the sample is too short for the sizes of its columns")
        sizes = list(head.unpack_from(record))
        for place, size in fixed:
            sizes.insert(place, size)
        edges = list(accumulate(sizes, initial=head.size))
        if edges[-1] != len(record):
            raise ValueError(f"the sample has {len(record)} bytes, but its columns {edges[-1]}")
        sample = {}
        try:
            for name, place, value_of in fields:
                sample[name] = value_of(record[edges[place] : edges[place + 1]])
        except Exception as error:  # each library has error types of its own
            raise ValueError(
                f"the column {name!r} is no valid {columns[place].encoding}: {error}"
            ) from error
        return sample

    return decode
