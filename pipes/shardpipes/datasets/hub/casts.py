"""Giving rows the types of their features, as `datasets` does when it writes its tables.

A value that can't be converted stays as it is stored, except for an unknown name of a class.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any, TypeAlias

import msgspec
import numpy as np

from shardpipes import checks
from shardpipes.core.arrow import arrow_module
from shardpipes.datasets.hub.features import MEDIA, Features, item_of, kind_of
from shardpipes.errors import DataError
from shardpipes.formats.base import Reject

_Convert: TypeAlias = Callable[[Any], Any]
# The Python types that need no conversion, and the function for a value of any other.
_Rule: TypeAlias = tuple[frozenset[type], _Convert]

_NONE = frozenset([type(None)])
_NARROW = {"float32": np.float32, "float": np.float32, "float16": np.float16}
_NATIVE = {"int": int, "uint": int, "bool": bool, "string": str, "binary": bytes}


@dataclass(frozen=True)
class Cast:
    """A function that gives a row every column of some features, in their order and types."""

    features: str  # as JSON, since the rules made from them can't be pickled

    @classmethod
    def of(cls, features: Features) -> "Cast":
        return cls(json.dumps(features))

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        cast: dict[str, Any] = _row_function(self.features)(row)
        return cast

    def each(self, rows: Iterator[Any], reject: Reject) -> Iterator[Any]:
        """Cast the rows that a format has parsed."""
        convert = _row_function(self.features)
        for row in rows:
            try:
                yield convert(row)
            except DataError as error:
                yield reject(str(error))


@lru_cache(maxsize=64)
def _row_function(features: str) -> _Convert:
    return _struct(json.loads(features))


def _rule(name: str, feature: Any) -> _Rule:
    """Return the rule for the field `name`. A `feature` of None stands for any type."""
    kind = None if feature is None else kind_of(feature)
    if kind == "Value":
        return _value(feature["dtype"])
    if kind == "List":
        return _NONE, partial(_list, *_rule(name, item_of(feature)))
    if kind == "Struct":
        return _NONE, _struct(feature)
    if kind == "ClassLabel":
        labels = {text: label for label, text in enumerate(feature["names"])}
        return _NONE | {int}, partial(_label, name, labels)
    return _NONE, _media if kind in MEDIA else _json if kind == "Json" else _unchanged


def _struct(features: Features) -> _Convert:
    rules = [(name, *_rule(name, feature)) for name, feature in features.items()]
    missing = dict.fromkeys(features)

    def convert(fields: Any) -> Any:
        if type(fields) is not dict:
            return fields
        fields = missing | fields
        for name, fitting, convert_field in rules:
            if type(value := fields[name]) not in fitting:
                fields[name] = convert_field(value)
        return fields

    return convert


def _list(fitting: frozenset[type], convert: _Convert, items: Any) -> Any:
    if isinstance(items, np.ndarray):
        return items.tolist()
    if type(items) is not list or fitting.issuperset(map(type, items)):
        return items
    return [item if type(item) in fitting else convert(item) for item in items]


def _value(dtype: str) -> _Rule:
    if dtype in ("float64", "double"):
        return _NONE | {float}, partial(_leniently, float)
    if dtype in _NARROW:
        return _NONE, partial(_leniently, partial(_rounded, _NARROW[dtype]))
    if dtype.startswith("timestamp") and "tz=" not in dtype:
        return _NONE | {datetime}, partial(_time, dtype)
    native = _NATIVE.get(dtype.removeprefix("large_").removesuffix("_view").rstrip("0123456789"))
    if native is str:
        return _NONE | {str}, _text
    return _NONE | {native} if native else _NONE, partial(_by_arrow, dtype)


def _rounded(narrow: Any, value: Any) -> float:
    return float(narrow(float(value)))


def _leniently(convert: _Convert, value: Any) -> Any:
    try:
        return convert(value)
    except (ValueError, TypeError, OverflowError):
        return value


def _time(dtype: str, value: Any) -> Any:
    try:
        time = datetime.fromisoformat(value)
    except (ValueError, TypeError):
        return _by_arrow(dtype, value)
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time


def _text(value: Any) -> Any:
    if type(value) in (int, bool, dict):
        return _leniently(lambda value: msgspec.json.encode(value).decode(), value)
    return _by_arrow("string", value)


def _by_arrow(dtype: str, value: Any) -> Any:
    arrow = arrow_module()
    with suppress(arrow.ArrowException, OverflowError):
        return arrow.scalar(value).cast(_arrow_type(dtype)).as_py()
    return value


@lru_cache
def _arrow_type(dtype: str) -> Any:
    with suppress(ValueError):
        return arrow_module().type_for_alias(dtype)
    return checks.optional_module("datasets", "hub").Value(dtype).pa_type


def _label(column: str, labels: dict[str, int], value: Any) -> Any:
    if not isinstance(value, str):
        return _by_arrow("int64", value)
    if (label := labels.get(value, labels.get(value.strip()))) is not None:
        return label
    with suppress(ValueError):
        if -1 <= (label := int(value)) < len(labels):
            return label
    raise DataError(f"{column!r} is {value!r:.80}, which is not one of {list(labels)!s:.300}")


def _media(value: Any) -> Any:
    if isinstance(value, dict):
        return {"bytes": None, "path": None} | value
    is_path = isinstance(value, str)
    return {"bytes": None if is_path else value, "path": value if is_path else None}


def _json(value: Any) -> Any:
    return _leniently(json.loads, value) if isinstance(value, str) else value


def _unchanged(value: Any) -> Any:
    return value
