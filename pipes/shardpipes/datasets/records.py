"""The record file, which holds a parsed split in the cache.

It consists of any blobs (such as undecoded audio clips), the items, their offsets, and the number
of items. The file is memory-mapped, so all of a machine's workers share one copy.
"""

import math
import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import torch

from shardpipes.core.view import Shortcuts, View
from shardpipes.errors import DataError
from shardpipes.formats.base import MAX_RECORD_BYTES, Format, Record, Reject
from shardpipes.formats.files import RecordFiles
from shardpipes.index.maps import mapped
from shardpipes.index.offsets import Offsets
from shardpipes.index.packs import ROW, Entry, Rows
from shardpipes.media.audio import decode_audio
from shardpipes.media.segments import Segment
from shardpipes.order.keys import Positions
from shardpipes.sources.files.seeking import SeekingReader
from shardpipes.storage.files import File
from shardpipes.storage.store import Store

_WORD = 8


class Writer:
    """The writer of a record file. All blobs must be stored before the first item."""

    def __init__(self, out: BinaryIO) -> None:
        self._out = out
        self.count = 0

    def store_blob(self, data: bytes) -> tuple[int, int]:
        """Write a blob, and return its start and stop offsets."""
        assert not self.count, "items must lie side by side"
        start = self._out.tell()
        return start, start + self._out.write(data)

    def write(self, items: Iterable[Any]) -> None:
        """Write all items, bytes as they are and others as MessagePack, and end the file."""
        out, encode, offsets, offset = self._out, msgspec.msgpack.Encoder().encode, array("q"), 0
        for item in items:
            offset = offset or out.tell()
            offsets.append(offset)
            offset += out.write(item if isinstance(item, bytes) else encode(item))
            self.count += 1
        offsets.append(offset)
        out.write(bytes(-out.tell() % _WORD))
        out.write(offsets)
        out.write(array("q", [self.count]))
        out.flush()
        os.fsync(out.fileno())


class Damaged(DataError):
    """A record file is truncated or otherwise invalid, and must be built again."""


@dataclass(frozen=True)
class _Items(Format):
    """The format of a record file's items, each of which `decode` parses."""

    decode: Callable[[Any], Any]

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        return map(self.decode, records)


class _Spans(Offsets):
    """The index of items that are contiguous, so that item i spans `edges[i : i + 2]`."""

    def __init__(self, data: RecordFiles, edges: Positions) -> None:
        super().__init__(data, [Entry("", 0, "", edges.size - 1, int(edges[-1] - edges[0]), 0)])
        self._edges = edges

    def rows(self, files: Positions, numbers: Positions) -> Rows:
        rows = np.zeros(numbers.size, ROW)
        rows["start"] = self._edges[numbers]
        rows["size"] = self._edges[numbers + 1] - rows["start"]
        return rows


class Records:
    """An open record file. Each public method returns a view for one type of item."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self._shape, self._data = shape, mapped(path)
        self._file = File(str(path), self._data.size, "")
        try:
            words = self._data.view(np.int64)
            self._count = int(words[-1])
            self._offsets = words[-self._count - 2 : -1]
            padding = (len(words) - self._count - 2) * _WORD - int(self._offsets[-1])
            intact = self._count > 0 and 0 <= padding < _WORD
        except (ValueError, IndexError):
            intact = False
        if not intact:
            raise Damaged(f"{path} is damaged")

    def _view(self, decode: Callable[[Any], Any]) -> View:
        data = RecordFiles((self._file,), _Items(MAX_RECORD_BYTES, decode), Store())
        index = _Spans(data, self._offsets)
        # Reuse the map that is already open, as the cache may be cleared during an epoch.
        index.maps.allowed = True
        index.maps.of(self._file.url, self._data)
        reader = SeekingReader(data, index)
        return View(self._count, partial(reader.take, blockwise=False))

    def tuples(self) -> View:
        """Return a view of items that are tuples or strings."""
        return self._view(msgspec.msgpack.Decoder(tuple | str).decode)

    def lists(self) -> View:
        return self._view(msgspec.msgpack.decode)

    def clips(self) -> View:
        """Return a view of (waveform, label, sample rate, ...), decoding each clip's blob."""

        def decode(record: bytes) -> tuple[Any, ...]:
            (start, stop), label, *rest = msgspec.msgpack.decode(record)
            waveform, rate = decode_audio(Segment(self._data[start:stop].tobytes()))
            return waveform, label, rate, *rest

        return self._view(decode)

    def images(self) -> View:
        """Return a view of (image, label), which can also gather a whole batch at once."""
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
