"""The keys of tar samples and the places of their members, in the packs of the cached index.

With them, a member is read straight into its `bytes`, and no header is read or parsed. A pack's
member table follows its rows. For each record it has the key, and then a place for each member:
its offset in the record, its size and the number of its extension, in 4 little-endian bytes each.
Zeros fill the key and the places up to the longest in the pack.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardpipes.errors import DataError
from shardpipes.formats.dicts import dicts_of
from shardpipes.order.keys import Positions
from shardpipes.order.routing import groups

# It goes into the name of the cache's folder, so a table of another version is never opened.
VERSION = 1

_FIELD = np.dtype("<u4")
_PLACE_BYTES = 3 * _FIELD.itemsize
# A pack has no table if that would exceed this share of its records' bytes, or if it would have
# longer rows or many more extensions than these.
_LARGEST_SHARE = 1 / 8
_MOST_ROW_BYTES, _MOST_EXTENSIONS = 1024, 256


class Layout(msgspec.Struct):
    """What a pack's directory says of its member table."""

    key_bytes: int
    members: int
    extensions: list[str]

    @property
    def row_bytes(self) -> int:
        return self.key_bytes + self.members * _PLACE_BYTES


class TableWriter:
    """Collects the member table of one pack, while its files are scanned."""

    def __init__(self) -> None:
        self._keys, self._key_sizes = bytearray(), array("I")
        # A place may exceed 4 bytes here, as a record of 4 GiB is refused only after it is added.
        self._places, self._numbers, self._counts = array("Q"), array("I"), array("I")
        self._extensions: dict[str, int] = {}
        self._possible = True

    def add(self, key: str, extensions: list[str], places: list[int]) -> None:
        """Add a sample. This is the `on_sample` of `Tar`."""
        known = self._extensions
        # A repeated member is an error, which is left to `Tar.parse`.
        if len({"__key__", *extensions}) <= len(extensions) or len(known) > _MOST_EXTENSIONS:
            self._possible = False
            return
        self._keys += (encoded := key.encode("utf-8", "surrogateescape"))
        self._key_sizes.append(len(encoded))
        self._places.extend(places)
        self._counts.append(len(extensions))
        for extension in extensions:
            self._numbers.append(known.setdefault(extension, len(known)))

    def write(self, out: IO[bytes], record_bytes: int) -> Layout | None:
        """Write the table and return its layout, or return None if the pack is to have no table."""
        key_sizes, counts = np.asarray(self._key_sizes), np.asarray(self._counts)
        layout = Layout(
            int(key_sizes.max(initial=0)), int(counts.max(initial=0)), list(self._extensions)
        )
        most_bytes = min(record_bytes * _LARGEST_SHARE / max(counts.size, 1), _MOST_ROW_BYTES)
        if not self._possible or layout.row_bytes > most_bytes:
            return None
        row = [("key", np.uint8, (layout.key_bytes,)), ("places", _FIELD, (layout.members, 3))]
        rows = np.zeros(counts.size, row)
        rows["key"][np.arange(layout.key_bytes) < key_sizes[:, None]] = np.asarray(self._keys)
        places = np.column_stack((np.reshape(self._places, (-1, 2)), self._numbers))
        rows["places"][np.arange(layout.members) < counts[:, None]] = places
        out.write(rows.tobytes())
        return layout


class Table(NamedTuple):
    """The member table of one pack."""

    layout: Layout
    rows: NDArray[np.uint8]  # two-dimensional, with a row of bytes for each record


class Members(NamedTuple):
    """The keys of some samples, and arrays with an element for each of their members."""

    keys: NDArray[np.bytes_]
    extensions: Sequence[str]
    samples: Positions  # the index of its sample in `keys`
    starts: Positions  # its offset in the sample's record
    sizes: Positions
    numbers: Positions  # the index of its extension in `extensions`
    shared: list[str] | None  # the extensions of each sample, if all have the same in one order

    @classmethod
    def find(
        cls,
        tables: Mapping[int, Table],
        packs: Positions,
        pack_rows: Positions,
        record_sizes: Positions,
        damaged: Callable[[int], DataError],
    ) -> "Members":
        """Look up row `pack_rows[i]` of the table of pack `packs[i]`, for each i."""
        needed = [(pack, tables[pack], positions) for pack, positions in groups(packs)]
        key_bytes = max(table.layout.key_bytes for _, table, _ in needed)
        members = max(table.layout.members for _, table, _ in needed)
        keys = np.zeros((packs.size, key_bytes), np.uint8)
        padded = np.zeros((packs.size, members * _PLACE_BYTES), np.uint8)
        # Each record's extensions are those of `extensions` between these bounds.
        extensions, (first, stop) = list[str](), np.empty((2, packs.size), np.int64)
        for _, (layout, rows), positions in needed:
            rows, split = rows.take(pack_rows[positions], axis=0, mode="clip"), layout.key_bytes
            keys[positions, :split] = rows[:, :split]
            padded[positions, : layout.row_bytes - split] = rows[:, split:]
            first[positions] = len(extensions)
            extensions += layout.extensions
            stop[positions] = len(extensions)
        fields = padded.view(_FIELD).reshape(-1, 3)
        present = np.flatnonzero(fields[:, 0])  # a header comes first, so no member is at offset 0
        samples, (starts, sizes, numbers) = present // members, fields.take(present, axis=0).T
        numbers = numbers + first[samples]
        wrong = (fields[::members, 0] == 0) | (keys[:, 0] == 0)
        wrong[samples[(sizes > record_sizes[samples] - starts) | (numbers >= stop[samples])]] = True
        if wrong.any():
            raise damaged(int(packs[wrong.argmax()]))
        shared = _shared(extensions, numbers.reshape(-1, members)) if fields[:, 0].all() else None
        places = samples, starts, sizes, numbers
        return cls(keys.view(f"S{key_bytes}")[:, 0], extensions, *places, shared)

    def between(self, start: int, stop: int) -> "Members":
        """Return the samples from `start` up to `stop`."""
        own = slice(*self.samples.searchsorted((start, stop)).tolist())
        places = self.samples[own] - start, self.starts[own], self.sizes[own], self.numbers[own]
        return Members(self.keys[start:stop], self.extensions, *places, self.shared)

    def filled(self, contents: list[bytes]) -> list[dict[str, Any]]:
        """Return the samples, given the content of each member."""
        keys = b"\0".join(self.keys.tolist()).decode("utf-8", "surrogateescape").split("\0")
        if self.shared:
            width = len(self.shared)
            columns = (contents[member::width] for member in range(width))
            return list(dicts_of(["__key__", *self.shared], [(keys, *columns)]))
        items: list[dict[str, Any]] = [{"__key__": key} for key in keys]
        extensions = self.extensions
        members = zip(self.samples.tolist(), self.numbers.tolist(), contents, strict=True)
        for sample, number, content in members:
            items[sample][extensions[number]] = content
        return items


def _shared(extensions: list[str], numbers: Positions) -> list[str] | None:
    """Return the extensions that each row of `numbers` stands for, if all rows agree."""
    # Each pack numbers its extensions by itself, so one extension may have several numbers.
    one_number = {extension: number for number, extension in enumerate(extensions)}
    numbers = np.array([one_number[extension] for extension in extensions])[numbers]
    return [extensions[number] for number in numbers[0]] if (numbers == numbers[0]).all() else None
