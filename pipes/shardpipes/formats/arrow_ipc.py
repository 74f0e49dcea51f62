"""Reading Arrow IPC files, in the stream format or the file format (Feather 2).

Both are a sequence of messages: a schema, dictionaries and record batches. pyarrow does not tell
where a message lies, so `layout_of` reads their headers. `OpenFile` then gives pyarrow a stream of
only the messages that one part needs.
"""

import math
import os
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np

from shardpipes.core.arrow import arrow_module, retyped
from shardpipes.errors import DataError
from shardpipes.formats.arrow_types import conformed
from shardpipes.formats.files import changed_error, check_unchanged
from shardpipes.formats.parquet import Span, stream_of
from shardpipes.storage.compression import compression_of
from shardpipes.storage.files import File
from shardpipes.storage.store import Store

# A part takes neighbouring batches until it has this many bytes or rows. A compressed batch counts
# as `_PRESUMED_RATIO` times its size. Shuffled orders depend on these values.
_PART_BYTES, _PART_ROWS, _PRESUMED_RATIO = 1 << 20, 4096, 4
# A local part of this size is mapped, and copied out a block at a time.
_MAPPED_BYTES, _BLOCK_BYTES = 32 << 20, 16 << 20
_MOST_CHUNKS = 4  # a part of more batches is joined into one
# Headers are read in pieces of the first size. Those of a remote file's messages that are smaller
# than the second size are read many at once, in pieces of the third.
_HEADER_BYTES, _SMALL_BYTES, _AHEAD_BYTES = 4 << 10, 256 << 10, 4 << 20

_MAGIC, _CONTINUATION = b"ARROW1", b"\xff" * 4
_END = _CONTINUATION + bytes(4)
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3  # the kinds of messages, from Arrow's Message.fbs
_OTHER_FORMATS = {
    b"PAR1": "it is a Parquet file; use sp.read_parquet",
    b"FEA1": "it is in version 1 of Feather; write it again with pyarrow.feather",
    b"vers": "it looks like a Git LFS pointer; fetch its content with `git lfs pull`",
}


class Part(NamedTuple):
    """Neighbouring record batches, which are read together."""

    start: int
    stop: int
    rows: int
    data_bytes: int
    dictionaries: int  # how many of the file's dictionary messages apply before it


class Dictionary(NamedTuple):
    """A message that sets the values of a dictionary, or adds to them if it `is_delta`."""

    start: int
    stop: int
    id: int
    is_delta: bool


class Layout(msgspec.Struct, array_like=True):
    """Where the messages of one file lie. Indexes store this."""

    size: int
    schema: Span  # the first message, or else the footer
    has_footer: bool
    dictionaries: list[Dictionary]
    parts: list[Part]

    def spans(self, part: Part) -> list[Span]:
        """Return the byte ranges of the dictionaries that `part` uses, and then its own."""
        used: dict[int, list[Span]] = {}
        for start, stop, id, is_delta in self.dictionaries[: part.dictionaries]:
            if not is_delta:
                used.pop(id, None)
            used.setdefault(id, []).append((start, stop))
        return [*(span for spans in used.values() for span in spans), (part.start, part.stop)]


class _FlatTable(NamedTuple):
    """A table of FlatBuffers, in which Arrow encodes its headers. Fields are given by number."""

    data: bytes
    position: int

    @classmethod
    def at(cls, data: bytes, pointer: int = 0) -> "_FlatTable":
        return cls(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def place(self, field: int) -> int:
        """Return the position of a field, or 0 if it is absent."""
        vtable = self.position - struct.unpack_from("<i", self.data, self.position)[0]
        if (entry := 4 + 2 * field) >= struct.unpack_from("<H", self.data, vtable)[0]:
            return 0
        offset: int = struct.unpack_from("<H", self.data, vtable + entry)[0]
        return offset and self.position + offset

    def number(self, field: int, code: str = "<q") -> int:
        return struct.unpack_from(code, self.data, place)[0] if (place := self.place(field)) else 0

    def table(self, field: int) -> "_FlatTable":
        if not (place := self.place(field)):
            raise ValueError("a header lacks a field")
        return self.at(self.data, place)

    def firsts(self, field: int, width: int) -> list[int]:
        """Return the first number of each struct in a vector. A struct has `width` numbers."""
        if not self.place(field):
            return []
        vector = self.table(field).position
        [count] = struct.unpack_from("<I", self.data, vector)
        numbers = np.frombuffer(self.data, "<i8", width * count, vector + 4)
        return cast(list[int], numbers[::width].tolist())


class _Message(NamedTuple):
    """A message's byte range, its kind, and the header of that kind."""

    start: int
    stop: int
    kind: int
    header: _FlatTable


class _Headers:
    """A reader of a file's message headers, which skips their bodies."""

    def __init__(self, file: File, store: Store) -> None:
        self._file, self._store = file, store
        self._start, self._data, self._at_once = 0, b"", _HEADER_BYTES

    def read(self, start: int, stop: int) -> bytes:
        if not 0 <= start <= stop <= self._file.size:
            raise ValueError(f"it has {self._file.size} bytes, but refers to byte {stop}")
        if start < self._start or stop > self._start + len(self._data):
            ahead = min(max(stop, start + self._at_once), self._file.size)
            self._start, self._data = start, self._store.fetch(self._file, start, ahead)
        return self._data[start - self._start : stop - self._start]

    def message(self, start: int) -> _Message | None:
        """Return the message at `start`, or None if the stream's end marker is there."""
        # Before Arrow 0.15, the header's size came first.
        first = start + (8 if self.read(start, start + 4) == _CONTINUATION else 4)
        body = first + int.from_bytes(self.read(first - 4, first), "little")
        if body == first:
            if rest := self._file.size - body:
                raise ValueError(f"it has an end marker or zeros at byte {start}, and {rest} more")
            return None
        root = _FlatTable.at(self.read(first, body))
        stop = body + root.number(3, "<Q")
        if stop > self._file.size:
            raise ValueError(f"it has {self._file.size} bytes, but a batch ends at byte {stop}")
        kind = root.number(1, "B")
        small = self._file.remote and kind == _BATCH and stop - start < _SMALL_BYTES
        self._at_once = _AHEAD_BYTES if small else _HEADER_BYTES
        return _Message(start, stop, kind, root.table(2))


@contextmanager
def _errors_naming(file: File) -> Iterator[None]:
    """Turn errors from Arrow or from a header into a `DataError` that names `file`."""
    try:
        yield
    except DataError:
        raise
    except (arrow_module().ArrowException, OSError, ValueError, struct.error) as error:
        check_unchanged(file)
        raise DataError(f"{file} is cut off, damaged or not Arrow IPC: {error}") from error


def layout_of(file: File, store: Store, most_rows: float = math.inf) -> Layout:
    """Find the messages of a file with one small read for each, until they hold `most_rows`."""
    headers, dictionaries, parts = _Headers(file, store), list[Dictionary](), list[Part]()
    with _errors_naming(file):
        head = headers.read(0, min(file.size, 10))
        if cause := _OTHER_FORMATS.get(head[:4]) or (not head and "it is empty"):
            raise ValueError(cause)
        if compression := compression_of(head):
            raise ValueError(f"it is compressed as a whole, with {compression}; unpack it")
        has_footer = head.startswith(_MAGIC)
        schema, messages = (_from_footer if has_footer else _from_start)(headers, file.size)
        for start, stop, kind, header in messages:
            if kind == _DICTIONARY:
                dictionaries.append(
                    Dictionary(start, stop, header.number(0), bool(header.number(2, "B")))
                )
            elif kind == _BATCH:
                if (rows := header.number(0)) < 0 or header.firsts(1, 2)[:1] not in ([rows], []):
                    raise ValueError(f"the batch at byte {start} and its columns differ in length")
                data_bytes = (stop - start) * (_PRESUMED_RATIO if header.place(3) else 1)
                _add_batch(parts, Part(start, stop, rows, data_bytes, len(dictionaries)))
                if (most_rows := most_rows - rows) <= 0:
                    break
            else:
                raise ValueError(f"the message at byte {start} is no record batch")
    return Layout(file.size, schema, has_footer, dictionaries, [one for one in parts if one.rows])


def _add_batch(parts: list[Part], batch: Part) -> None:
    """Add a batch to the last part, or else as a new one."""
    if parts and (last := parts[-1]).stop == batch.start:
        is_full = last.data_bytes >= _PART_BYTES or last.rows >= _PART_ROWS
        if not (is_full and batch.rows):
            rows, data_bytes = last.rows + batch.rows, last.data_bytes + batch.data_bytes
            parts[-1] = Part(last.start, batch.stop, rows, data_bytes, last.dictionaries)
            return
    parts.append(batch)


def _from_start(headers: _Headers, size: int) -> tuple[Span, Iterator[_Message]]:
    """Return the byte range of a stream's schema, and the messages after it."""
    schema = headers.message(0)
    if schema is None or schema.kind != _SCHEMA:
        raise ValueError("it does not start with a schema")

    def messages(start: int) -> Iterator[_Message]:
        # The end marker is optional, and pyarrow writes none unless its writer is closed.
        while start < size and (message := headers.message(start)):
            yield message
            start = message.stop

    return (0, schema.stop), messages(schema.stop)


def _from_footer(headers: _Headers, size: int) -> tuple[Span, Iterator[_Message]]:
    """Return the byte range of a file's footer, and the messages that it lists."""
    stop = size - len(_MAGIC) - 4
    if stop < 0 or (ending := headers.read(stop, size))[4:] != _MAGIC:
        raise ValueError("it has no footer")
    start = stop - int.from_bytes(ending[:4], "little")
    footer = _FlatTable.at(headers.read(start, stop))

    def messages() -> Iterator[_Message]:
        end = 0
        for offset in footer.firsts(2, 3) + footer.firsts(3, 3):
            if (message := headers.message(offset)) is None:
                raise ValueError("its footer lists a batch that it lacks")
            end = max(end, message.stop)
            yield message
        # A damaged footer may list too few batches. Not all writers leave a valid stream to check.
        unlisted = None
        with suppress(ValueError, struct.error):
            unlisted = headers.message(end or 8)
            while unlisted and unlisted.kind != _BATCH:
                unlisted = headers.message(unlisted.stop)
        if unlisted and unlisted.kind == _BATCH and unlisted.stop <= start:
            raise ValueError(f"its footer does not list the batch at byte {unlisted.start}")

    return (start, stop), messages()


def schema_message(file: File, store: Store, layout: Layout) -> bytes:
    """Return the message with which a stream of this file's batches starts."""
    with _errors_naming(file), store.open_ranges(file, [layout.schema]) as stream:
        stream.seek(layout.schema[0])
        data = stream.read(layout.schema[1] - layout.schema[0])
        if not layout.has_footer:
            return data
        # Some writers put no valid message at the start of a file. So this makes a `Message` table,
        # whose header points at the schema in the footer that follows it.
        footer = _FlatTable.at(data)
        vtable = struct.pack("<6H", 10, 12, 8, 10, 4, 0)
        pointer, version = 12 + footer.table(1).position, footer.number(0, "<H")
        table = struct.pack("<iIHB5x", len(vtable), pointer, version, _SCHEMA)
        header = struct.pack("<I", 4 + len(vtable)) + vtable + table + data + bytes(-len(data) % 8)
        return _CONTINUATION + struct.pack("<I", len(header)) + header


def schema_of(file: File, message: bytes) -> Any:
    """Parse the result of `schema_message`."""
    with _errors_naming(file):
        schema = arrow_module().ipc.open_stream(message).schema
        for field in schema:  # These raise if a name in the field is not UTF-8.
            str(field.name), retyped(field.type, lambda leaf: leaf)
        return schema


def _without_runs(table: Any) -> Any:
    """Decode a table's run-end encoded columns, from which Arrow can neither cast nor `take`."""
    for number, field in enumerate(table.schema):
        if arrow_module().types.is_run_end_encoded(field.type):
            column = arrow_module("compute").run_end_decode(table[number])
            table = table.set_column(number, field.name, column)
    return table


class _Joined:
    """A file for pyarrow that consists of whole messages in several buffers, and copies none."""

    closed = False

    def __init__(self, buffers: Sequence[Any]) -> None:
        self._left = deque(memoryview(buffer) for buffer in buffers)

    def read(self, size: int) -> memoryview:
        if not self._left:
            return memoryview(b"")
        data = self._left.popleft()
        if size < len(data):
            self._left.appendleft(data[size:])
        return data[:size]


class OpenFile:
    """An Arrow IPC file, from whose parts the columns of `schema` are read."""

    def __init__(self, file: File, store: Store, layout: Layout, schema: Any) -> None:
        self._file, self._store, self._layout, self._schema = file, store, layout, schema
        self._message = schema_message(file, store, layout)
        names = schema_of(file, self._message).names
        chosen = [number for number, name in enumerate(names) if name in schema.names]
        if len(chosen) != len(schema):
            raise changed_error(file)
        self._options = arrow_module().ipc.IpcReadOptions(use_threads=False, included_fields=chosen)
        self._has_others = len(chosen) < len(names)

    def tables(self, part: Part, wanted: int = 0) -> Iterator[tuple[int, Any]]:
        """Yield the rows of a part from `wanted` or earlier, as (first row's number, table)."""
        arrow, file = arrow_module(), self._file
        mapped = not file.remote and (self._has_others or part.stop - part.start > _MAPPED_BYTES)
        with _errors_naming(file):
            buffers = self._buffers(self._layout.spans(part), mapped)
            check_unchanged(file)
            joined = _Joined([self._message, *buffers, _END])
            table = arrow.ipc.open_stream(joined, options=self._options).read_all()
            table.validate(full=True)  # a wrong offset would otherwise crash the process
            if len(table) != part.rows:
                raise ValueError(f"the batches at byte {part.start} don't have {part.rows} rows")
            del buffers, joined
            step = _BLOCK_BYTES * part.rows // max(table.get_total_buffer_size(), 1) + 1
            # A slice keeps all of its table alive, and a file that is cut under a map is a SIGBUS.
            copies = (
                mapped or self._has_others or step < part.rows or table[0].num_chunks > _MOST_CHUNKS
            )
            for first in range(wanted - wanted % step, part.rows, step):
                check_unchanged(file)
                rows = conformed(_without_runs(table.slice(first, step)), self._schema, file)
                yield (
                    first,
                    arrow.table(arrow.concat_batches(rows.to_batches())) if copies else rows,
                )

    def _buffers(self, spans: list[Span], mapped: bool) -> list[Any]:
        """Return the bytes of each span. Only the pages that are used are read of a map."""
        if mapped:
            with arrow_module().memory_map(os.fsencode(self._file.url)) as content:
                whole = content.read_buffer()
            return [whole[start:stop] for start, stop in spans]
        # Arrow's own buffers are reused, which saves page faults.
        with stream_of(self._file, self._store, spans) as stream:
            read = stream.read if self._file.remote else stream.read_buffer
            buffers = []
            for start, stop in spans:
                stream.seek(start)
                buffers.append(read(stop - start))
        return buffers
