"""The sources over h5py and Zarr arrays. Ranges of whole chunks are their parts.

They read parts as Parquet's row groups are read. Where a part would be one row, and in a run that
keeps an earlier format's order, they read row by row, as the sources that they extend do.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes.core.block import Block
from shardpipes.core.places import in_files
from shardpipes.core.run import Run
from shardpipes.core.stage import Source
from shardpipes.core.traits import SourceTrait, Traits
from shardpipes.core.view import Shortcuts, View
from shardpipes.formats.files import RECORD_OVERHEAD
from shardpipes.order.keys import Positions, derive
from shardpipes.sources.arrays import hdf5, zarr_array
from shardpipes.sources.arrays.array import StoredArray
from shardpipes.sources.arrays.block import ArrayBlock
from shardpipes.sources.files.forward import ForwardReader, Prefetcher, blockwise_view
from shardpipes.sources.files.requests import Request
from shardpipes.sources.memory import Arrays, Indexed, gathered, rows_of, types_of
from shardpipes.sources.probing import Probe

# All of these decide orders. A part is as many chunks as it takes to reach one of the first two.
_PART_BYTES, _PART_ROWS = 64 << 10, 1024
_MOST_PART_BYTES = 64 << 20
# Each epoch permutes a list of all parts, so those of a huge array are made larger.
_MOST_PARTS = 1 << 20
# A shuffle's block grows to hold this many parts, up to this size.
_PARTS_IN_A_BLOCK, _MOST_BLOCK_BYTES = 32, 256 << 20


def as_stored(data: Any) -> Any:
    """Return an h5py or Zarr array as a `StoredArray`, and anything else as it is."""
    if hdf5.dataset_of(data) is not None:
        return hdf5.Hdf5Array(data)
    return zarr_array.ZarrArray(data) if zarr_array.is_zarr(data) else data


def arrays_source(arrays: Sequence[Any], names: tuple[str, ...] | None) -> Arrays:
    """Return the source of `sp.from_arrays`."""
    arrays = tuple(map(as_stored, arrays))
    is_stored = any(isinstance(array, StoredArray) for array in arrays)
    return (StoredArrays if is_stored else Arrays)((), arrays, names)


class _ByChunks(Source):
    """What both sources add to those for data in memory. Only some columns need be stored."""

    user_fingerprint: str | None
    probe: Probe

    @property
    def _columns(self) -> dict[Any, Any]:
        """The arrays, by the names that `column_types` gives them."""
        raise NotImplementedError

    def _assembled(self, columns: list[Iterator[Any]], *, as_batches: bool) -> Iterator[Any]:
        """Return the rows or the batches that consist of these columns' values."""
        raise NotImplementedError

    @property
    def _stored(self) -> list[StoredArray]:
        return [array for array in self._columns.values() if isinstance(array, StoredArray)]

    @property
    def _row_bytes(self) -> int:
        return max(sum(array.row_bytes for array in self._stored), 1)

    @property
    def _part_rows(self) -> int:
        """The rows of a part. They follow the chunks of the array that has the most bytes."""
        chunk = max(self._stored, key=lambda array: array.row_bytes).chunk_rows
        wanted = min(ceil(_PART_BYTES / self._row_bytes), _PART_ROWS)
        if wanted > 1:
            wanted = max(wanted, len(self._stored[0]) // _MOST_PARTS)
        most = max(_MOST_PART_BYTES // (self._row_bytes + RECORD_OVERHEAD), 1)
        if chunk > most:
            return ceil(chunk / ceil(chunk / most))
        return ceil(wanted / chunk) * chunk

    def own_traits(self) -> Traits:
        return super().own_traits() | ({SourceTrait.CHUNKED} if self._part_rows > 1 else set())

    def chunks_fingerprint(self, *, sampled: bool, format: int) -> str:
        text = f" in chunks of {self._part_rows} rows of {self._row_bytes} bytes"
        if not sampled or self.user_fingerprint is not None:
            return text
        return f"{text} holding #{derive(*(array.digest() for array in self._stored)):016x}"

    def column_types(self) -> dict[Any, Any] | None:
        if SourceTrait.CHUNKED not in self.traits:
            return None
        columns = self._columns.items()
        return types_of({name: getattr(array, "no_rows", array) for name, array in columns})

    def open_view(self, run: Run) -> View:
        for array in self._stored:
            array.begin_pass(run.consumer.workers)
        by_rows = super().open_view(run)
        if SourceTrait.CHUNKED not in self.traits or run.order_format < 3:
            return by_rows
        parts = _ChunkParts(self._stored, by_rows.length, self._part_rows)
        reader = ForwardReader(parts)

        def gather(positions: Positions, sizes: list[int]) -> Iterator[Any]:
            return reader.take(positions, partial(self._batches, sizes))

        take, columns = partial(reader.take, items=self._rows), self._columns.values()
        enough = _PARTS_IN_A_BLOCK * parts.rows
        view = blockwise_view(
            run,
            self.probe.before(take, *columns),
            parts.sizes,
            by_rows.length * self._row_bytes,
            min(enough, _MOST_BLOCK_BYTES // (self._row_bytes + RECORD_OVERHEAD)),
        )
        view = in_files(view, lambda part, row: self.row_place(part * parts.rows + row))
        # Without a shuffle, the rows come in their own order with any number of workers.
        given = by_rows.arrangement
        view = view.arranged(
            lanes=given.lanes, parts=parts.sizes if given.parts is None else given.parts
        )
        return replace(view, shortcuts=Shortcuts(self.probe.before(gather, *columns)))

    def _selections(self, request: Request) -> Iterator[tuple[Any, Any, Positions, bool]]:
        """Yield each column's name, an array, the request's indices in it, and if it was stored."""
        decoded, indices = request.block().selection()
        columns = iter(decoded)
        for name, array in self._columns.items():
            if isinstance(array, StoredArray):
                yield name, next(columns), indices, True
            else:
                yield name, array, request.positions, False

    def _rows(self, request: Request) -> Iterator[Any]:
        if not request.blocks:
            return iter(())
        columns = [
            (_own_rows if is_stored else rows_of)(array, indices)
            for _, array, indices, is_stored in self._selections(request)
        ]
        return self._assembled(columns, as_batches=False)

    def _batches(self, sizes: list[int], request: Request) -> Iterator[Any]:
        if not request.blocks:
            return iter(())
        columns = [
            gathered(array, indices, sizes, name)
            for name, array, indices, _ in self._selections(request)
        ]
        return self._assembled(columns, as_batches=True)


@dataclass(frozen=True, eq=False)
class StoredIndexed(_ByChunks, Indexed):
    """The source of `sp.source` over an h5py or Zarr array."""

    @property
    def _columns(self) -> dict[Any, Any]:
        return {None: self.data}

    def _assembled(self, columns: list[Iterator[Any]], *, as_batches: bool) -> Iterator[Any]:
        return columns[0]

    def chunks_fingerprint(self, *, sampled: bool, format: int) -> str:
        if format < 3 and isinstance(self.data, hdf5.Hdf5Array):  # They knew only its length.
            return ""
        return super().chunks_fingerprint(sampled=sampled, format=format)

    def field_chunks(self, name: str) -> Iterator[Any]:
        if name not in (self.data.no_rows.dtype.names or ()):
            return super().field_chunks(name)
        starts = range(0, len(self.data), rows := self._part_rows)
        return (self.data[start : start + rows][name] for start in starts)


@dataclass(frozen=True, eq=False)
class StoredArrays(_ByChunks, Arrays):
    """The source of `sp.from_arrays`, if one of the arrays is of h5py or Zarr."""

    @property
    def _columns(self) -> dict[Any, Any]:
        return dict(zip(self.names or range(len(self.arrays)), self.arrays, strict=True))

    def _assembled(self, columns: list[Iterator[Any]], *, as_batches: bool) -> Iterator[Any]:
        items = zip(*columns, strict=True)
        if self.names is not None:
            return self._named(items)
        return map(list, items) if as_batches else items


class _ChunkParts:
    """The stored arrays as a `ForwardReader`'s parts, each of `rows` rows but the last."""

    prefetcher: Prefetcher | None = None

    def __init__(self, arrays: list[StoredArray], length: int, rows: int) -> None:
        self._arrays, self._length, self.rows = arrays, length, rows
        self.sizes = np.diff(np.arange(0, length, rows), append=length)

    def blocks(self, part: int, wanted: int) -> Iterator[tuple[int, Block]]:
        start = part * self.rows
        stop = min(start + self.rows, self._length)
        return iter([(0, ArrayBlock.of([array.read(start, stop) for array in self._arrays]))])


def _own_rows(column: NDArray[Any], indices: Positions) -> Iterator[Any]:
    """Return these rows as copies, so that one which is kept does not keep the others in memory."""
    if column.ndim == 1:
        return iter(column.take(indices))
    return map(np.ndarray.copy, map(column.__getitem__, indices.tolist()))
