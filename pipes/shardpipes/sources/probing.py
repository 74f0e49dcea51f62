"""Telling data in memory from other data by a sample of its content.

It calls no user's `__getitem__`, and its cost does not grow with the data. Saved states hold the
result, so it is part of the state format.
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

_ROWS = 64
_FIELDS = 16  # of a row, and values of an array's row
_DEPTH = 3
_CHARACTERS = 200
_PATH = re.compile(r"^(?:[/~.]|\w+:[/\\])|[/\\][^/\\<>]+\.\w{1,8}$")


class Probe:
    """Remembers each row or array as it first was, since a map may change it in place."""

    def __init__(self) -> None:
        self._first_seen: dict[int, tuple[Any, str]] = {}
        self._has_looked = False

    def before(self, read: F, *containers: Any) -> F:
        """`read`, made to let this probe look first."""

        def reading(*request: Any) -> Any:
            if not self._has_looked:
                self.of(*containers)
            return read(*request)

        return cast(F, reading)

    def of(self, *containers: Any) -> str:
        self._has_looked = True
        text = ascii([self._sample(container) for container in containers])
        return f"holding #{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (list(self._first_seen.values()),)

    def _sample(self, data: Any) -> Any:
        if isinstance(data, list | tuple):
            return list(map(self._row, _spread(data, _ROWS)))
        if isinstance(data, np.ndarray | torch.Tensor):
            return self._once(data, lambda: _values(data, _ROWS))
        if isinstance(data, Subset | ConcatDataset | TensorDataset):
            own = vars(data)  # a subclass need not have set any of these
            several = own.get("datasets", own.get("tensors"))
            inner = _spread(several, _ROWS) if isinstance(several, list | tuple) else ()
            return list(map(self._sample, (own.get("indices"), own.get("dataset"), *inner)))
        if huggingface.is_table(data):
            rows = partial(huggingface.stored_rows, data, _ROWS)
            return self._once(data, lambda: [_plain(row, _DEPTH) for row in rows()])
        return data if type(data) is range else None

    def _row(self, row: Any) -> str:
        if type(row) in (int, float, str):
            return ascii(_plain(row, 0))
        return self._once(row, lambda: _plain(row, _DEPTH))

    def _once(self, value: Any, look: Callable[[], Any]) -> str:
        if id(value) not in self._first_seen:
            self._first_seen[id(value)] = value, ascii(look())
        return self._first_seen[id(value)][1]


def _restored(seen: list[tuple[Any, str]]) -> Probe:
    probe = Probe()
    probe._first_seen = {id(row): (row, text) for row, text in seen}
    return probe


def names_in(data: Any) -> list[int | str]:
    """The numbers and file names among some of the items: all that format 1 looked at."""
    items = _spread(data, _ROWS) if isinstance(data, list | tuple | range) else ()
    return [
        item if isinstance(item, int) else ascii(_file_name(item))
        for item in items
        if isinstance(item, int | str | os.PathLike)
    ]


def _spread(items: Any, most: int) -> Any:
    kind: Any = next(kind for kind in (list, tuple, range) if isinstance(items, kind))
    return kind.__getitem__(items, slice(None, None, kind.__len__(items) // most + 1))


def _file_name(path: Any) -> str:
    """Folders are left out, since the same files may be mounted elsewhere."""
    return re.split(r"[/\\]", str(path))[-1][:_CHARACTERS]


def _plain(value: Any, depth: int) -> Any:
    """Some of what `value` holds, as it would print in any process. None where that is unknown."""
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
        return len(value), [_plain(one, depth - 1) for one in _spread(value, _FIELDS)]
    if depth and dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        value = {one.name: vars(value).get(one.name) for one in dataclasses.fields(value)}
    if depth and isinstance(value, dict):
        # Sorted, as the order of keys may come from a set, and so differ between processes.
        names = sorted(islice(filter(lambda key: isinstance(key, str), dict.keys(value)), 1024))
        return [(name, _plain(dict.get(value, name), depth - 1)) for name in names[: 4 * _FIELDS]]
    return None


def _values(array: Any, rows: int) -> Any:
    """The shape, and values from all over `rows` evenly spaced rows."""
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
        return shape or _plain(array.item(), 0)
    firsts = np.arange(0, shape[0], shape[0] // rows + 1).repeat(_FIELDS if shape[1:] else 1)
    others = (
        below(derive(axis), span(0, firsts.size), size) for axis, size in enumerate(shape[1:])
    )
    values = array[(firsts, *others)].tolist()
    numeric = isinstance(array, torch.Tensor) or array.dtype.kind in "biufc"
    return shape, values if numeric else [_plain(value, _DEPTH) for value in values]
