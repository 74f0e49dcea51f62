"""A parsed split on disk: kept bytes, the items, their offsets, and the number of items.

The file is memory-mapped, so all of a machine's workers share one copy.
"""

import math
import mmap
import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import torch

from shardpipes.core.view import Shortcuts, View
from shardpipes.errors import DataError
from shardpipes.order.keys import Positions
from shardpipes.sources.codecs import decode_audio

_WORD = 8


class Writer:
    def __init__(self, out: BinaryIO) -> None:
        self._out = out
        self.count = 0

    def keep(self, data: bytes) -> tuple[int, int]:
        assert not self.count, "items must lie side by side"
        start = self._out.tell()
        return start, start + self._out.write(data)

    def write(self, items: Iterable[Any]) -> None:
        out, encode, offsets, at = self._out, msgspec.msgpack.Encoder().encode, array("q"), 0
        for item in items:
            at = at or out.tell()
            offsets.append(at)
            at += out.write(item if isinstance(item, bytes) else encode(item))
            self.count += 1
        offsets.append(at)
        out.write(bytes(-out.tell() % _WORD))
        out.write(offsets)
        out.write(array("q", [self.count]))
        out.flush()
        os.fsync(out.fileno())


class Records:
    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self._shape = shape
        try:
            with path.open("rb") as file:
                self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            words = np.frombuffer(self._data, np.int64)
            self._count = int(words[-1])
            self._offsets = words[-self._count - 2 : -1]
            padding = (len(words) - self._count - 2) * _WORD - int(self._offsets[-1])
            whole = self._count > 0 and 0 <= padding < _WORD
        except (ValueError, IndexError):
            whole = False
        if not whole:
            raise DataError(f"{path} is damaged; delete it, and it will be made again")

    def _items(self, positions: Positions, decode: Callable[[bytes], Any]) -> Iterator[Any]:
        spans = map(slice, self._offsets[positions].tolist(), self._offsets[positions + 1].tolist())
        return map(decode, map(self._data.__getitem__, spans))

    def tuples(self) -> View:
        """Items that are tuples or strings."""
        decode = msgspec.msgpack.Decoder(tuple | str).decode
        return View(self._count, lambda positions: self._items(positions, decode))

    def lists(self) -> View:
        return View(self._count, lambda positions: self._items(positions, msgspec.msgpack.decode))

    def clips(self) -> View:
        def decode(record: bytes) -> tuple[Any, ...]:
            (start, stop), label, *rest = msgspec.msgpack.decode(record)
            waveform, rate = decode_audio(self._data[start:stop])
            return waveform, label, rate, *rest

        return View(self._count, lambda positions: self._items(positions, decode))

    def images(self) -> View:
        shape = self._shape
        rows = np.ndarray((self._count, 1 + math.prod(shape)), np.uint8, self._data)
        labels, images = rows[:, 0], rows[:, 1:].reshape(-1, *shape)

        def take(positions: Positions) -> Iterator[Any]:
            # Copies, so that a user may change an image in place.
            pixels = map(np.ndarray.copy, map(images.__getitem__, positions.tolist()))
            return zip(map(torch.from_numpy, pixels), labels[positions].tolist(), strict=True)

        def gather(positions: Positions, sizes: list[int]) -> Iterator[Any]:
            stop = 0
            for size in sizes:
                batch, stop = positions[stop : stop + size], stop + size
                yield [torch.from_numpy(images[batch]), torch.from_numpy(labels[batch]).long()]

        return View(self._count, take, shortcuts=Shortcuts(gather))
