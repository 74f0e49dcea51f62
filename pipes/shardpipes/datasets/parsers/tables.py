"""Parsers of comma- and tab-separated files."""

import csv
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardpipes.datasets.split import ParserInput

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


def labelled_csv(inputs: ParserInput) -> Iterator[tuple[int, str]]:
    """Yield (label, text), where the text joins all columns after the first."""
    return ((int(label), " ".join(texts)) for label, *texts in _rows(inputs.lines()))


def table(inputs: ParserInput) -> Iterator[tuple[Any, ...]]:
    """Yield the columns of each row that the catalogue's `Table` selects, converted."""
    entry = inputs.split.entry
    layout = (inputs.split.name == "test" and entry.test_table) or entry.table
    assert layout is not None
    types = _TYPES | {
        "class": {name: label for label, name in enumerate(entry.classes)}.__getitem__
    }
    fields = [
        (types[type_name], column)
        for type_name, column in zip(layout.types, layout.columns, strict=True)
    ]
    quoting = csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE
    rows = _rows(inputs.lines(), delimiter="\t", quoting=quoting)
    if layout.header:
        next(rows, None)
    for row in rows:
        if row[0] != layout.no_label:
            yield tuple(convert(row[column]) for convert, column in fields)
