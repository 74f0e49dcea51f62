"""Sources with random access: sequences, arrays and map-style data sets."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, count, groupby, pairwise, repeat
from typing import Any

import numpy as np
import torch

from shardpipes.core import buffers
from shardpipes.core.draws import Draws
from shardpipes.core.places import marked
from shardpipes.core.run import Run
from shardpipes.core.stage import Source
from shardpipes.core.traits import Behaviour, SourceTrait, Traits
from shardpipes.core.view import Pacing, Shortcuts, Take, View, source_lanes
from shardpipes.order.keys import Positions, derive
from shardpipes.sources import huggingface
from shardpipes.sources.fetching import BatchFetcher, fetches_batches, index_in, rows_by_index
from shardpipes.sources.probing import Probe, evenly_spaced, names_in
from shardpipes.stages.columns.collate import collate_field
from shardpipes.stages.columns.values import tensor_of
from shardpipes.storage.files import File
from shardpipes.storage.store import Store
from shardpipes.torch_compat.torch_workers import is_plain

# Of a list of paths, a state checks at most this many files. The number is part of its format.
_MOST_PATHS = 1024
# A gathered row is so cheap that a request needs this many to hide its own overhead.
_FOR_ARRAYS = Pacing(request_size=1 << 16)


@dataclass(frozen=True, eq=False)
class Indexed(Source):
    """A source over an object with `__len__` and `__getitem__`, such as a list or a data set."""

    data: Any
    part_sizes: tuple[int, ...] | None = None
    user_fingerprint: str | None = None  # the user's `fingerprint=`
    probe: Probe = field(default_factory=Probe, repr=False)

    name = "source"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT} | (
            set() if self.part_sizes is None else {SourceTrait.HAS_PARTS}
        )

    def outline(self) -> str:
        names = derive(*(self.part_sizes or ()), *names_in(self.data))
        return f"{len(self.data)} samples #{names:016x}"

    def fingerprint(self, *, sampled: bool) -> str:
        if self.user_fingerprint is not None:
            parts = derive(*self.part_sizes or ())
            return f"{len(self.data)} samples #{parts:016x} {self.user_fingerprint!r}"
        return f"{self.outline()} {self.probe.of(self.data)}" if sampled else self.outline()

    def files_read(self, *, expanded: bool) -> tuple[Sequence[File], Store] | None:
        if not (expanded and isinstance(self.data, list | tuple)) or self.user_fingerprint:
            return None
        paths = evenly_spaced(self.data, _MOST_PATHS)
        if not all(isinstance(path, str | os.PathLike) and os.path.isfile(path) for path in paths):
            return None
        try:
            return [
                File.from_status(os.path.abspath(path), os.stat(path)) for path in paths
            ], Store()
        except OSError:
            return None

    def column_types(self) -> dict[Any, Any] | None:
        return types_of({None: self.data})

    def field_chunks(self, name: str) -> Iterator[Any]:
        if huggingface.is_table(self.data) and name in self.data.column_names:
            return iter([huggingface.stored_column(self.data, name)])
        return super().field_chunks(name)

    def open_view(self, run: Run) -> View:
        length, sizes = len(self.data), self.part_sizes
        if sizes is not None and sum(sizes) != length:
            raise ValueError(
                f"part_sizes add up to {sum(sizes)}, but the data has {length} samples"
            )
        take: Take = partial(rows_of, self.data)
        draws = Draws.of(self, run)
        # Rows that draw are fetched together only by whole batches, which a resume does not split.
        if fetches_batches(self.data) and not (draws and draws.is_certain and run.lanes.batch == 1):
            take = BatchFetcher(self.data, run.lanes.batch, draws).take
        gather = (
            self.probe.before(self._gather, self.data) if _is_numeric_array(self.data) else None
        )
        view = View(length, self.probe.before(take, self.data), shortcuts=Shortcuts(gather))
        view = view if gather is None else replace(view, pacing=_FOR_ARRAYS)
        if sizes is None:
            return view
        lanes = source_lanes(run, len(sizes), forward_only=False)
        return view.arranged(parts=np.array(sizes, dtype=np.int64), lanes=lanes)

    def _gather(self, positions: Positions, sizes: list[int]) -> Iterator[Any]:
        return gathered(self.data, positions, sizes, None)


@dataclass(frozen=True, eq=False)
class Arrays(Source):
    """A source whose rows span arrays of one length: dicts if they have `names`, else tuples."""

    arrays: tuple[Any, ...]
    names: tuple[str, ...] | None
    user_fingerprint: str | None = None
    probe: Probe = field(default_factory=Probe, repr=False)

    name = "from_arrays"

    def __post_init__(self) -> None:
        labels = self.names or range(len(self.arrays))
        for label, array in zip(labels, self.arrays, strict=True):
            if not isinstance(array, Sequence | np.ndarray | torch.Tensor) or (
                isinstance(array, str | bytes) or getattr(array, "ndim", 1) == 0
            ):
                raise TypeError(
                    f"array {label!r} is a {type(array).__name__} without rows; "
                    "pass a tensor, a list, or an array of NumPy, h5py or Zarr"
                )
        lengths = dict(zip(labels, map(len, self.arrays), strict=True))
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the arrays must have one length, but theirs are {lengths}")
        super().__post_init__()

    def outline(self) -> str:
        return f"{len(self.arrays[0])} rows of {len(self.arrays)} arrays"

    def fingerprint(self, *, sampled: bool) -> str:
        if self.user_fingerprint is not None:
            return f"{self.outline()} {self.user_fingerprint!r}"
        return f"{self.outline()} {self.probe.of(*self.arrays)}" if sampled else self.outline()

    def column_types(self) -> dict[Any, Any] | None:
        return types_of(dict(zip(self.names or count(), self.arrays, strict=False)))

    def named_arrays(self) -> dict[str, Any] | None:
        return None if self.names is None else dict(zip(self.names, self.arrays, strict=True))

    def field_chunks(self, name: str) -> Iterator[Any]:
        if self.names and name in self.names:
            return iter([self.arrays[self.names.index(name)]])
        return super().field_chunks(name)

    def open_view(self, run: Run) -> View:
        take = self.probe.before(self._take, *self.arrays)
        gather = self.probe.before(self._gather, *self.arrays)
        return View(len(self.arrays[0]), take, pacing=_FOR_ARRAYS, shortcuts=Shortcuts(gather))

    def _take(self, positions: Positions) -> Iterator[Any]:
        rows = zip(*(rows_of(array, positions) for array in self.arrays), strict=True)
        return rows if self.names is None else self._named(rows)

    def _gather(self, positions: Positions, sizes: list[int]) -> Iterator[Any]:
        named = zip(self.names or range(len(self.arrays)), self.arrays, strict=True)
        columns = (gathered(array, positions, sizes, name) for name, array in named)
        batches = zip(*columns, strict=True)
        return map(list, batches) if self.names is None else self._named(batches)

    def _named(self, rows: Iterator[tuple[Any, ...]]) -> Iterator[dict[str, Any]]:
        return map(dict, map(zip, repeat(self.names), rows))  # type: ignore[arg-type]


def _is_numeric_array(data: Any) -> bool:
    if isinstance(data, torch.Tensor):
        return data.layout is torch.strided
    return type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "biufc"


def types_of(arrays: dict[Any, Any]) -> dict[Any, Any] | None:
    """Return `Source.column_types` for these arrays, or None unless all are numeric."""
    if not all(map(_is_numeric_array, arrays.values())):
        return None
    return {
        name: f"{array.dtype}{list(array.shape[1:])} on {getattr(array, 'device', 'cpu')}"
        for name, array in arrays.items()
    }


def gathered(array: Any, positions: Positions, sizes: list[int], name: Any) -> Iterator[Any]:
    """Return what the default collate would make of these rows, in batches of `sizes`."""
    batches = (positions[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0)))
    if not _is_numeric_array(array):
        return (collate_field(name, list(rows_of(array, batch))) for batch in batches)
    if _row_bytes(array) * max(sizes, default=0) >= buffers.LARGE:
        return map(_gathered_in_pool, repeat(array), batches)
    if isinstance(array, torch.Tensor):
        if is_plain(array):
            return map(array.index_select, repeat(0), _in_one_tensor(batches))
        indices = torch.from_numpy(positions).to(array.device).split_with_sizes(sizes)
        return map(array.index_select, repeat(0), indices)
    if _can_take(array):
        return map(torch.from_numpy, map(np.asarray(array).take, batches, repeat(0)))
    return map(tensor_of, map(array.__getitem__, batches))


def _in_one_tensor(batches: Iterator[Positions]) -> Iterator[torch.Tensor]:
    """Yield each batch in a tensor that the next one overwrites, which is faster than a new one."""
    for size, equal_batches in groupby(batches, len):
        tensor = torch.from_numpy(memory := np.empty(size, np.int64))
        for batch in equal_batches:
            memory[:] = batch
            yield tensor


def _row_bytes(array: Any) -> int:
    return int(array.itemsize * math.prod(array.shape[1:]))


def _can_take(array: Any) -> bool:
    """Whether `np.take` gives rows that torch accepts, without copying the whole array first."""
    return bool(array.dtype.isnative and array.flags.c_contiguous and array.flags.aligned)


def _gathered_in_pool(array: Any, positions: Positions) -> torch.Tensor:
    """Gather one large batch, into reused memory if possible."""
    shape, size = (positions.size, *array.shape[1:]), _row_bytes(array) * positions.size
    if isinstance(array, torch.Tensor):
        out = buffers.empty(shape, array.dtype, size) if is_plain(array) else None
        return torch.index_select(array, 0, torch.from_numpy(positions).to(array.device), out=out)
    if not _can_take(array):
        return tensor_of(array[positions])
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    if (out := buffers.empty(shape, dtype, size)) is None:
        return torch.from_numpy(array[positions])
    np.take(array, positions, 0, out.numpy(), "clip")  # It buffers `out` unless it may clip.
    return out


def rows_of(data: Any, positions: Positions) -> Iterator[Any]:
    """Return the items of `data` at these positions."""
    place = partial(index_in, data, positions)
    if type(data) is range and max(abs(data.start), abs(data.stop), abs(data.step)) < 1 << 62:
        is_plain_count = (data.start, data.step) == (0, 1)
        values = positions if is_plain_count else positions * data.step + data.start
        return marked(values.tolist(), place)
    indices = marked(positions.tolist(), place)
    return (
        map(data.__getitem__, indices)
        if type(data) in (list, tuple)
        else rows_by_index(data, indices)
    )
