"""Builds the rows of `pack` from documents, with their dtypes, padding and positions."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from shardpipes.errors import DataError
from shardpipes.stages.packing.documents import TOKENS, Document, as_document
from shardpipes.stages.padding import IGNORED, Pad, Padding, PaddingError, is_labels, token_fields

_POSITIONS = "position_ids"
_MASK = "attention_mask"
_INT64 = np.dtype(np.int64)


class RowBuilder:
    """Builds the rows of one pass, and checks that all documents have the same fields."""

    def __init__(self, length: int, pad: Pad, positions: bool) -> None:
        self._length, self._pad, self._positions = length, pad, positions
        self._bare = True  # whether the documents are sequences of tokens, rather than dicts
        self._names: set[Any] = set()
        self._paddings: dict[Any, Padding] = {}
        self._tokens: Any = None  # the name of the field that the labels are compared with
        # With positions, the value in each field of labels that the loss ignores.
        self._ignored: dict[Any, float] = {}

    def document(self, item: Any) -> Document:
        """Convert an item to a `Document`, and check that it has the form of the first."""
        document, bare = as_document(item), not isinstance(item, Mapping)
        if not self._names:
            self._bare, self._names = bare, set(document.arrays)
            if self._positions:
                self._prepare_positions(list(document.arrays))
        elif bare != self._bare or document.arrays.keys() != self._names:
            raise DataError(
                f"pack got {_form(bare, document.arrays)} after {_form(self._bare, self._names)}; "
                "give all documents the same form"
            )
        # Check `pad` at once. The first row that needs padding may be the last of the epoch.
        if not self._paddings and self._pad is not None and document.size:
            self._check_pad(document)
        if self._positions and not bare:
            _drop_mask(document)
            document.targets = [name for name in self._ignored if self._predicts(document, name)]
        return document

    def only_field(self, items: Iterator[Any]) -> Iterator[NDArray[Any]]:
        """Like `document` for each item, but yield just the array of a document's only field.

        It is for rows without positions. Arrays are sliced much faster than a `Document`.
        """
        name, is_checked = None, False
        for item in items:
            array = item.get(name) if is_checked and type(item) is dict and len(item) == 1 else None
            if not (type(array) is np.ndarray and array.dtype is _INT64 and array.ndim == 1):
                [(name, array)] = self.document(item).arrays.items()
                is_checked = not self._bare and (self._pad is None or bool(self._paddings))
            yield array

    def joined_arrays(self, parts: list[NDArray[Any]]) -> Any:
        """Like `joined`, for slices of the arrays from `only_field`."""
        [name], column = self._names, np.concatenate(parts)
        if len(column) < self._length or column.dtype is not _INT64:
            return self.joined([Document({name: column}, len(column))])
        return column if self._bare else {name: column}

    def _prepare_positions(self, names: list[Any]) -> None:
        if _POSITIONS in names:
            raise DataError(
                f"the documents have {_POSITIONS!r}, which positions=True would replace; leave "
                "out one of the two"
            )
        others = [name for name in names if not is_labels(name) and name != _MASK]
        self._tokens = (
            TOKENS if TOKENS in names else next(iter(token_fields(names) or others), None)
        )
        named = self._pad if isinstance(self._pad, Mapping) else {}
        self._ignored = {name: named.get(name, IGNORED) for name in names if is_labels(name)}

    def _check_pad(self, document: Document) -> None:
        fields = {name: [array] for name, array in document.arrays.items()}
        try:
            self._paddings = Padding("pad", self._pad).by_field(fields, packed=True)
        except PaddingError as error:
            raise DataError(str(error)) from None
        for name, array in document.arrays.items():
            self._filler(name, _widened(array))

    def _filler(self, name: Any, column: NDArray[Any]) -> Any:
        try:
            return self._paddings[name].filler(column)
        except PaddingError as error:
            raise DataError(f"pack can't pad {name!r}: {error}.") from None

    def _predicts(self, document: Document, name: Any) -> bool:
        """Whether a model would learn the first of these labels from the tokens before it.

        That is so for a copy of the tokens. It is also assumed for "labels", which a language
        model shifts, unless they are shifted already.
        """
        labels, tokens = document.arrays[name], document.arrays.get(self._tokens)
        if labels.dtype.kind == "f" or not len(labels) or labels[0] == self._ignored[name]:
            return False
        if tokens is None or tokens.ndim > 1:
            return bool(name == "labels")
        ignored = labels == self._ignored[name]
        if np.count_nonzero(ignored | (labels == tokens)) == len(labels):  # faster than `all`
            return True
        same = labels[:-1] == tokens[1:]
        return name == "labels" and not (same.any() and (same | ignored[:-1]).all())

    def joined(self, parts: list[Document]) -> Any:
        """Concatenate slices of documents into a row, and add its padding and positions."""
        sizes = [part.size for part in parts]
        if padding := self._length - sum(sizes) if self._paddings else 0:
            sizes.append(padding)
        row = {name: self._column(name, parts, padding) for name in parts[0].arrays}
        if self._positions:
            starts = np.cumsum([0, *sizes], dtype=np.int64)
            row[_POSITIONS] = np.arange(starts[-1], dtype=np.int64) - starts[:-1].repeat(sizes)
            for part, start in zip(parts, starts.tolist(), strict=False):
                for name in part.targets:
                    row[name][start] = self._ignored[name]
        return row[TOKENS] if self._bare and not self._positions else row

    def _column(self, name: Any, parts: list[Document], padding: int) -> NDArray[Any]:
        column = _widened(np.concatenate([part.arrays[name] for part in parts]))
        if not padding:
            return column
        filler = np.full((padding, *column.shape[1:]), self._filler(name, column))
        return np.concatenate([column, filler])


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.dtype.kind == "f" else array.astype(np.int64, copy=False)


def _form(bare: bool, names: Any) -> str:
    """Describe the form of a document, for an error message."""
    return "bare tokens" if bare else f"a dict of {sorted(names, key=repr)}"


def _drop_mask(document: Document) -> None:
    """Remove a tokenizer's mask. A transformers model that gets one ignores the positions."""
    mask = document.arrays.pop(_MASK, None)
    if mask is not None and np.count_nonzero(mask != 1):
        raise DataError(
            f"a document's {_MASK!r} is not all ones. With positions=True rows have no such mask, "
            "since a model that gets one lets packed documents attend to each other. Tokenize "
            "with padding=False, or rename the field if your own model reads it."
        )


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
