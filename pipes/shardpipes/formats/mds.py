"""MosaicML's MDS format.

A shard has its number of samples, their offsets, its settings as JSON, and then the samples. The
`index.json` beside it states each shard's columns, size and hashes.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardpipes import checks
from shardpipes.formats.base import CHUNK_BYTES, Chunk, Format, Malformed, Read, Record, Reject
from shardpipes.formats.mds_values import Column, Decode, sample_decoder
from shardpipes.order.keys import Positions
from shardpipes.storage.files import File

# Of the hashes that a shard has, the fastest is checked.
_XXHASHES = ("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32")
_HASHES = (*_XXHASHES, "sha1", "sha256", *sorted(hashlib.algorithms_guaranteed))


class Shard(NamedTuple):
    """What `index.json` says of a shard. `size` and `hashes` are those after decompression."""

    samples: int
    size: int
    hashes: Mapping[str, str]
    columns: tuple[Column, ...]

    def new_hash(self) -> tuple[str, Any] | None:
        """Return the name of the hash to check and an object to compute it, if there is a hash."""
        name = next(filter(self.hashes.__contains__, _HASHES), None)
        if name in _XXHASHES:
            return name, getattr(checks.optional_module("xxhash", "mds"), name)()
        return (name, hashlib.new(name, usedforsecurity=False)) if name else None


@dataclass(frozen=True)
class Mds(Format):
    """The format of `read_mds`. `sources/files/mds_shards.py` fills in `shards`, by their URLs."""

    columns: tuple[str, ...] | None = None
    shards: Mapping[str, Shard] = field(default_factory=dict, compare=False, repr=False)

    reader = "read_mds"
    suffixes = (".mds",)
    may_look_compressed = True

    def reading(self, stream: BinaryIO, offset: int) -> Read:
        # The offsets are at the top of a shard, and its hash covers all of it.
        return super().reading(stream, 0)

    def scan(self, read: Read, offset: int, layout: File) -> Iterator[Chunk]:
        content = _Content(read, self.shards[layout.url])
        edges = content.edges()
        if (too_long := np.flatnonzero(np.diff(edges) > self.max_record_bytes)).size:
            raise self.too_long(int(edges[too_long[0]]))
        first = int(edges[:-1].searchsorted(offset))
        content.skip_to(int(edges[first]))
        while first < edges.size - 1:
            start = int(edges[first])
            stop = min(int(edges.searchsorted(start + CHUNK_BYTES)), edges.size - 1)
            data, own = content.read_to(int(edges[stop])), edges[first : stop + 1] - start
            yield Chunk(start, data, own[:-1], own[1:])
            first = stop

    def parse(
        self, records: Iterator[Record], layouts: Iterator[File], reject: Reject
    ) -> Iterator[Any]:
        @cache
        def decoder(url: str) -> Decode:
            return sample_decoder(self.shards[url].columns, self.columns)

        for record, file in zip(records, layouts, strict=False):
            try:
                sample = decoder(file.url)(record)
            except ValueError as error:
                sample = reject(str(error))
            yield sample


class _Content:
    """A shard that is read forward. Its size and hash are checked as its last byte is read."""

    def __init__(self, read: Read, shard: Shard) -> None:
        self._read, self._shard, self._hash, self._position = read, shard, shard.new_hash(), 0

    def edges(self) -> Positions:
        """Read the top of the shard, and return where each sample starts, and the last one ends."""
        samples, size = self._shard.samples, self._shard.size
        if (count := int.from_bytes(self.read_to(4), "little")) != samples:
            raise Malformed(f"the shard counts {count} samples, but index.json says {samples}")
        edges = np.frombuffer(self.read_to(8 + 4 * count), "<u4").astype(np.int64)
        if edges[-1] != size or (np.diff(edges, prepend=self._position) < 0).any():
            raise Malformed(f"the offsets of the samples don't fit a shard of {size} bytes", 4)
        return edges

    def skip_to(self, stop: int) -> None:
        while self._position < stop:
            self.read_to(min(self._position + CHUNK_BYTES, stop))

    def read_to(self, stop: int) -> bytes:
        pieces = []
        while self._position < stop:
            if not (piece := self._read(stop - self._position)):
                raise Malformed(
                    f"the shard is cut off; index.json gives it {self._shard.size} bytes",
                    self._position,
                )
            pieces.append(piece)
            self._position += len(piece)
        data = b"".join(pieces)
        if self._hash:
            self._hash[1].update(data)
        if stop == self._shard.size:
            self._check_end()
        return data

    def _check_end(self) -> None:
        if self._read(1):
            raise Malformed(f"the shard has more than the {self._shard.size} bytes in index.json")
        if self._hash:
            name, computed = self._hash
            if computed.hexdigest() != self._shard.hashes[name]:
                raise Malformed(f"the shard is damaged: its {name} is not the one in index.json")
