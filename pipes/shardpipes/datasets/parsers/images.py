"""Images of one size. An item is a label's byte and then the pixels, plane by plane."""

import math
import struct
from collections.abc import Iterator

from shardpipes.datasets.split import Reading


def idx(reading: Reading) -> Iterator[bytes]:
    _, height, width = reading.split.entry.shape
    labels, images = (
        b"".join(stream.read() for _, stream in reading.members(role))
        for role in ("labels", "images")
    )
    count, size = len(labels) - 8, height * width
    if (
        labels[:8] != struct.pack(">2i", 2049, count)
        or images[:16] != struct.pack(">4i", 2051, count, height, width)
        or len(images) != 16 + count * size
    ):
        raise ValueError(f"it does not hold {count} images of {height}x{width} in IDX format")
    for at in range(count):
        yield labels[8 + at : 9 + at] + images[16 + at * size : 16 + (at + 1) * size]


def cifar(reading: Reading, labels: int = 1) -> Iterator[bytes]:
    """Of a record's `labels`, the last is kept."""
    split = reading.split
    names, size = split.entry.members[split.name].split(), labels + math.prod(split.entry.shape)
    batches = {name: stream.read() for name, stream in reading.named(names)}
    for name in names:
        batch = batches.pop(name)
        if len(batch) % size:
            raise ValueError(f"{name} does not hold whole records of {size} bytes")
        yield from (batch[at + labels - 1 : at + size] for at in range(0, len(batch), size))
