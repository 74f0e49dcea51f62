"""Parsing records that are one JSON value each."""

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import msgspec

from shardpipes.formats.base import Record, Reject
from shardpipes.formats.text import not_utf8

# Turns a syntax error into the format's own message.
Explain: TypeAlias = Callable[[json.JSONDecodeError], str]


def json_values(records: Iterator[Record], reject: Reject, explain: Explain) -> Iterator[Any]:
    """Yield the value of each record, using msgspec, and Python's json where that fails."""
    decode = msgspec.json.Decoder().decode
    for record in records:
        try:
            item = decode(record)
        except (ValueError, RecursionError, msgspec.DecodeError):
            item = _parse_leniently(record, reject, explain)
        yield item


def _parse_leniently(record: Record, reject: Reject, explain: Explain) -> Any:
    """Parse with Python's json, which also writes and reads NaN, Infinity and lone surrogates."""
    try:
        return json.loads(str(record, "utf-8-sig"))
    except UnicodeDecodeError as error:
        cause = not_utf8(error)
    except json.JSONDecodeError as error:
        cause = explain(error)
    except (ValueError, RecursionError) as error:
        cause = f"JSON that Python can't hold: {error}"
    return reject(cause)
