"""`StoredArray`, the rows of an array that lies in a file or a store."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes.core import memory_budget
from shardpipes.errors import DataError

# The sample of an array's content. States store its hash, so these are part of their format.
_FEWEST_PLACES, _MOST_PLACES, _SAMPLED_CHUNK_BYTES = 2, 8, 8 << 20
_ROWS_IN_A_PLACE, _BYTES_IN_A_PLACE = 16, 64 << 10
# The size of a Python object besides its data. It decides orders, so it is not measured.
_OBJECT_BYTES = 64
# The rest of `memory_limit` stays free for shuffles, which would otherwise have to use the disk.
_SHARE_OF_LIMIT = 0.25


class _KeptChunk:
    """The decoded rows of one chunk, which count against `memory_limit` while this lives."""

    rows: NDArray[Any]


class StoredArray(Sequence[Any]):
    """An array that is read by ranges of rows, as NumPy arrays in the machine's byte order.

    A subclass implements `opened`, and must be picklable. Here a chunk is a range of whole rows,
    which the library may store in several pieces.
    """

    def __init__(self, array: Any, name: str, chunk_rows: int) -> None:
        if not array.shape:
            raise TypeError(f"{name} is a single value, and has no rows; pass an array of rows")
        self.name, self.chunk_rows = name, chunk_rows
        self._kept: dict[int, _KeptChunk] = {}
        self._digest: str | None = None
        self.no_rows = _plain(array[0:0])  # It has the dtype and the shape of a row.
        self.row_bytes = self.no_rows.itemsize * math.prod(self.no_rows.shape[1:])
        if self.no_rows.dtype.hasobject and array.shape[0]:
            first = _plain(array[:_ROWS_IN_A_PLACE])
            pieces = _content(first)
            self.row_bytes += (sum(map(len, pieces)) + _OBJECT_BYTES * len(pieces)) // len(first)

    def opened(self) -> Any:
        """Return the library's array, ready to be read in this process."""
        raise NotImplementedError

    def begin_pass(self, workers: int) -> None:
        """Prepare for a pass of this many workers. The user may have written to the array."""
        self._kept = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def __len__(self) -> int:
        return int(self.opened().shape[0])

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self.read(rows, rows + 1)[0]
        return self.read(rows.start, rows.stop) if rows.step == 1 else self.opened()[index]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return a new array of these rows.

        If they are fewer than a chunk's, their chunks are kept for the pass, as far as they fit.
        """
        size = self.chunk_rows
        if not 0 < stop - start < size:
            return self._decoded(start, stop)
        edge = (stop - 1) // size * size
        if start < edge:
            return np.concatenate((self.read(start, edge), self.read(edge, stop)))
        if (chunk := self._kept.get(edge)) is None:
            chunk, end = _KeptChunk(), max(min(edge + size, len(self)), stop)
            is_whole = (start, stop) == (edge, end)
            if is_whole or not memory_budget.fits(
                chunk, (end - edge) * self.row_bytes, share=_SHARE_OF_LIMIT
            ):
                return self._decoded(start, stop)
            chunk.rows = self._decoded(edge, end)
            self._kept[edge] = chunk
        return chunk.rows[start - edge : stop - edge].copy()

    def _decoded(self, start: int, stop: int) -> NDArray[Any]:
        array = self.opened()
        try:
            rows = _plain(array[start:stop])
        except Exception as error:
            error.add_note(f"It was raised by reading rows {start} to {stop - 1} of {self.name}.")
            raise
        if len(rows) < stop - start:
            raise self.changed_error()
        return rows

    def changed_error(self) -> DataError:
        return DataError(
            f"{self.name} has changed since the pipe was made. Open it anew, and make a new pipe."
        )

    def digest(self) -> str:
        """Return a hash of a sample of the content, as it was when this was first called."""
        if self._digest is None:
            self._digest = self.digest_of(self.opened())
        return self._digest

    def digest_of(self, array: Any) -> str:
        """Hash a few rows at evenly spaced places. Large chunks allow fewer places."""
        length, row_bytes = array.shape[0], max(self.row_bytes, 1)
        affordable = _SAMPLED_CHUNK_BYTES // (self.chunk_rows * row_bytes)
        places = min(max(affordable, _FEWEST_PLACES), _MOST_PLACES)
        rows = min(_BYTES_IN_A_PLACE // row_bytes + 1, _ROWS_IN_A_PLACE, length)
        digest = hashlib.blake2b(repr(self.no_rows.shape).encode(), digest_size=8)
        for start in sorted({(length - rows) * place // (places - 1) for place in range(places)}):
            digest.update(b"\0".join(_content(_plain(array[start : start + rows]))))
        return digest.hexdigest()


def _plain(values: Any) -> NDArray[Any]:
    """Return the values in the machine's byte order, and strings of any length as objects."""
    array = np.asarray(values)
    return array.astype(
        object if array.dtype.kind == "T" else array.dtype.newbyteorder("="), order="C", copy=False
    )


def _content(value: Any) -> list[bytes]:
    """Return the data of an array or of an object in one, without padding and addresses."""
    if isinstance(value, str):
        return [value.encode(errors="surrogatepass")]
    if not isinstance(value, np.ndarray):
        return [value if isinstance(value, bytes) else b""]
    if value.dtype.names or value.dtype.hasobject:
        members = map(value.__getitem__, value.dtype.names) if value.dtype.names else value.flat
        return [piece for member in members for piece in _content(member)]
    return [value.astype(value.dtype.newbyteorder("<")).tobytes()]
