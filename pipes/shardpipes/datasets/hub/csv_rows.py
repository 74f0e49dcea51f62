"""CSV files as `datasets` reads them, which is by the rules and with the options of pandas."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from shardpipes.datasets.hub.casts import Cast
from shardpipes.datasets.hub.features import Features
from shardpipes.formats import csv_reader
from shardpipes.formats.base import MAX_RECORD_BYTES, Read, Record, Reject
from shardpipes.formats.csv import Csv
from shardpipes.formats.csv_layout import Layout
from shardpipes.formats.text import not_utf8

OPTIONS = (
    *("sep", "delimiter", "header", "names", "column_names", "usecols", "skiprows", "quoting"),
    *("na_values", "keep_default_na", "na_filter", "true_values", "false_values"),
    *("skipinitialspace", "decimal", "thousands", "encoding", "encoding_errors"),
)
_MISSING = (
    *("", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None"),
    *("NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
INDEX = "__index_level_0__"  # the first column, if the header names all but that one


@dataclass(frozen=True)
class CsvRows(Csv):
    """CSV files with typed columns. Unlike `read_csv`, it guesses nothing from the first lines."""

    card: dict[str, Any] = field(kw_only=True, hash=False)  # the options in the data set's card
    dtypes: dict[str, str] = field(kw_only=True, hash=False)  # such as "int64", by column
    cast: Cast = field(kw_only=True)

    reader = "load"

    @classmethod
    def of(cls, card: dict[str, Any], features: Features) -> "CsvRows":
        """Return the format for these options. Raise `ValueError` for one that it lacks."""
        header = card.get("header", None if card.get("names") else 0)
        if not isinstance(header, int | None) or not isinstance(card.get("skiprows", 0), int):
            raise ValueError("header and skiprows must be single numbers")
        return cls(
            MAX_RECORD_BYTES,
            card.get("encoding", "utf-8"),
            header=header is not None,
            delimiter=card.get("sep", ",").replace("\\t", "\t"),
            quoting=card.get("quoting") != csv.QUOTE_NONE,
            skip_lines=card.get("skiprows", 0),
            errors=card.get("encoding_errors") or "strict",
            card=card,
            dtypes={name: str(one["dtype"]) for name, one in features.items() if "dtype" in one},
            cast=Cast.of(features),
        )

    def options(self) -> dict[str, Any]:
        deciding = {
            "header_row": self.card.get("header") or None,
            "skipinitialspace": self.card.get("skipinitialspace"),
        }
        return {"format": "csv"} | super().options() | deciding

    def filler(self, layout: Layout) -> bytes | None:  # type: ignore[override]
        # While the top is read, there are no names yet, and `skiprows` counts blank lines too.
        return None if layout.names is None else b" \t".replace(layout.delimiter.encode(), b"")

    def layout(self, read: Read, name: str) -> Layout:
        assert self.delimiter is not None
        layout = Layout(self.delimiter, 0, spaced=bool(self.card.get("skipinitialspace")))
        lines = (
            (chunk.offset + start, chunk.offset + end, chunk.data[start:end])
            for chunk in self.scan(read, 0, layout)
            for start, end in zip(chunk.starts.tolist(), chunk.ends.tolist(), strict=True)
        )
        filler = self.filler(layout._replace(names=()))
        rows = (line for line in islice(lines, self.skip_lines, None) if line[2].strip(filler))
        top = next(islice(rows, self.card.get("header") or 0, None), None)
        if top is None:
            return layout._replace(start=1 << 62, names=())
        start, end, record = top
        cells = self._cells(record.decode(errors="replace"), layout)
        names = list(map(str, self.card.get("names") or ()))
        names = names or (_distinct(cells) if self.header else list(map(str, range(len(cells)))))
        if self.header and (first := next(rows, None)):
            cells = self._cells(first[2].decode(errors="replace"), layout)
        if len(cells) == len(names) + 1 and (cells[-1] or INDEX in self.dtypes):
            names.insert(0, INDEX)
        make_row = _RowMaker(self.card, self.dtypes, names)
        return layout._replace(
            start=end if self.header else start, names=tuple(names), make_row=make_row
        )

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Layout], reject: Reject
    ) -> Iterator[Any]:
        return self.cast.each(self._rows(records, layouts, reject), reject)

    def _rows(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        for record, layout in zip(records, layouts, strict=False):
            try:
                row = layout.make_row(self._cells(str(record, "utf-8"), layout))
            except UnicodeDecodeError as error:
                row = reject(not_utf8(error))
            except ValueError as error:
                row = reject(str(error))
            yield row

    def _cells(self, text: str, layout: Layout) -> list[str]:
        if not layout.spaced and (not self.quoting or '"' not in text):
            return text.split(layout.delimiter)
        rows = csv_reader.reader(
            (text,),
            delimiter=layout.delimiter,
            skipinitialspace=layout.spaced,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
        )
        return next(rows)


class _RowMaker:
    """A function that turns the cells of one file's rows into dicts of numbers, bools and texts."""

    def __init__(self, card: dict[str, Any], dtypes: dict[str, str], names: list[str]) -> None:
        self._width, used = len(names), card.get("usecols")
        self._columns = [
            (position, name, _missing(card, name), _parser(card, dtypes.get(name, "string")))
            for position, name in enumerate(names)
            if (used is None or name in used or position in used)
            and (name != INDEX or name in dtypes)  # pandas drops an index that only counts
        ]
        self._dtypes = dtypes

    def __call__(self, cells: list[str]) -> dict[str, Any]:
        if len(cells) != self._width:
            if any(cells[self._width :]):
                raise ValueError(f"the row has {len(cells)} fields for {self._width} columns")
            cells += [""] * (self._width - len(cells))
        row = {}
        for position, name, missing, parse in self._columns:
            cell = cells[position]
            try:
                row[name] = None if cell in missing else parse(cell)
            except (ValueError, KeyError):
                raise ValueError(
                    f"the column {name!r} is {self._dtypes[name]}, but holds {cell!r:.80}. The "
                    "first rows decide its type, unless the features in the data set's card do"
                ) from None
        return row


def _distinct(header: list[str]) -> list[str]:
    """Name columns as pandas does: "Unnamed: 0" for an empty name, and "a.1" for a second "a"."""
    names: list[str] = []
    for position, cell in enumerate(header):
        name, count = cell or f"Unnamed: {position}", 0
        while name in names or (count and name in header):
            name = f"{cell}.{(count := count + 1)}"
        names.append(name)
    return names


def _missing(card: dict[str, Any], column: str) -> frozenset[str]:
    """Return the texts that stand for None in `column`."""
    if not card.get("na_filter", True):
        return frozenset()
    own = card.get("na_values", [])
    own = own.get(column, []) if isinstance(own, dict) else own
    texts = frozenset(map(str, own if isinstance(own, list) else [own]))
    return texts.union(_MISSING) if card.get("keep_default_na", True) else texts


def _parser(card: dict[str, Any], dtype: str) -> Callable[[str], Any]:
    if dtype == "bool":
        truths = dict.fromkeys(card.get("true_values", ()), True)
        return partial(_truth, truths | dict.fromkeys(card.get("false_values", ()), False))
    if not dtype.startswith(("int", "uint", "float", "double")):
        return str
    number = _whole if "int" in dtype else float
    if card.keys() & {"decimal", "thousands"}:
        return partial(_with_marks, number, card.get("thousands", ""), card.get("decimal", "."))
    return number


def _truth(truths: dict[str, bool], text: str) -> bool:
    usual = {"true": True, "false": False, "1": True, "0": False}
    return truths[text] if text in truths else usual[text.strip().lower()]


def _whole(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        if not (number := float(text)).is_integer():
            raise
        return int(number)


def _with_marks(number: Callable[[str], Any], thousands: str, decimal: str, text: str) -> Any:
    return number(text.replace(thousands, "").replace(decimal, "."))
