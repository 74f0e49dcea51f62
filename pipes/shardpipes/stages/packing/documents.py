"""Validates the documents that `pack` receives, and converts them to arrays.

A document is a sequence of tokens ("bare tokens"), or a dict of equally long sequences.
"""

import reprlib
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import length_hint
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes.errors import DataError

# The field that bare tokens go under.
TOKENS = "input_ids"

_SEQUENCES = (list, np.ndarray, torch.Tensor, Sequence)
_FIELDS_LOOKED_AT = 3


@dataclass(slots=True)
class Document:
    """A document as one array for each field. The arrays are equally long, and sliced together."""

    arrays: dict[Any, NDArray[Any]]
    size: int
    # The fields whose first label would be learned from the end of another document.
    targets: Sequence[Any] = ()

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> "Document":
        arrays = {name: array[span] for name, array in self.arrays.items()}
        kept = range(self.size)[span]
        return Document(arrays, len(kept), () if kept.start else self.targets)

    def head(self, size: int) -> "Document":
        """Return a copy of the first `size` tokens, which does not keep the rest in memory."""
        arrays = {name: array[:size].copy() for name, array in self.arrays.items()}
        return Document(arrays, size, self.targets)


def as_document(document: Any) -> Document:
    if not isinstance(document, Mapping):
        return Document({TOKENS: _array(None, document)}, len(document))
    arrays = {name: _array(name, values) for name, values in document.items()}
    if len(sizes := set(map(len, arrays.values()))) != 1:
        lengths = {name: len(array) for name, array in arrays.items()}
        raise DataError(
            f"pack needs a document's fields to be equally long, but their lengths are {lengths}"
        )
    return Document(arrays, sizes.pop())


def _array(name: Any, values: Any) -> NDArray[Any]:
    """One field as an array with an entry for each token. `name` is None for bare tokens."""
    if type(values) is list and values and type(values[0]) is int:
        # struct is four times as fast as NumPy here, and refuses anything but whole numbers.
        with suppress(struct.error, TypeError):
            return np.frombuffer(struct.Struct(f"{len(values)}q").pack(*values), np.int64)
    if name is None and getattr(values, "ndim", None) != 0:
        size_of(values)  # raises unless these are tokens
    try:
        array = np.frombuffer(values, np.uint8) if type(values) is bytes else np.asarray(values)
    except ValueError:  # lists of unequal lists
        array = np.empty(0, object)
    kind = array.dtype.kind
    # As in `_is_record`, only floats may be vectors.
    if (array.ndim == 1 and kind in "iub") or (array.ndim and kind == "f"):
        # NumPy would join these with signed numbers as floats.
        return array.astype(np.int64) if kind == "u" and array.itemsize == 8 else array
    what = "a document" if name is None else f"the field {name!r}"
    if array.ndim > 1 and kind in "iub":
        raise TypeError(
            f"pack needs one number for each token, but {what} has the shape {array.shape}. "
            "Tokenize one text at a time, without return_tensors=, and keep only flat fields."
        )
    raise TypeError(
        f"pack needs one number for each token, but {what} is {reprlib.repr(values)}. Keep only "
        "such fields, as in .map(lambda row: {'input_ids': row['input_ids']}), or repeat a "
        "number for each token."
    )


def size_of(document: Any) -> int:
    """The number of tokens in a `Document` or in bare tokens. Anything else is a TypeError."""
    if type(document) is Document:
        return document.size
    if isinstance(document, Mapping):
        raise TypeError("pack got a dict after bare tokens; give all documents the same form")
    if isinstance(document, str) or not isinstance(document, _SEQUENCES):
        raise TypeError(
            f"pack takes lists, arrays or tensors of tokens, not a {type(document).__name__}; "
            "map each document to its tokens first"
        )
    if isinstance(document, list | tuple) and _is_record(document):
        raise TypeError(
            f"pack takes one sequence of tokens for each document, but got a "
            f"{type(document).__name__} of {len(document)} fields: {reprlib.repr(document)}. "
            "Pick the tokens first, as in .map(lambda row: row[0]).pack(...), or put the fields "
            "in a dict. To pack vectors, give each document as one array or tensor."
        )
    return len(document)


def is_empty(document: Any) -> bool:
    """Whether a document, in any form that `pack` takes, has no tokens."""
    fields = document.values() if isinstance(document, Mapping) else [document]
    return all(length_hint(field, 1) == 0 for field in fields)


def _is_record(document: Sequence[Any]) -> bool:
    """Whether this is something like `(ids, labels)`, whose fields would pass for tokens."""
    for field in document[:_FIELDS_LOOKED_AT]:
        if type(field) is not int and (isinstance(field, list) or getattr(field, "shape", None)):
            # A list may also hold the frames of a recording, which are not whole numbers.
            return isinstance(document, tuple) or not _holds_floats(field)
    return False


def _holds_floats(field: Any) -> bool:
    return len(field) > 0 and np.asarray(field[0]).dtype.kind == "f"
