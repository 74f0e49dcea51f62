"""Builds the rows of `pack` from documents, with their dtypes, padding and positions."""

import reprlib
from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from shardpipes.errors import DataError, warn
from shardpipes.stages.packing.documents import TOKENS, Document, as_document

Pad: TypeAlias = float | Mapping[Any, float] | None

_IGNORED = -100  # the default `ignore_index` of torch's losses
_POSITIONS = "position_ids"


def checked_pad(pad: Any) -> Pad:
    values = pad.values() if isinstance(pad, Mapping) else () if pad is None else [pad]
    if isinstance(pad, bool) or not all(isinstance(value, Real) for value in values):
        raise TypeError(
            "pad must be the number to pad with, or a dict of them by field, not "
            + reprlib.repr(pad)
        )
    return dict(pad) if isinstance(pad, Mapping) else pad


class RowBuilder:
    """Builds the rows of one pass, and checks that all documents have the same fields."""

    def __init__(self, length: int, pad: Pad, positions: bool) -> None:
        self._length, self._pad, self._positions = length, pad, positions
        self._bare = True  # whether the documents are sequences of tokens, rather than dicts
        self._names: set[Any] = set()
        self._pads: dict[Any, float] = {}

    def document(self, item: Any) -> Document:
        """Convert an item to a `Document`, and check that it has the form of the first."""
        document, bare = as_document(item), not isinstance(item, Mapping)
        if not self._names:
            self._bare, self._names = bare, set(document.arrays)
            self._check_positions()
        elif bare != self._bare or document.arrays.keys() != self._names:
            raise DataError(
                f"pack got {_form(bare, document.arrays)} after {_form(self._bare, self._names)}; "
                "give all documents the same form"
            )
        # Check `pad` at once. The first row that needs padding may be the last of the epoch.
        if not self._pads and self._pad is not None and document.size:
            self._pads = _pads(self._pad, document.arrays)
        return document

    def _check_positions(self) -> None:
        if self._positions and _POSITIONS in self._names:
            raise DataError(
                f"the documents have {_POSITIONS!r}, which positions=True would replace; leave "
                "out one of the two"
            )
        if self._positions and "attention_mask" in self._names:
            warn(
                "a transformers model that is given an attention_mask ignores where position_ids "
                "restart, so packed documents attend to each other. Leave that field out, as with "
                "the tokenizer's return_attention_mask=False, or rename it."
            )

    def joined(self, parts: list[Document]) -> Any:
        """Concatenate slices of documents into a row, and add its padding and positions."""
        sizes = [part.size for part in parts]
        if padding := self._length - sum(sizes) if self._pads else 0:
            sizes.append(padding)
        row = {name: self._column(name, parts, padding) for name in parts[0].arrays}
        if self._positions:
            starts = np.cumsum([0, *sizes], dtype=np.int64)
            row[_POSITIONS] = np.arange(starts[-1], dtype=np.int64) - starts[:-1].repeat(sizes)
        return row[TOKENS] if self._bare and not self._positions else row

    def _column(self, name: Any, parts: list[Document], padding: int) -> NDArray[Any]:
        column = np.concatenate([part.arrays[name] for part in parts])
        if column.dtype.kind != "f":
            column = column.astype(np.int64, copy=False)
        if not padding:
            return column
        filler = np.full((padding, *column.shape[1:]), self._pads[name], column.dtype)
        return np.concatenate([column, filler])


def _form(bare: bool, names: Any) -> str:
    """Describe the form of a document, for an error message."""
    return "bare tokens" if bare else f"a dict of {sorted(names, key=repr)}"


def _pads(pad: float | Mapping[Any, float], arrays: dict[Any, NDArray[Any]]) -> dict[Any, float]:
    """The padding value of each field, from the user's `pad` and the defaults."""
    pads = {name: value for name in arrays if (value := _default_pad(str(name))) is not None}
    others = [name for name in arrays if name not in pads]
    if isinstance(pad, Mapping):
        if strays := [name for name in pad if name not in arrays]:
            raise DataError(f"pad names {strays[0]!r}, but the fields are {list(arrays)}")
        if missing := [name for name in others if name not in pad]:
            raise DataError(f"pad has no value for the field {missing[0]!r}; add one")
        pads |= pad
    else:
        if len(others) > 1 and pad != 0:
            warn(
                f"pad={pad} fills all of the fields {others}. Give a value for each, as in "
                f"pad={dict.fromkeys(others, 0) | {others[0]: pad}}"
            )
        pads |= dict.fromkeys(others, pad)
    for name, value in pads.items():
        if arrays[name].dtype.kind != "f" and not float(value).is_integer():
            raise DataError(f"{name!r} holds whole numbers, so it can't be padded with {value}")
    return pads


def _default_pad(name: str) -> float | None:
    """The padding of a field of labels or masks, or None for any other field.

    If these were padded with the padding token, a model would learn or attend to the padding.
    """
    if name.endswith("labels"):
        return _IGNORED
    return 0 if name.endswith(("mask", "masks", "token_type_ids")) else None


def cu_seqlens(position_ids: torch.Tensor | ArrayLike) -> torch.Tensor:
    """Where each document starts in the flattened batch, and then the number of tokens.

    This is the int32 tensor that variable-length attention takes, on the device of
    `position_ids`. A row's start begins a document, and a row's padding counts as one.

    Args:
        position_ids: Of shape `(batch, length)` or `(length,)`, as from `pack(positions=True)`.

    Examples:
        >>> sp.cu_seqlens([[0, 1, 2, 0], [0, 1, 0, 1]])
        tensor([0, 3, 4, 6, 8], dtype=torch.int32)
    """
    if isinstance(position_ids, Mapping):
        raise TypeError(f"cu_seqlens takes batch[{_POSITIONS!r}], not the whole batch")
    ids = torch.as_tensor(position_ids)
    if ids.ndim not in (1, 2) or (ids.is_floating_point() and ids.numel()):
        raise ValueError(
            "position_ids must be whole numbers of shape (batch, length) or (length,), not "
            f"{ids.dtype} of shape {tuple(ids.shape)}"
        )
    begins = torch.ones_like(ids, dtype=torch.bool)
    begins[..., 1:] = ids.long().diff() != 1
    return torch.cat([begins.flatten(), begins.new_ones(1)]).nonzero().flatten().int()
