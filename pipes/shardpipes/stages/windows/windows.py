"""The stage behind `.windows()`."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch

from shardpipes.core.graph import walk
from shardpipes.core.run import Run
from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import Behaviour, SourceTrait, Traits
from shardpipes.core.view import Shortcuts, View
from shardpipes.errors import DataError
from shardpipes.order.keys import Positions, span
from shardpipes.stages.row_values import RowValues, source_rows
from shardpipes.stages.windows.decoded_rows import DecodedRows, Rows
from shardpipes.stages.windows.fields import Fields, stacked, taken
from shardpipes.stages.windows.kept_rows import KeptRows
from shardpipes.stages.windows.offsets import Offsets

# The rows of windows are worked out about this many at a time, which keeps them in the CPU's cache.
_ROWS_AT_ONCE = 1 << 15
# Single windows are cut from batches of this size.
_WINDOWS_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class RowWindows(Stage):
    """Implements `.windows()`: stacks some fields of each row with those of its neighbours.

    Its input must be consecutive rows in source order; see `plan/windows.py`.
    """

    offsets: Mapping[str, tuple[int, ...]]
    within: RowValues | None

    name = "windows"

    def own_traits(self) -> Traits:
        traits = {Behaviour.KEEPS_COUNT, Behaviour.OVERLAPS}
        return traits | {Behaviour.PLANS_FROM_VALUES} if self.within else traits

    def arguments(self) -> dict[str, Any]:
        offsets = {name: list(steps) for name, steps in self.offsets.items()}
        return {"offsets": offsets, "within": self.within and self.within.field}

    def values_fingerprint(self) -> str:
        assert self.within is not None
        return self.within.fingerprint(self.within.run_edges)

    def run_edges(self, view: View) -> Positions:
        """Return the edges of the runs of `within` in `view`, which is the input or the output."""
        if self.within is None or not view.length:
            return np.array([0, view.length])
        edges = self.within.run_edges - _first_row(view)
        return np.concatenate(([0], edges[(edges > 0) & (edges < view.length)], [view.length]))

    @cached_property
    def _table(self) -> Source | None:
        """The source, if it has named columns and its rows arrive here unchanged."""
        [source, *others] = walk(self.parent)
        assert isinstance(source, Source)
        arrays = source.named_arrays()
        if SourceTrait.CHUNKED in source.traits:  # Its batches don't show which were tensors.
            is_numpy = arrays and not any(map(torch.is_tensor, arrays.values()))
            has_columns = is_numpy and source.column_types()
        else:
            has_columns = (
                source.column_types() if SourceTrait.HOLDS_ARROW in source.traits else arrays
            )
        unchanged = all(Behaviour.PASSES_ON in stage.traits for stage in others)
        return source if has_columns and unchanged else None

    @cached_property
    def _kept(self) -> KeptRows:
        return KeptRows()

    def column_types(self) -> dict[Any, Any] | None:
        """Return what `Source.column_types` does. They never equal those of a source."""
        if not (types := self._table and self._table.column_types()):
            return None
        return {
            name: f"{kind} in windows of {len(self.offsets.get(name, ()))}"
            for name, kind in types.items()
        }

    def open_view(self, run: Run) -> View:
        source = self.parent.view(run.needing(references=False))
        offsets = Offsets(self.offsets, self.run_edges(source))
        if self._table is None:
            return self._by_rows(source, offsets)
        arrays = self._table.named_arrays()
        if arrays is None or SourceTrait.CHUNKED in self._table.traits:
            self._check_fields(self._table.column_types())
            # An audit counts the rows that a first epoch reads, and arrays may be written to.
            is_fresh = run.watcher or arrays is not None
            decoded = DecodedRows(source, offsets, KeptRows() if is_fresh else self._kept)
            return self._by_columns(source, offsets, decoded.request)
        self._check_fields(arrays)
        rows = Rows.whole(arrays, _first_row(source), source.length)
        return self._by_columns(source, offsets, lambda positions: lambda: rows)

    def _by_columns(
        self, source: View, offsets: Offsets, request: Callable[[Positions], Callable[[], Rows]]
    ) -> View:
        """Return a view that takes each field of a batch from an array, in one call."""

        def gather(positions: Positions, sizes: list[int]) -> Iterator[Fields]:
            return _batches(request(positions), offsets, positions, sizes) if sizes else iter(())

        def take(positions: Positions) -> Iterator[Any]:
            whole, rest = divmod(positions.size, _WINDOWS_AT_ONCE)
            sizes = [_WINDOWS_AT_ONCE] * whole + [rest] * bool(rest)
            return chain.from_iterable(map(Fields.rows, gather(positions, sizes)))

        return source.yielding(take, shortcuts=Shortcuts(gather, ahead=source.shortcuts.ahead))

    def _by_rows(self, source: View, offsets: Offsets) -> View:
        """Return a view that reads the rows of each window, each of them once."""
        steps, firsts, step_of = np.unique(offsets.steps, return_index=True, return_inverse=True)

        def windows(items: Iterator[Any], is_new: Any, is_pad: Any) -> Iterator[Any]:
            for new, pads in zip(is_new, is_pad, strict=True):
                rows: list[Any] = []
                for is_read in new.tolist():
                    rows.append(self._check_fields(next(items)) if is_read else rows[-1])
                rows = [rows[step] for step in step_of.tolist()]
                window = dict(rows[0])
                for name, own in offsets.fields.items():
                    window[name] = stacked([row[name] for row in rows[own]])
                    window[f"{name}_is_pad"] = pads[own].copy()
                yield window

        def take(positions: Positions) -> Iterator[Any]:
            rows, is_pad = offsets.rows(positions)
            is_new = np.diff(rows := rows[:, firsts], prepend=-1) != 0
            return windows(source.take(rows[is_new]), is_new, is_pad)

        # A reader holds the rows of each window that is requested, so a block has fewer windows.
        def fewer(samples: int) -> int:
            return -(-samples // steps.size)

        view = source.yielding(take).arranged(block_size=fewer(source.arrangement.block_size))
        pacing = source.pacing
        return view.paced(
            lookahead=fewer(pacing.lookahead), request_size=fewer(pacing.request_size)
        )

    def _check_fields(self, row: Any) -> Any:
        """Return `row`, or raise unless it is a dict with the fields that the windows need."""
        if not (type(row) is dict or isinstance(row, Mapping)):
            raise DataError(
                f"windows takes rows that are dicts, not {reprlib.repr(row)}. Name the fields, as "
                "in sp.from_arrays(action=actions), or with a map."
            )
        for name in self.offsets:
            if name not in row:
                raise DataError(f"windows names the field {name!r}, but a row has only {list(row)}")
            if f"{name}_is_pad" in row:
                raise DataError(f"windows adds the field '{name}_is_pad', which a row has already")
        return row


def _first_row(view: View) -> int:
    """Return the source's row at position 0, which is not row 0 after a `skip`."""
    return int(source_rows(view, span(0, 1))[0])


def _batches(
    read: Callable[[], Rows], offsets: Offsets, positions: Positions, sizes: Iterable[int]
) -> Iterator[Fields]:
    """Yield the windows at `positions`, in batches of `sizes`."""
    held, first, last = read(), 0, 0
    for start, stop in pairwise(accumulate(sizes, initial=0)):
        if stop > last:
            batches = _ROWS_AT_ONCE // (offsets.steps.size * (stop - start)) + 1
            first, last = start, start + batches * (stop - start)
            rows, is_pad = offsets.rows(positions[first:last])
            indices = held.indices(rows, offsets)
        batch = slice(start - first, stop - first)
        values = {
            name: taken(column, indices[batch, offsets.fields.get(name, 0)])
            for name, column in held.columns.items()
        }
        for name, own in offsets.fields.items():
            values[f"{name}_is_pad"] = is_pad[batch, own].copy()
        yield Fields(values)
