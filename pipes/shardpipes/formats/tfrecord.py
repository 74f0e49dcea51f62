"""TFRecord files of `tf.train.Example` or `SequenceExample`, with no TensorFlow or protobuf."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardpipes.formats.crc32c import crc32c
from shardpipes.formats.custom import RecordFormat

# A record has 8 bytes of length and their checksum, and then the data and its checksum.
_LENGTH, _CHECKSUM = 8, 4
_HEAD = _LENGTH + _CHECKSUM
# Protobuf's wire types, and the field numbers of TensorFlow's example.proto and feature.proto.
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_FEATURES, _FEATURE_LISTS = 1, 2
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_KEY, _VALUE = 1, 2


class TFRecord(RecordFormat):
    """The TFRecord format, which decodes each record into a dict of its features.

    A feature is an array or a list of bytes. A feature list is a tuple of features.
    """

    name = "tfrecord"

    def record_size(self, data: bytes) -> int | None:
        if len(data) < _HEAD:
            return None
        _check(data[:_LENGTH], data[_LENGTH:_HEAD], "length")
        return _HEAD + int.from_bytes(data[:_LENGTH], "little") + _CHECKSUM

    def decode(self, record: bytes) -> dict[str, Any]:
        _check(data := record[_HEAD:-_CHECKSUM], record[-_CHECKSUM:], "data")
        features = {name: _feature(message) for name, message in _entries(data, _FEATURES)}
        lists = {
            name: tuple(map(_feature, _repeated(message)))
            for name, message in _entries(data, _FEATURE_LISTS)
        }
        if both := features.keys() & lists.keys():
            raise ValueError(f"{min(both)!r} is both a feature and a feature list")
        return features | lists


def _check(data: bytes, stored: bytes, label: str) -> None:
    """Raise ValueError unless `stored` is TFRecord's masked CRC-32C of `data`."""
    crc = crc32c(data)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != int.from_bytes(stored, "little"):
        raise ValueError(f"the checksum of its {label} is wrong")


def _entries(example: bytes, field: int) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the serialised value of each entry of the map in `field`."""
    for entry in _repeated(b"".join(_repeated(example, field))):
        yield b"".join(_repeated(entry, _KEY)).decode(), b"".join(_repeated(entry, _VALUE))


def _feature(message: bytes) -> Any:
    """Decode a `tf.train.Feature` into a float32 array, an int64 array or a list of bytes."""
    # Joining the bytes of a list's fields gives its values, whether or not they are packed.
    if lists := _repeated(message, _FLOATS):
        return np.frombuffer(b"".join(_repeated(b"".join(lists))), "<f4").astype(np.float32)
    if lists := _repeated(message, _INTEGERS):
        data, offset, numbers = b"".join(_repeated(b"".join(lists))), 0, []
        while offset < len(data):
            number, offset = _varint(data, offset)
            numbers.append(number)
        return np.array(numbers, np.uint64).view(np.int64)
    return _repeated(b"".join(_repeated(message, _BYTES)))


def _repeated(message: bytes, field: int = 1) -> list[bytes]:
    """Return the bytes of each occurrence of `field` in a protobuf message."""
    values, offset = [], 0
    while offset < len(message):
        tag, start = _varint(message, offset)
        if (wire_type := tag & 7) == _SIZED:
            size, start = _varint(message, start)
            offset = start + size
        elif wire_type == _VARINT:
            offset = _varint(message, start)[1]
        elif wire_type in _FIXED_BYTES:
            offset = start + _FIXED_BYTES[wire_type]
        else:
            raise _not_an_example()
        if offset > len(message):
            raise _not_an_example()
        if tag >> 3 == field:
            values.append(message[start:offset])
    return values


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the variable-length integer at `offset`, and the offset after it."""
    number = shift = 0
    for byte in data[offset : offset + 10]:
        number, shift, offset = number | (byte & 0x7F) << shift, shift + 7, offset + 1
        if byte < 0x80:
            return number & 0xFFFFFFFFFFFFFFFF, offset
    raise _not_an_example()


def _not_an_example() -> ValueError:
    return ValueError("it holds neither a tf.train.Example nor a SequenceExample")
