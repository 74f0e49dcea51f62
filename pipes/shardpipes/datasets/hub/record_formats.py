"""The formats that turn the records of JSON, text and tar files into the rows of `datasets`."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardpipes.datasets.hub.casts import Cast
from shardpipes.formats.base import CHUNK_BYTES, Chunk, Read, Record, Reject, read_record
from shardpipes.formats.json_array import JsonArray
from shardpipes.formats.json_values import json_values
from shardpipes.formats.jsonl import JsonLines
from shardpipes.formats.lines import EndedLines, Lines
from shardpipes.formats.tar import FILE_KEY, Tar
from shardpipes.formats.text import Text, check_start
from shardpipes.storage.compression import compressed, decompressed, strip_compression

_TOP_BYTES = 1 << 16
_OBJECT_GOES_ON = re.compile(rb"\{[^\r\n]*(?<=[{\[,:])[ \t]*[\r\n]")
# This can't occur inside a JSON value, as a string holds no line break.
_BETWEEN_OBJECTS = re.compile(rb"(?<=\})[ \t]*[\r\n]\s*(?=\{)")
BLANK_LINE = re.compile(rb"(?:\r\n|\r(?!\n)|\n){2}")
_LINE_END = re.compile(r"\r\n?")


@dataclass(frozen=True)
class JsonRows(Text):
    """JSON files. Each holds an array of rows, a row on each line, or rows of many lines."""

    field: str | None
    cast: Cast

    reader = "load"

    def options(self) -> dict[str, Any]:
        return super().options() | {"format": "json", "field": self.field}

    def layout(self, read: Read, name: str) -> Text:
        """Return the format that finds the records of this file."""
        top = read(_TOP_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
        if self.field is not None or top.startswith(b"["):
            return JsonArray(self.max_record_bytes, "utf-8", self.field)
        if _OBJECT_GOES_ON.match(top):
            return Passages(self.max_record_bytes, "utf-8", _BETWEEN_OBJECTS)
        return JsonLines(self.max_record_bytes, "utf-8")

    def scan(self, read: Read, offset: int, layout: Text) -> Iterator[Chunk]:
        return layout.scan(read, offset, None)

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        values = json_values(records, reject, lambda error: f"invalid JSON: {error}")
        rows = (value if type(value) is dict else {"text": value} for value in values)
        return self.cast.each(rows, reject)


@dataclass(frozen=True)
class Passages(Lines):
    """Text whose records lie between the matches of `gap`. Without one, a file is one record."""

    gap: re.Pattern[bytes] | None

    def scan(self, read: Read, offset: int, layout: Any) -> Iterator[Chunk]:
        data, ended = b"", False
        while not ended:
            more = read(max(CHUNK_BYTES, len(data)))
            data, ended = data + more, not more
            if offset == 0:
                check_start(data)
            limit = len(data) - (not ended and data.endswith(b"\r"))  # an LF may follow
            gaps = self.gap.finditer(data, 0, limit) if self.gap else ()
            edges = [0, *(edge for gap in gaps for edge in gap.span())]
            used = len(data) if ended else edges[-1]
            if len(data) - edges[-1] > self.max_record_bytes:
                raise self.too_long(offset + edges[-1])
            spans = np.array([*edges, used], dtype=np.int64).reshape(-1, 2)
            if (spans := spans[spans[:, 0] < spans[:, 1]]).size:
                yield Chunk(offset, data, spans[:, 0], spans[:, 1])
            data, offset = data[used:], offset + used


@dataclass(frozen=True)
class TextRows(Lines):
    """Text files, with a row of one `column` for each line, paragraph or document."""

    sample_by: str
    keep_linebreaks: bool
    column: str
    cast: Cast

    reader = "load"

    def options(self) -> dict[str, Any]:
        deciding = {"sample_by": self.sample_by, "keep_linebreaks": self.keep_linebreaks or None}
        return super().options() | {"format": "text"} | deciding

    def scan(self, read: Read, offset: int, layout: Any) -> Iterator[Chunk]:
        lines = (EndedLines if self.keep_linebreaks else Lines)(self.max_record_bytes, "utf-8")
        if self.sample_by != "line":
            gap = BLANK_LINE if self.sample_by == "paragraph" else None
            lines = Passages(self.max_record_bytes, "utf-8", gap)
        return lines.scan(read, offset, layout)

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        column, texts = self.column, super().parse(records, layouts, reject)
        rows = ({column: _LINE_END.sub("\n", text) if "\r" in text else text} for text in texts)
        return self.cast.each(rows, reject)


# The members that `datasets` parses, by their extension.
_MEMBER_PARSERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    "npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
    "npz": lambda data: dict(np.load(io.BytesIO(data), allow_pickle=False)),
}
# It parses these too. Here they stay bytes, as they are pickles or need further packages.
UNPARSED_MEMBERS = ("pth", "ten", "tb", "cbor", "mp", "msg")


@dataclass(frozen=True)
class TarRows(Tar):
    """WebDataset samples, with their texts, numbers and JSON parsed, and their media not."""

    columns: tuple[str, ...] = field(kw_only=True)
    media: tuple[str, ...] = field(kw_only=True)
    cast: Cast = field(kw_only=True)

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        spellings = {column.lower(): column for column in self.columns}
        samples = Tar(self.max_record_bytes, names_file=True).parse(records, layouts, reject)
        return self.cast.each((self._row(one, spellings, reject) for one in samples), reject)

    def _row(self, members: dict[str, Any], spellings: dict[str, str], reject: Reject) -> Any:
        key = members.pop("__key__")
        row: dict[str, Any] = {"__key__": key, "__url__": str(members.pop(FILE_KEY))}
        for extension, data in members.items():
            column = spellings.get(extension, extension)
            try:
                value = _parsed(f"{key}.{extension}", data)
            except Exception as error:  # each parser has error types of its own
                return reject(f"member {f'{key}.{column}'!r} can't be parsed: {error}")
            is_media = column in self.media
            row[column] = {"bytes": value, "path": f"{key}.{column}"} if is_media else value
        return row


def extension_of(member: str) -> str:
    """Return the extension that says what a tar member holds, such as "json" for `a.json.gz`."""
    return strip_compression(member).rpartition(".")[2].lower()


def _parsed(member: str, data: bytes) -> Any:
    if compressed(member):
        data = read_record(decompressed(io.BytesIO(data), member))
    parse = _MEMBER_PARSERS.get(extension_of(member))
    return data if parse is None else parse(data)
