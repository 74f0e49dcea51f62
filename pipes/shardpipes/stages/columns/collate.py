"""The stage behind `.collate()`, and the built-in functions that collate a batch of rows.

If the rows of a batch have different keys, these functions raise rather than drop a field.
"""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import chain, islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate as torch_default_collate

from shardpipes import checks
from shardpipes.core.arrow import values_of
from shardpipes.core.block import Columnar
from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import walk
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, SourceTrait, Trait, Traits
from shardpipes.core.view import View
from shardpipes.errors import DataError, warn
from shardpipes.stages.columns.columnar import (
    flow_to,
    gathered_view,
    has_no_joins,
    referenced_cursor,
)
from shardpipes.stages.elementwise import Map
from shardpipes.torch_compat.torch_workers import default_collate

# The keys and indices that lead from a row to one of its fields.
Path = tuple[Any, ...]

_SCALARS = frozenset({int, float, bool, str, bytes, np.ndarray, torch.Tensor})
# The names of the Arrow types that are collated as lists.
_TEXTS = frozenset({"string", "large_string", "binary", "large_binary"})
# The dtype that `default_collate` gives the Python values of each Arrow number type.
_COLLATED_TYPES: dict[str, Any] = {
    "bool": np.bool_,
    **dict.fromkeys(("halffloat", "float", "double"), np.float64),
    **dict.fromkeys(("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"), np.int64),
}


@dataclass(frozen=True, eq=False)
class Collate(Map):
    """Implements `.collate()`: maps a collate function over batches.

    With the default function, it takes whole batches from an array or table source where it can,
    without making rows.
    """

    name = "collate"

    @classmethod
    def checked(cls, parent: Stage, fn: Any) -> "Collate":
        is_default = fn is None or fn is torch_default_collate
        return cls((parent,), collate_rows if is_default else checks.function("collate_fn", fn))

    def own_traits(self) -> Traits:
        traits: set[Trait] = {Behaviour.KEEPS_COUNT, Role.UNRECORDED}
        if self.is_default:
            traits.add(Behaviour.TAKES_COLUMNS)
        return traits

    @property
    def is_default(self) -> bool:
        return self.fn is collate_rows

    @cached_property
    def _gathers(self) -> bool:
        """Whether the batches can be read as columns, without making rows."""
        return self.is_default and flow_to(self.parent).gathers

    def open_view(self, run: Run) -> View:
        batches = self.parent.view(run)
        if not self.is_default or not batches.shortcuts.gathered or run.needs.plain:
            return batches.transformed(self.transform)
        if not (has_no_joins(self.parent) or self._gathers):
            return batches.transformed(self.transform)
        return gathered_view(
            batches, _collated if SourceTrait.HOLDS_ARROW in self.upstream else None
        )

    def open_cursor(self, run: Run, state: State) -> Cursor:
        if SourceTrait.HOLDS_ARROW in self.upstream and self._gathers and not run.needs.plain:
            return referenced_cursor(self.parent, run, state, _collated)
        if not (self.is_default and makes_packs(self)):
            return super().open_cursor(run, state)
        return self.parent.cursor(run, state).through(warn_of_token_lists).through(self.transform)


def _collated(block: Columnar) -> dict[str, Any]:
    """Collate a block of Arrow rows, with the same result as `default_collate` on the rows."""
    table = block.arrow()
    return dict(
        zip(
            table.column_names,
            map(_collated_column, table.column_names, table.columns),
            strict=True,
        )
    )


def _collated_column(name: str, column: Any) -> Any:
    type_name = "" if column.null_count else str(column.type)
    if type_name not in _COLLATED_TYPES:
        values = values_of(name, column)
        return (
            values
            if type_name in _TEXTS
            else collate_rows([{name: value} for value in values])[name]
        )
    return torch.from_numpy(column.to_numpy().astype(_COLLATED_TYPES[type_name]))


def makes_packs(stage: Stage) -> bool:
    """Whether `stage` or an earlier stage is a `pack`."""
    return any(earlier.effect is Effect.PACK for earlier in walk(stage))


def warn_of_token_lists(items: Iterator[Any], *, batched: bool = True) -> Iterator[Any]:
    """Yield `items`, and warn if the first holds token lists, which torch's collate transposes."""

    def checked(item: Any) -> Any:
        if _holds_token_list(item[0] if batched and isinstance(item, list) and item else item):
            warn(
                "the default collate turns packs that are lists into one tensor for each "
                "position. For one (batch, length) tensor, collate with sp.pad_collate, or pack "
                "arrays or tensors."
            )
        return item

    return chain(map(checked, islice(items, 1)), items)


def _holds_token_list(row: Any) -> bool:
    if isinstance(row, list) and row and isinstance(row[0], Number):
        return True
    fields = row.values() if isinstance(row, Mapping) else row
    return isinstance(row, Mapping | list | tuple) and any(map(_holds_token_list, fields))


def collate_rows(batch: Any) -> Any:
    """Collate as torch's `default_collate` does, but name the field in an error.

    It also refuses rows with different keys, where torch would use only the first row's keys.
    """
    if not isinstance(batch, list | tuple) or not batch:
        return default_collate(batch)
    try:
        _check_keys_inside(batch, ())
        return default_collate(batch)
    except DataError:
        raise
    except Exception:
        _blame_field(batch, (), default_collate, list | tuple)
        raise


def pad_collate(batch: Sequence[Any], padding_value: float = 0) -> Any:
    """As `default_collate`, but sequences of numbers are padded at the end to the longest.

    Tuples and dicts are records, whose fields are collated one by one. Lists of str stay lists.
    Arrays may differ in their first dimension, or in their last, as channels x frames do.

    Args:
        batch: A list of samples.
        padding_value: What fills up the shorter sequences.

    Examples:
        >>> sp.pad_collate([([1, 2, 3], 0), ([4], 1)])
        [tensor([[1, 2, 3],
                [4, 0, 0]]), tensor([0, 1])]
    """
    try:
        return _padded(padding_value, batch)
    except Exception:
        if len(batch):
            _blame_field(batch, (), partial(_padded, padding_value), tuple)
        raise


def rows_to_columns(names: Sequence[str] | None, rows: Sequence[Any]) -> dict[Any, list[Any]]:
    """Turn dicts, or rows whose fields are called `names`, into a dict of lists."""
    if rows and isinstance(rows[0], Mapping):
        _check_keys(rows, (), names)
        return {name: [row[name] for row in rows] for name in names or rows[0]}
    if names is None:
        raise ValueError("rows2columnar needs column_names for rows that are not dicts")
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def _padded(padding_value: float, batch: Sequence[Any]) -> Any:
    """Do the work of `pad_collate`, recursing into dicts and tuples."""
    first = batch[0]
    if isinstance(first, Mapping):
        _check_keys(batch, ())
        return {key: _padded(padding_value, [row[key] for row in batch]) for key in first}
    if isinstance(first, tuple):
        return [_padded(padding_value, column) for column in zip(*batch, strict=True)]
    if not isinstance(first, list) and not getattr(first, "ndim", 0):
        return default_collate(list(batch))
    element = next((row[0] for row in batch if len(row)), 0)
    while isinstance(element, list) and element:
        element = element[0]
    if not isinstance(element, Number | np.generic | np.ndarray | torch.Tensor):
        return list(batch)
    rows = [torch.as_tensor(row) for row in batch]
    # An empty list becomes a float tensor, so empty rows must not affect the dtype.
    dtypes = {row.dtype for row in rows if len(row)} or {torch.int64}
    dtype = reduce(torch.promote_types, dtypes)
    shapes = {row.shape for row in rows}
    if len({shape[1:] for shape in shapes}) == 1:
        return pad_sequence([row.to(dtype) for row in rows], True, padding_value)
    if len({shape[:-1] for shape in shapes}) > 1:
        raise ValueError(
            "rows may differ only in their first dimension or only in their last, but have the "
            f"shapes {reprlib.repr(sorted(map(tuple, shapes)))}"
        )
    frames_first = pad_sequence([row.to(dtype).movedim(-1, 0) for row in rows], True, padding_value)
    return frames_first.movedim(1, -1).contiguous()


def _check_keys(rows: Sequence[Any], path: Path, wanted: Sequence[Any] | None = None) -> None:
    """Raise unless all rows have the `wanted` keys, or else the same keys."""
    keys = set(wanted or rows[0])
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise _collate_error(
                path, f"row {number} has {reprlib.repr(row)} where row 0 has a dict"
            )
        if odd := keys - row.keys() if wanted else keys ^ row.keys():
            key = min(odd, key=repr)
            lacking = 0 if key in row else number
            raise _collate_error((*path, key), f"row {lacking} of the batch lacks that key")


def _check_keys_inside(rows: Sequence[Any], path: Path) -> None:
    """Raise if the rows' dicts, at any depth, have different numbers of keys.

    Comparing the numbers is enough, because collating fails anyway if a later row lacks a key.
    """
    first = rows[0]
    if isinstance(first, Mapping):
        if len(set(map(len, rows))) > 1:
            _check_keys(rows, path)
        fields: Any = first.items()
    else:
        fields = enumerate(first) if isinstance(first, list | tuple) else ()
    for key, value in fields:
        if type(value) not in _SCALARS and isinstance(value, Mapping | list | tuple):
            _check_keys_inside([row[key] for row in rows], (*path, key))


def _blame_field(
    rows: Sequence[Any], path: Path, collate: Callable[[Any], Any], records: Any
) -> None:
    """Raise a DataError that names the innermost field on which `collate` fails.

    The elements of a row count as its fields if the row is an instance of `records`.
    """
    first = rows[0]
    if isinstance(first, Mapping):
        _check_keys(rows, path)
        for key in first:
            _blame_field([row[key] for row in rows], (*path, key), collate, records)
    elif all(isinstance(row, records) and len(row) == len(first) for row in rows):
        for index, column in enumerate(zip(*rows, strict=True)):
            _blame_field(column, (*path, index), collate, records)
    try:
        collate(list(rows))
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        empty = next((number for number, row in enumerate(rows) if row is None), None)
        cause = str(error).rstrip(".") if empty is None else f"it is None in row {empty}"
        if empty is None and collate is default_collate and "size" in cause:
            cause += (
                " (sp.pad_collate pads sequences; pack's pad= fills short packs, and its "
                "drop_last=True leaves them out)"
            )
        raise _collate_error(path, cause) from error


def _collate_error(path: Path, cause: str) -> DataError:
    what = f"the field {''.join(f'[{key!r}]' for key in path)}" if path else "the batch"
    return DataError(
        f"can't collate {what}: {cause}. Make the rows alike in a map, or collate them with a "
        "function of your own."
    )
