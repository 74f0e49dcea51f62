"""A value for each row of a source, such as its length, that is known without decoding the row.

`batch_by`, `expand` and `windows` plan from such values, and so stay counted.
"""

import hashlib
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes.core.graph import expands_by_count, sources, walk
from shardpipes.core.recipes import Memo
from shardpipes.core.run import Run
from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import Effect
from shardpipes.core.view import View
from shardpipes.errors import DataError, PipeOrderError
from shardpipes.order.keys import Positions
from shardpipes.stages.joins import Join

# Values are converted this many at a time, so that only their compact form is ever held whole.
_AT_ONCE = 1 << 18
_REGROUPING = (Effect.EXPAND, Effect.PACK, Effect.GROUP)


class RowValues(Memo):
    """The values that a user gave as `argument`: a sequence in source order, or a field's name.

    They are read when first needed, and kept. A stage holds this object in a field, so that the
    planner's copies of the stage share it, and has the trait `Behaviour.PLANS_FROM_VALUES`.
    """

    def __init__(self, argument: str, given: Any, parent: Stage) -> None:
        self.argument = argument
        self.field = given if isinstance(given, str) else None
        self._given: Any = None if self.field is not None else _checked_sequence(argument, given)
        _check_rows_of_source(argument, parent)
        [self._source] = sources(parent)
        self._fingerprint: str | None = None

    def renewed(self, new: Mapping[Source, Source]) -> "RowValues":
        given = self._given if self.field is None else self.field
        return RowValues(self.argument, given, new.get(self._source, self._source))

    @property
    def size(self) -> int:
        """How many values there must be."""
        return self._source.view(Run()).length

    @cached_property
    def numbers(self) -> NDArray[Any]:
        """The values, which are finite and not negative, in the smallest type that is exact.

        That is an integer type if all are whole. Cast them before arithmetic; never change them.
        """
        given = self._given
        if isinstance(given, np.ndarray) and given.dtype == np.float64:
            types = [self._as_numbers(chunk, first).dtype for first, chunk in self._chunks()]
            if np.float64 in types:  # No smaller type is exact, so a copy would only take memory.
                return np.ascontiguousarray(given)
        numbers, needs_doubles = np.zeros(self.size, np.uint8), False
        for first, chunk in self._chunks():
            compact = self._as_numbers(chunk, first)
            needs_doubles |= compact.dtype == np.float64
            numbers = numbers.astype(np.result_type(numbers, compact), copy=False)
            numbers[first : first + compact.size] = compact
        # The type must not depend on where the chunks were cut.
        return _compact(numbers) if numbers.dtype == np.float64 and not needs_doubles else numbers

    @cached_property
    def run_edges(self) -> Positions:
        """The first row of each run of equal values, and then the number of rows."""
        edges, last, rows = list[Any](), None, 0
        for first, chunk in self._chunks():
            missing = np.array(list(map(_is_no_label, chunk))) if chunk.dtype == object else None
            bad = chunk != chunk if missing is None else missing
            self._refuse_in(chunk, first, bad, "is not a number or a name")
            starts = np.append(not first or chunk[0] != last, chunk[1:] != chunk[:-1])
            edges.append(np.flatnonzero(starts) + first)
            last, rows = chunk[-1], first + chunk.size
        return np.concatenate([*edges, [rows]]).astype(np.int64)

    def fingerprint(self, array: NDArray[Any]) -> str:
        """Return the text that states store of `array`, which is `numbers` or `run_edges`."""
        if self._fingerprint is None:
            stored = array.astype(array.dtype.newbyteorder("<"), copy=False)
            digest = hashlib.sha256(stored.data).hexdigest()[:16]
            self._fingerprint = f"{self.argument} #{digest}"
        return self._fingerprint

    def place(self, row: int) -> str:
        """Name a row of the source, for a message."""
        return self._source.row_place(row)

    def indices(self, view: View, positions: Positions) -> Positions:
        """Return which of `numbers` belongs to the item at each position of the input's `view`."""
        return source_rows(view, positions)

    def refuse(self, bad: NDArray[np.bool_], problem: str) -> None:
        """Raise for the first of `numbers` that is `bad`. `problem` follows the word "which"."""
        self._refuse_in(self.numbers, 0, bad, problem)

    def _refuse_in(self, chunk: NDArray[Any], first: int, bad: Any, problem: str) -> None:
        if bad.any():
            index = int(bad.argmax())
            value = reprlib.repr(chunk[index : index + 1].tolist()[0])
            name = self.argument if self.field is None else f"{self.argument}={self.field!r}"
            raise DataError(f"{name} has {value} for {self.place(first + index)}, which {problem}")

    def _chunks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield the values as arrays that are not empty, each with the number of its first row."""
        if self.field is not None:
            whole = self._source.field_chunks(self.field)
        else:
            self._check_length(len(self._given))
            whole = iter([self._given])
        first = 0
        for values in whole:
            for start in range(0, len(values), _AT_ONCE):
                yield first + start, _as_array(values[start : start + _AT_ONCE])
            first += len(values)

    def _check_length(self, given: int) -> None:
        if given != (rows := self.size):
            lacking = f", so {self.place(given)} has none" if given < rows else ""
            raise DataError(
                f"{self.argument} has {given} values, but {self._source.name} has {rows} samples"
                f"{lacking}. Give one for each sample of the whole source, in source order, even "
                "after a shuffle or a split."
            )

    def _as_numbers(self, chunk: NDArray[Any], first: int) -> NDArray[Any]:
        if chunk.dtype.kind not in "biuf":
            bad = np.array([not isinstance(value, Real | np.bool_) for value in chunk])
            self._refuse_in(chunk, first, bad | (chunk.dtype != object), "is not a number")
            chunk = chunk.astype(np.float64)
        self._refuse_in(chunk, first, ~np.isfinite(chunk), "is missing or not finite")
        self._refuse_in(chunk, first, chunk < 0, "is negative")
        self._refuse_in(chunk, first, chunk > np.float64(1 << 53), "is too large")
        return _compact(chunk)


def source_rows(view: View, positions: Positions) -> Positions:
    """Return the source's row at each position of `view`, the input of a stage with `RowValues`."""
    return view.identify(positions)[:, 0].astype(np.int64)


def _checked_sequence(argument: str, given: Any) -> Any:
    if isinstance(given, Sequence | torch.Tensor) and not isinstance(given, bytes):
        values: Any = given
    else:
        values = np.asarray(given) if hasattr(given, "__array__") else None
    if values is None or getattr(values, "ndim", 1) != 1:
        raise TypeError(
            f"{argument} must be the name of a field of the source's rows, or a list or 1-D array "
            f"with a value for each row, not {reprlib.repr(given)}"
        )
    return values


def _check_rows_of_source(argument: str, parent: Stage) -> None:
    """Raise unless each item of `parent` comes from one row, at a known position, of one source."""
    for stage in walk(parent):
        if not stage.parents and not stage.counted:
            problem = f"{stage.name} is not counted. Use a list, or give files counts= or index="
        elif isinstance(stage, Join):
            problem = f"{stage.name} joins several. Put this step on each input of {stage.name}"
        elif expands_by_count(stage):
            problem = f"{stage.name} makes new items. Go on with flatmap or max_token_bucketize"
        elif not stage.counted or stage.effect in _REGROUPING:
            problem = f"{stage.name} changes which items there are. Put this step before it"
        else:
            continue
        raise PipeOrderError(f"{argument} has a value for each row of one source, but {problem}.")


def _as_array(values: Any) -> NDArray[Any]:
    """Return a 1-D array. It holds objects unless all values are of NumPy's own types."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return np.asarray(values)
    if set(map(type, values)) <= {int, float}:
        return np.array(values)
    plain = (value.item() if getattr(value, "ndim", 1) == 0 else value for value in values)
    return np.fromiter(plain, object, len(values))


def _is_no_label(value: Any) -> bool:
    return value is None or hasattr(value, "__array__") or value != value


def _compact(numbers: NDArray[Any]) -> NDArray[Any]:
    """Return a copy in the smallest type that is exact, whatever type the numbers came in."""
    if numbers.dtype.kind != "f" or (numbers == np.floor(numbers)).all():
        most = int(numbers.max())
        return numbers.astype(np.min_scalar_type(most) if most < 1 << 32 else np.int64)
    single = numbers.astype(np.float32)
    return single if (single == numbers).all() else numbers.astype(np.float64)
