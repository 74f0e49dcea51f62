"""Parsing CSV files with the csv module, which accepts any of its format parameters."""

import csv
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice
from operator import not_
from typing import Any

from shardpipes.datapipes.files.contents import text_records
from shardpipes.datapipes.files.handles import Item, file_of
from shardpipes.errors import DataError
from shardpipes.formats import csv_reader
from shardpipes.formats.lines import EndedLines
from shardpipes.storage.urls import redacted

_USUAL_DELIMITERS = ";\t|"


@dataclass(frozen=True)
class CsvRows:
    """A function that yields the rows of one `(path, file)` item."""

    row_type: type  # list, tuple or dict
    format: EndedLines
    skip_lines: int
    with_path: bool
    fmtparams: dict[str, Any]
    skip_blank_lines: bool = False

    def __post_init__(self) -> None:
        self._reader(iter(()))  # raises now for wrong parameters

    def _reader(self, lines: Iterator[str]) -> Any:
        if self.row_type is not dict:
            return csv_reader.reader(lines, csv.reader((), **self.fmtparams).dialect)
        rows: Any = csv.DictReader((), **self.fmtparams)
        rows.reader = csv_reader.reader(lines, rows.reader.dialect)
        return rows

    def arguments(self) -> dict[str, Any]:
        """The options that decide the number of rows, which a state must match. None if default.

        The format parameters decide whether a line break is inside a field or ends the row.
        """
        reader = self._reader(iter(()))
        dialect = (reader.reader if self.row_type is dict else reader).dialect
        names = ["delimiter", "escapechar", "skipinitialspace"]
        if quotes := dialect.quoting != csv.QUOTE_NONE:
            names += ["quotechar", "doublequote"]
        changed = (name for name in names if getattr(dialect, name) != getattr(csv.excel, name))
        return {
            "skip_lines": self.skip_lines or None,
            "skip_blank_lines": self.skip_blank_lines or None,
            # Without `fieldnames`, the first row is the header and is not yielded.
            "fieldnames": self.fmtparams.get("fieldnames") is not None or None,
            "quoting": None if quotes else csv.QUOTE_NONE,
        } | {name: getattr(dialect, name) for name in changed}

    def __call__(self, item: Item) -> Iterator[Any]:
        path, file = file_of(item)
        ended: list[bool] = []
        lines = self._lines(text_records(path, file, self.format), ended)
        last_line = [""]
        reader = self._reader(_recording_last(lines, last_line) if self.skip_blank_lines else lines)
        filler = f" \t\r\n{reader.dialect.delimiter}" if self.skip_blank_lines else ""
        public_path, line = redacted(str(path)), self.skip_lines + 1
        checks_names, repeats_unnamed = self.row_type is dict, False
        try:
            while checks_names and reader.fieldnames == []:  # an empty line is not a header
                reader.fieldnames = None
            if checks_names and reader.fieldnames:
                self._check_header(reader.fieldnames, cut_off=bool(ended))
                # Unnamed columns would overwrite each other, so all but one count as extra fields.
                while reader.fieldnames[-2:] == ["", ""] and not self.fmtparams.get("fieldnames"):
                    reader.fieldnames, repeats_unnamed = reader.fieldnames[:-1], True
                line = self.skip_lines + reader.line_num + 1
            for row in reader:
                # Only a quote that is still open makes the reader look past a row's last line.
                if ended and self.fmtparams.get("strict", True):
                    raise _never_closed()
                if repeats_unnamed and not any(row.get(reader.restkey, ())):
                    row.pop(reader.restkey, None)
                if checks_names and any(row.get(None, ())) and "restkey" not in self.fmtparams:
                    raise ValueError(
                        "the row has more fields than the header names. Check delimiter= and "
                        "skip_lines=, or pass restkey='rest' to keep the others under that key"
                    )
                # The line decides, and not the row: a quoted empty field is not blank.
                if not filler or last_line[0].strip(filler):
                    row = tuple(row) if self.row_type is tuple else row
                    yield (path, row) if self.with_path else row
                line = self.skip_lines + reader.line_num + 1
        except DataError:
            raise
        except (csv_reader.Error, ValueError) as error:
            raise DataError(f"{public_path}, line {line}: {error}") from None

    def _lines(self, lines: Iterator[str], ended: list[bool]) -> Iterator[str]:
        """Yield the lines after `skip_lines`, and append to `ended` once there are no more."""
        yield from islice(lines, self.skip_lines, None)
        ended.append(True)

    def _check_header(self, names: list[str], *, cut_off: bool) -> None:
        if cut_off and self.fmtparams.get("strict", True):
            raise _never_closed()
        # Spreadsheets save their unused columns at the end, with empty names.
        used = list(dropwhile(not_, reversed(names)))
        if len(set(used)) < len(used) and self.fmtparams.get("fieldnames") is None:
            raise ValueError(
                f"the header names a column twice, in {reprlib.repr(names)}, so one would be lost. "
                f"Pass fieldnames=[...] and skip_lines={self.skip_lines + 1}"
            )
        stated = self.fmtparams.keys() & {"delimiter", "dialect", "fieldnames"}
        if len(names) == 1 and not stated and (found := set(names[0]) & set(_USUAL_DELIMITERS)):
            raise ValueError(
                f"the header has only the column {reprlib.repr(names[0])}. Pass "
                f"delimiter={min(found)!r} to split it, or delimiter=',' if it is one column"
            )


def _recording_last(lines: Iterator[str], last_line: list[str]) -> Iterator[str]:
    """Yield the lines, keeping the latest in `last_line[0]`."""
    for line in lines:
        last_line[0] = line
        yield line


def _never_closed() -> ValueError:
    return ValueError(
        "a quote opens here and never closes. The file is cut off, or its quotes are plain text "
        "and it needs quoting=csv.QUOTE_NONE; strict=False takes the rest of it as one field"
    )
