"""Parsing CSV files with the csv module, which accepts any of its format parameters."""

import csv
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from shardpipes.datapipes.files.contents import text_records
from shardpipes.datapipes.files.handles import Item, file_of
from shardpipes.errors import DataError, warn
from shardpipes.formats.base import MAX_RECORD_BYTES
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
        return (csv.DictReader if self.row_type is dict else csv.reader)(lines, **self.fmtparams)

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
        # The csv module has only this process-wide limit.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        ended: list[bool] = []
        lines = self._lines(text_records(path, file, self.format), ended)
        last_line = [""]
        reader = self._reader(_recording_last(lines, last_line) if self.skip_blank_lines else lines)
        filler = f" \t\r\n{reader.dialect.delimiter}" if self.skip_blank_lines else ""
        public_path, line = redacted(str(path)), self.skip_lines + 1
        checks_names = self.row_type is dict
        try:
            while checks_names and reader.fieldnames == []:  # an empty line is not a header
                reader.fieldnames = None
            if checks_names and reader.fieldnames:
                self._check_header(reader.fieldnames, public_path, cut_off=bool(ended))
                line = self.skip_lines + reader.line_num + 1
            for row in reader:
                # Only a quote that is still open makes the reader look past a row's last line.
                if ended and self.fmtparams.get("strict", True):
                    raise _never_closed()
                if checks_names and None in row and "restkey" not in self.fmtparams:
                    checks_names = False
                    warn(
                        f"{public_path}, line {line}, has more fields than the header, and "
                        "they go under the key None. Check delimiter= and skip_lines=, or pass "
                        "restkey="
                    )
                # The line decides, and not the row: a quoted empty field is not blank.
                if not filler or last_line[0].strip(filler):
                    row = tuple(row) if self.row_type is tuple else row
                    yield (path, row) if self.with_path else row
                line = self.skip_lines + reader.line_num + 1
        except DataError:
            raise
        except (csv.Error, ValueError) as error:
            raise DataError(f"{public_path}, line {line}: {error}") from None

    def _lines(self, lines: Iterator[str], ended: list[bool]) -> Iterator[str]:
        """Yield the lines after `skip_lines`, and append to `ended` once there are no more."""
        yield from islice(lines, self.skip_lines, None)
        ended.append(True)

    def _check_header(self, names: list[str], public_path: str, *, cut_off: bool) -> None:
        if cut_off and self.fmtparams.get("strict", True):
            raise _never_closed()
        if len(set(names)) < len(names):
            warn(
                f"{public_path} names a column twice, in {reprlib.repr(names)}, and only the last "
                "of them is kept. Give fieldnames= and skip_lines=1"
            )
        stated = self.fmtparams.keys() & {"delimiter", "dialect", "fieldnames"}
        if len(names) == 1 and not stated and set(names[0]) & set(_USUAL_DELIMITERS):
            warn(
                f"{public_path} has only the column {reprlib.repr(names[0])}; it may need "
                "delimiter="
            )


def _recording_last(lines: Iterator[str], last_line: list[str]) -> Iterator[str]:
    """Yield the lines, keeping the latest in `last_line[0]`."""
    for line in lines:
        last_line[0] = line
        yield line


def _never_closed() -> csv.Error:
    return csv.Error(
        "a quote opens here and never closes. The file is cut off, or its quotes are plain text "
        "and it needs quoting=csv.QUOTE_NONE; strict=False takes the rest of it as one field"
    )
