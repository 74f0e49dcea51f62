"""The CSV and TSV format. A line break inside quotes does not end a record."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes import checks
from shardpipes.formats import csv_reader
from shardpipes.formats.base import CHUNK_BYTES, Chunk, Malformed, Read, Record, Reject
from shardpipes.formats.csv_columns import Selection
from shardpipes.formats.csv_layout import TITLE_HINT, Layout, column_names, first_rows, sniff
from shardpipes.formats.csv_title import title_lines
from shardpipes.formats.lines import CR, LF, Lines
from shardpipes.formats.text import not_utf8
from shardpipes.order.keys import Positions
from shardpipes.storage.compression import strip_compression

_QUOTE = ord('"')
_SAMPLED_LINES = 50


@dataclass(frozen=True)
class Csv(Lines):
    """The format of `read_csv`. Each file has its own `Layout`: its delimiter and header."""

    header: bool
    delimiter: str | None
    quoting: bool
    skip_lines: int
    selection: Selection | None = None

    reader = "read_csv"
    suffixes = (".csv", ".tsv", ".psv", ".tab")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flag("header", self.header)
        checks.flag("quoting", self.quoting)
        checks.integer("skip_lines", self.skip_lines, 0)
        delimiter = self.delimiter
        if delimiter is not None and not (
            isinstance(delimiter, str)
            and len(delimiter) == 1
            and delimiter.isascii()
            and delimiter not in '"\r\n'
        ):
            raise ValueError(
                f"delimiter must be one ASCII character, such as ';', not {delimiter!r}"
            )

    def options(self) -> dict[str, Any]:
        names = ("header", "delimiter", "quoting", "skip_lines")
        return super().options() | {name: getattr(self, name) for name in names}

    def layout(self, read: Read, name: str) -> Layout:
        pieces: list[bytes] = []

        def read_top(size: int) -> bytes:
            pieces.append(read(min(size, CHUNK_BYTES // 16 << len(pieces))))
            return pieces[-1]

        chunks = Lines(self.max_record_bytes, "utf-8").scan(read_top, 0, None)
        spans = (
            (chunk.offset + start, chunk.offset + end)
            for chunk in chunks
            for start, end in zip(chunk.starts.tolist(), chunk.ends.tolist(), strict=True)
        )
        sample = list(islice(spans, self.skip_lines, self.skip_lines + _SAMPLED_LINES))
        top = b"".join(pieces)
        lines = [top[start:end].decode(errors="replace") for start, end in sample]
        delimiter = self.delimiter
        # Excel may name the delimiter in a first line such as "sep=;".
        if lines and len(lines[0]) == 5 and lines[0].startswith("sep=") and lines[0].isascii():
            delimiter, lines, sample = delimiter or lines[0][4], lines[1:], sample[1:]
        if delimiter is None and strip_compression(name).lower().endswith(".tsv"):
            delimiter = "\t"
        may_have_title = self.header and not self.skip_lines
        title = title_lines(lines, delimiter, self.quoting) if may_have_title else 0
        lines, sample = lines[title:], sample[title:]
        delimiter = delimiter or sniff(lines, self.quoting, self.header)
        layout = Layout(delimiter, sample[0][0] if sample else len(top), titled=title > 0)
        if self.header:
            return self._with_header(layout, top[layout.start :], read, lines)
        return self._with_selection(layout, lines)

    def _with_selection(self, layout: Layout, lines: list[str]) -> Layout:
        """Add the function that applies `columns=` and `dtypes=` to `layout`, if there are any."""
        if self.selection is None:
            return layout
        top = first_rows(lines, layout.delimiter, self.quoting, layout.spaced)
        return layout._replace(make_row=self.selection.row_maker(layout, top))

    def _with_header(self, layout: Layout, top: bytes, read: Read, lines: list[str]) -> Layout:
        """Add the column names to `layout`. `top` has the bytes already read from its `start`."""
        pending = [top] if top else []
        for chunk in super().scan(
            lambda size: pending.pop() if pending else read(size), layout.start, layout
        ):
            offset = chunk.offset + int(chunk.starts[0])
            try:
                [header] = chunk.records(slice(1))
                later = self._fields(header, layout)[1:]
                spaced = bool(later) and all(name.startswith(" ") for name in later)
                layout = layout._replace(spaced=spaced)
                layout = layout._replace(names=column_names(self._fields(header, layout)))
                layout = self._with_selection(layout, lines)
            except ValueError as error:
                raise Malformed(str(error), offset) from None
            return layout._replace(start=chunk.offset + int(chunk.ends[0]))
        return layout

    def scan(self, read: Read, offset: int, layout: Layout) -> Iterator[Chunk]:
        while offset < layout.start and (skipped := read(min(layout.start - offset, CHUNK_BYTES))):
            offset += len(skipped)
        return super().scan(read, offset, layout)

    def too_long(self, offset: int, hint: str = "") -> Malformed:
        return super().too_long(offset, "; if quotes are plain text here, pass quoting=False")

    def filler(self, layout: Layout) -> bytes:
        return b" \t" + layout.delimiter.encode()  # spreadsheets save an empty row as ",,,"

    def ending_records(
        self, data: bytes, ends: Positions, layout: Layout
    ) -> NDArray[np.bool_] | slice:
        if not self.quoting or _QUOTE not in data:
            return slice(None)
        quotes = _real_quotes(np.frombuffer(data, np.uint8), layout)
        outside: NDArray[np.bool_] = np.searchsorted(quotes, ends) % 2 == 0
        return outside

    def abridged(self, start: bytes, layout: Layout) -> bytes:
        if not self.quoting:
            return start[-1:]
        quotes = _real_quotes(np.frombuffer(start, np.uint8), layout)
        if quotes.size % 2:
            return b'"'
        if quotes.size and quotes[-1] == len(start) - 1:
            return b'""'  # one more quote would open the field again
        # Outside quotes, only the last byte decides whether a field or a record may start.
        last = (start.rstrip(b" ") if layout.spaced else start)[-1:]
        return b"x" if last == b'"' else last

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Layout], reject: Reject
    ) -> Iterator[Any]:
        for record, layout in zip(records, layouts, strict=False):
            try:
                fields, names = self._fields(record, layout), layout.names
                if names is not None and len(fields) != len(names):
                    _check_ragged(fields, len(names), layout)
                if layout.make_row is not None:
                    row = layout.make_row(fields)
                else:
                    row = fields if names is None else dict(zip(names, fields, strict=False))
            except ValueError as error:
                row = reject(str(error))
            yield row

    def _fields(self, record: Record, layout: Layout) -> list[str]:
        try:
            text = str(record, "utf-8")
        except UnicodeDecodeError as error:
            raise ValueError(not_utf8(error)) from None
        if not self.quoting or '"' not in text:
            fields = text.split(layout.delimiter)
            return [field.lstrip(" ") for field in fields] if layout.spaced else fields
        try:
            rows = csv_reader.reader(
                (text,), delimiter=layout.delimiter, skipinitialspace=layout.spaced, strict=True
            )
            return next(rows)
        except csv_reader.Error as error:
            raise ValueError(
                f"bad quoting ({error}). If quotes are plain text here, pass quoting=False"
            ) from None


def _check_ragged(fields: list[str], columns: int, layout: Layout) -> None:
    """Raise if a row has too few fields, or extra fields that are not empty."""
    if len(fields) < columns or any(fields[columns:]):
        raise ValueError(
            f"the row has {len(fields)} fields, split at {layout.delimiter!r}, but the header "
            f"names {columns}. {TITLE_HINT}; otherwise check delimiter= and quoting=, or pass "
            "header=False for rows of any length"
        )


def _real_quotes(array: NDArray[np.uint8], layout: Layout) -> Positions:
    """Return the offsets of the quotes that open or close a field, as the csv module reads them.

    A quote inside an unquoted field, such as an inch mark, is left out.
    """
    quotes = np.flatnonzero(array == _QUOTE)
    earlier = quotes - 1
    while layout.spaced and (spaces := (earlier >= 0) & (array[earlier] == ord(" "))).any():
        earlier -= spaces
    before = np.where(earlier >= 0, array[earlier], LF)
    starts_field = (before == ord(layout.delimiter)) | (before == LF) | (before == CR)
    if (starts_field | (np.diff(quotes, prepend=-2) == 1))[::2].all():
        return quotes
    real: list[int] = []
    for quote, at_start in zip(quotes.tolist(), starts_field.tolist(), strict=True):
        if len(real) % 2 or at_start or (real and real[-1] == quote - 1):
            real.append(quote)
    return np.array(real, dtype=np.int64)
