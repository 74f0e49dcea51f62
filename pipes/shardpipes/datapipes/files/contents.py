"""Parsing the file of a `(path, file)` item into lines, records or a JSON value."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any, cast

from shardpipes import checks
from shardpipes.datapipes.files.handles import Item, LazyFile, file_of, naming
from shardpipes.formats.base import MAX_RECORD_BYTES, Format, read_record
from shardpipes.formats.files import RecordFiles
from shardpipes.formats.lines import EndedLines, Lines
from shardpipes.storage.compression import decompressed, strip_compression
from shardpipes.storage.paths import File
from shardpipes.storage.store import Store


class _Unpacked(File):
    """A file that is decompressed already, so its name must not suggest a compression."""

    @property
    def name(self) -> str:
        return strip_compression(super().name)


def _as_file(path: str, file: LazyFile) -> File:
    """Describe the item as the `File` that the record formats expect."""
    return (_Unpacked if file.unpacked else File)(str(path), 0, "")


def records(path: str, file: LazyFile, format: Format) -> Iterator[Any]:
    """Parse the file with one of the readers' formats."""
    store = cast(Store, SimpleNamespace(open=lambda _: file.stored()))
    return RecordFiles((_as_file(path, file),), format, store).items(0)


def text_records(path: str, file: LazyFile, format: Lines) -> Iterator[Any]:
    """Parse a text file, with the encoding and the newline mode that it was opened with."""
    parsed = records(path, file, replace(format, encoding=file.text_encoding or format.encoding))
    translates = file.text_encoding is not None and file.newline is None
    return map(_with_lf, parsed) if translates and isinstance(format, EndedLines) else parsed


def _with_lf(line: str) -> str:
    return line.rstrip("\r\n") + "\n" if "\r" in line else line


def line_reader(
    skip_lines: int,
    strip_newline: bool,
    decode: bool,
    encoding: str,
    with_path: bool,
    errors: str,
) -> Callable[[Item], Iterator[Any]]:
    """Check the arguments of `readlines`, and return its function of one item."""
    format = (Lines if strip_newline else EndedLines)(MAX_RECORD_BYTES, encoding, errors=errors)
    return partial(lines, format, checks.integer("skip_lines", skip_lines, 0), decode, with_path)


def lines(format: Lines, skip: int, decode: bool, with_path: bool, item: Item) -> Iterator[Any]:
    path, file = file_of(item)
    as_text = decode or file.text_encoding is not None
    # Latin-1 maps bytes to characters and back, whatever they are.
    parsed = text_records(path, file, format if as_text else replace(format, encoding="latin-1"))
    for line in islice(parsed, skip, None):
        result = line if as_text else line.encode("latin-1")
        yield (path, result) if with_path else result


def json_value(options: dict[str, Any], item: Item) -> Item:
    path, file = file_of(item)
    with naming(path), file.stored() as stored:
        data = read_record(decompressed(stored, _as_file(path, file).name))
        recoded = file.text_encoding not in (None, "utf-8")
        return path, json.loads(
            data.decode(str(file.text_encoding)) if recoded else data, **options
        )
