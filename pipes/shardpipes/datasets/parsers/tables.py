"""Parsers of comma- and tab-separated files."""

import csv
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardpipes.datasets.split import ParserInput
from shardpipes.formats import csv_reader

_TYPES: dict[str, Callable[[str], Any]] = {
    "str": str,
    "stripped": str.strip,
    "int": int,
    "float": float,
}


def _rows(lines: Iterable[str], **dialect: Any) -> Iterator[list[str]]:
    try:
        yield from filter(None, csv_reader.reader(lines, **dialect))
    except csv_reader.Error as error:
        raise csv.Error(error) from None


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
