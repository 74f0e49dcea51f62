"""Parsers of fixed-size images. An item is a label byte and then the pixels, channel by channel."""

import math
import struct
from collections.abc import Iterator

from shardpipes.datasets.split import ParserInput


def idx(inputs: ParserInput) -> Iterator[bytes]:
    """Parse MNIST's pair of IDX files."""
    _, height, width = inputs.split.entry.shape
    labels, images = (
        b"".join(stream.read() for _, stream in inputs.members(role))
        for role in ("labels", "images")
    )
    count, size = len(labels) - 8, height * width
    if (
        labels[:8] != struct.pack(">2i", 2049, count)
        or images[:16] != struct.pack(">4i", 2051, count, height, width)
        or len(images) != 16 + count * size
    ):
        raise ValueError(f"it does not hold {count} images of {height}x{width} in IDX format")
    for index in range(count):
        yield labels[8 + index : 9 + index] + images[16 + index * size : 16 + (index + 1) * size]


def cifar(inputs: ParserInput, labels: int = 1) -> Iterator[bytes]:
    """Parse CIFAR's binary batches. A record starts with `labels` label bytes; the last is kept."""
    split = inputs.split
    names, size = split.entry.members[split.name].split(), labels + math.prod(split.entry.shape)
    batches = {name: stream.read() for name, stream in inputs.named(names)}
    for name in names:
        batch = batches.pop(name)
        if len(batch) % size:
            raise ValueError(f"{name} does not hold whole records of {size} bytes")
        yield from (
            batch[start + labels - 1 : start + size] for start in range(0, len(batch), size)
        )
