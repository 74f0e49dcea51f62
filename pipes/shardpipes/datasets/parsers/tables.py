"""Comma- and tab-separated files."""

import csv
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardpipes.datasets.split import Reading

_TYPES: dict[str, Callable[[str], Any]] = {
    "str": str,
    "stripped": str.strip,
    "int": int,
    "float": float,
}


def _rows(lines: Iterable[str], **dialect: Any) -> Iterator[list[str]]:
    # The limit is global, and some articles are longer than its default.
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield from filter(None, csv.reader(lines, **dialect))
    finally:
        csv.field_size_limit(limit)


def labelled_csv(reading: Reading) -> Iterator[tuple[int, str]]:
    return ((int(label), " ".join(texts)) for label, *texts in _rows(reading.lines()))


def table(reading: Reading) -> Iterator[tuple[Any, ...]]:
    entry = reading.split.entry
    layout = (reading.split.name == "test" and entry.test_table) or entry.table
    assert layout is not None
    types = _TYPES | {
        "class": {name: label for label, name in enumerate(entry.classes)}.__getitem__
    }
    fields = [(types[kind], at) for kind, at in zip(layout.types, layout.columns, strict=True)]
    quoting = csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE
    rows = _rows(reading.lines(), delimiter="\t", quoting=quoting)
    if layout.header:
        next(rows, None)
    for row in rows:
        if row[0] != layout.no_label:
            yield tuple(convert(row[at]) for convert, at in fields)
