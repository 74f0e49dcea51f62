"""Sources with random access: sequences, arrays and map-style data sets."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from shardpipes.order.keys import Positions, derive
from shardpipes.stages.base import Source
from shardpipes.stages.calling import blame, calls_user_code
from shardpipes.stages.run import Run
from shardpipes.stages.view import View, source_lanes

_PROBES = 64


@dataclass(frozen=True, eq=False)
class Indexed(Source):
    data: Any
    part_sizes: tuple[int, ...] | None = None

    name = "source"

    @property
    def keeps_count(self) -> bool:
        return True

    @property
    def has_parts(self) -> bool:
        return self.part_sizes is not None

    def fingerprint(self) -> str:
        probes: list[int | str] = list(self.part_sizes or ())
        if isinstance(self.data, list | tuple | range):
            # Folders are left out, since the same files may be mounted elsewhere.
            probes += [
                item if isinstance(item, int) else ascii(re.split(r"[/\\]", str(item))[-1][:200])
                for item in self.data[:: len(self.data) // _PROBES + 1]
                if isinstance(item, int | str | os.PathLike)
            ]
        return f"{len(self.data)} samples #{derive(*probes):016x}"

    def view(self, run: Run) -> View:
        length, sizes = len(self.data), self.part_sizes
        if sizes is not None and sum(sizes) != length:
            raise ValueError(
                f"part_sizes add up to {sum(sizes)}, but the data has {length} samples"
            )
        return View(
            length,
            lambda positions: _rows(self.data, positions),
            gather=self._gather if _is_numeric_array(self.data) else None,
            parts=None if sizes is None else np.array(sizes, dtype=np.int64),
            lanes=None if sizes is None else source_lanes(run, len(sizes), sequential=False),
        )

    def _gather(self, positions: Positions, sizes: list[int]) -> Iterator[Any]:
        return _gathered(self.data, positions, sizes)


@dataclass(frozen=True, eq=False)
class Arrays(Source):
    """Rows across arrays of one length: dicts if they have `names`, else tuples."""

    arrays: tuple[Any, ...]
    names: tuple[str, ...] | None

    name = "from_arrays"

    def __post_init__(self) -> None:
        labels = self.names or range(len(self.arrays))
        for label, array in zip(labels, self.arrays, strict=True):
            if not isinstance(array, Sequence | np.ndarray | torch.Tensor) or (
                isinstance(array, str | bytes) or getattr(array, "ndim", 1) == 0
            ):
                raise TypeError(
                    f"array {label!r} is a {type(array).__name__} without rows; "
                    "pass a tensor, a NumPy array or a list"
                )
        lengths = dict(zip(labels, map(len, self.arrays), strict=True))
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the arrays must have one length, but theirs are {lengths}")

    @property
    def keeps_count(self) -> bool:
        return True

    def fingerprint(self) -> str:
        return f"{len(self.arrays[0])} rows of {len(self.arrays)} arrays"

    def view(self, run: Run) -> View:
        return View(len(self.arrays[0]), self._take, gather=self._gather)

    def _take(self, positions: Positions) -> Iterator[Any]:
        rows = zip(*(_rows(array, positions) for array in self.arrays), strict=True)
        return rows if self.names is None else self._named(rows)

    def _gather(self, positions: Positions, sizes: list[int]) -> Iterator[Any]:
        batches = zip(*(_gathered(array, positions, sizes) for array in self.arrays), strict=True)
        return map(list, batches) if self.names is None else self._named(batches)

    def _named(self, rows: Iterator[tuple[Any, ...]]) -> Iterator[dict[str, Any]]:
        return map(dict, map(zip, repeat(self.names), rows))  # type: ignore[arg-type]


def _is_numeric_array(data: Any) -> bool:
    if isinstance(data, torch.Tensor):
        return data.layout is torch.strided
    return type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "biufc"


def _gathered(array: Any, positions: Positions, sizes: list[int]) -> Iterator[Any]:
    """What `default_collate` would make of these rows, cut into batches of `sizes`."""
    if isinstance(array, torch.Tensor) and _is_numeric_array(array):
        indices = torch.from_numpy(positions).to(array.device).split(sizes)
        return map(array.index_select, repeat(0), indices)
    batches = np.split(positions, np.cumsum(sizes[:-1], dtype=int))
    if _is_numeric_array(array):
        return map(torch.from_numpy, map(array.__getitem__, batches))
    return (default_collate([(row,) for row in _rows(array, batch)])[0] for batch in batches)


def _rows(data: Any, positions: Positions) -> Iterator[Any]:
    if type(data) is range and max(abs(data.start), abs(data.stop), abs(data.step)) < 1 << 62:
        values: list[int] = (positions * data.step + data.start).tolist()
        return iter(values)
    if type(data) in (list, tuple):
        return map(data.__getitem__, positions.tolist())
    return _looked_up(data, positions.tolist())


@calls_user_code
def _looked_up(data: Any, indices: list[int]) -> Iterator[Any]:
    for index in indices:
        try:
            row = data[index]
        except Exception as error:
            blame(error, f"source({type(data).__name__}), at index {index}")
        yield row
