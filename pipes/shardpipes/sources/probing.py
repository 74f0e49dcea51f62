"""Fingerprinting data in memory by a sample of its content.

This calls no user's `__getitem__`, and its cost does not grow with the data. Checkpoints store the
result, so it must never change.
"""

import dataclasses
import datetime
import hashlib
import os
import re
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from shardpipes.order.keys import below, derive, span
from shardpipes.sources import huggingface

F = TypeVar("F", bound=Callable[..., Any])

# Limits on the sample.
_ROWS = 64
_FIELDS = 16  # fields of a row, or values of an array's row
_DEPTH = 3  # levels of nesting
_CHARACTERS = 200  # of a string
_PATH = re.compile(r"^(?:[/~.]|\w+:[/\\])|[/\\][^/\\<>]+\.\w{1,8}$")


class Probe:
    """Hashes a sample of a source's data.

    It remembers each sampled row or array as it first was, since a map may change it in place.
    """

    def __init__(self) -> None:
        self._first_seen: dict[int, tuple[Any, str]] = {}
        self._has_sampled = False

    def before(self, read: F, *containers: Any) -> F:
        """Wrap `read` so that `containers` are sampled before the first row is read."""

        def reading(*request: Any) -> Any:
            if not self._has_sampled:
                self.of(*containers)
            return read(*request)

        return cast(F, reading)

    def of(self, *containers: Any) -> str:
        """Return the text that goes into the fingerprint: a hash of a sample of `containers`."""
        self._has_sampled = True
        text = ascii([self._sample(container) for container in containers])
        return f"holding #{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (list(self._first_seen.values()),)

    def _sample(self, data: Any) -> Any:
        if isinstance(data, list | tuple):
            return list(map(self._row, evenly_spaced(data, _ROWS)))
        if isinstance(data, np.ndarray | torch.Tensor):
            return self._once(data, lambda: _values(data, _ROWS))
        if isinstance(data, Subset | ConcatDataset | TensorDataset):
            attributes = vars(data)  # a subclass need not have set any of these
            members = attributes.get("datasets", attributes.get("tensors"))
            inner = evenly_spaced(members, _ROWS) if isinstance(members, list | tuple) else ()
            return list(
                map(self._sample, (attributes.get("indices"), attributes.get("dataset"), *inner))
            )
        if huggingface.is_table(data):
            rows = partial(huggingface.stored_rows, data, _ROWS)
            return self._once(data, lambda: [_summary(row, _DEPTH) for row in rows()])
        return data if type(data) is range else None

    def _row(self, row: Any) -> str:
        if type(row) in (int, float, str):
            return ascii(_summary(row, 0))
        return self._once(row, lambda: _summary(row, _DEPTH))

    def _once(self, value: Any, summarise: Callable[[], Any]) -> str:
        """Return the text of `summarise()`, as it was when `value` was first seen."""
        if id(value) not in self._first_seen:
            self._first_seen[id(value)] = value, ascii(summarise())
        return self._first_seen[id(value)][1]


def _restored(seen: list[tuple[Any, str]]) -> Probe:
    probe = Probe()
    probe._first_seen = {id(row): (row, text) for row, text in seen}
    return probe


def names_in(data: Any) -> list[int | str]:
    """Return the numbers and file names in a sample of the items. Format 1 hashed only these."""
    items = evenly_spaced(data, _ROWS) if isinstance(data, list | tuple | range) else ()
    if isinstance(items, range):
        return list(items)
    return [
        item if isinstance(item, int) else ascii(_file_name(item))
        for item in items
        if isinstance(item, int | str | os.PathLike)
    ]


def evenly_spaced(items: Any, most: int) -> Any:
    """Return up to `most` evenly spaced items, without calling the methods of a subclass."""
    base: Any = next(base for base in (list, tuple, range) if isinstance(items, base))
    return base.__getitem__(items, slice(None, None, base.__len__(items) // most + 1))


def _file_name(path: Any) -> str:
    """Return a path without its folders, since the same files may be mounted elsewhere."""
    return re.split(r"[/\\]", str(path))[-1][:_CHARACTERS]


def _summary(value: Any, depth: int) -> Any:
    """Return a sample of `value` that prints alike in every process. Unknown types give None."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (bool, int, float, complex):
        return value
    if isinstance(value, str | os.PathLike):
        text = str(value)
        is_prose = re.search(r"[\s<]", text[:_CHARACTERS]) and not _PATH.search(text[-_CHARACTERS:])
        return text[:_CHARACTERS] if is_prose and isinstance(value, str) else _file_name(text)
    if isinstance(value, datetime.date | datetime.timedelta):
        return str(value)
    if isinstance(value, bytes):
        return len(value), value[:: len(value) // _CHARACTERS + 1]
    if isinstance(value, np.ndarray | torch.Tensor):
        return _values(value, 4)
    if depth and isinstance(value, list | tuple):
        return len(value), [_summary(item, depth - 1) for item in evenly_spaced(value, _FIELDS)]
    if depth and dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        value = {field.name: vars(value).get(field.name) for field in dataclasses.fields(value)}
    if depth and isinstance(value, dict):
        # Sorted, as the order of keys may come from a set, and so differ between processes.
        names = sorted(islice(filter(lambda key: isinstance(key, str), dict.keys(value)), 1024))
        return [(name, _summary(dict.get(value, name), depth - 1)) for name in names[: 4 * _FIELDS]]
    return None


def _values(array: Any, rows: int) -> Any:
    """Return an array's shape, and values from all over up to `rows` evenly spaced rows."""
    if isinstance(array, torch.Tensor):
        if (
            array.layout is not torch.strided
            or array.is_meta
            or array.is_nested
            or array.is_quantized
        ):
            return None
        array = array.as_subclass(torch.Tensor)
    else:
        array = np.asarray(array)
    shape = tuple(array.shape)
    if not shape or 0 in shape:
        return shape or _summary(array.item(), 0)
    firsts = np.arange(0, shape[0], shape[0] // rows + 1).repeat(_FIELDS if shape[1:] else 1)
    others = (
        below(derive(axis), span(0, firsts.size), size) for axis, size in enumerate(shape[1:])
    )
    values = array[(firsts, *others)].tolist()
    numeric = isinstance(array, torch.Tensor) or array.dtype.kind in "biufc"
    return shape, values if numeric else [_summary(value, _DEPTH) for value in values]
