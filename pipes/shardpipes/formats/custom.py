"""A user's own format: the public base class, and what makes a `Format` of it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardpipes import checks
from shardpipes.formats.base import CHUNK_BYTES, Chunk, Format, Malformed, Read, Record, Reject

# What `record_size` is shown at first. It is a copy, so it is short.
_FIRST_LOOK = 256


class RecordFormat(ABC):
    """The base class of a format whose files are records, one after another, and nothing else.

    Give an instance to `sp.read_files`. It is pickled for workers, and may be called from threads.

    Attributes:
        name: Names the format in counts, indexes, states and `--format`.
        suffixes: A folder gives only the files that end in one of these, if it has any.

    Examples:
        >>> class Words(RecordFormat):
        ...     name, suffixes = "words", (".words",)
        ...     def record_size(self, data):
        ...         return 1 + data[0]  # a byte that holds the length, and then the text
        ...     def decode(self, record):
        ...         return record[1:].decode()
        >>> Words().record_size(b"\\x02hi\\x03you"), Words().decode(b"\\x02hi")
        (3, 'hi')
    """

    name: str
    suffixes: tuple[str, ...] = ()

    @abstractmethod
    def record_size(self, data: bytes) -> int | None:
        """The number of bytes in the record that `data` begins with, or None if it can't yet tell.

        Raise ValueError if no record begins so. That ends the reading, even with `on_error="skip"`.

        Args:
            data: At least one byte. It may end before or after the record does.

        Examples:
            >>> def record_size(self, data):  # four bytes give the length of the rest
            ...     return None if len(data) < 4 else 4 + int.from_bytes(data[:4], "little")
            >>> record_size(None, bytes([9, 0])), record_size(None, bytes([9, 0, 0, 0]))
            (None, 13)
        """

    @abstractmethod
    def decode(self, record: bytes) -> Any:
        """The sample in one record. Raise ValueError for a bad one, which may be skipped.

        Args:
            record: All of its bytes. Records come in any order.

        Examples:
            >>> def decode(self, record):  # text, after four bytes of length
            ...     return record[4:].decode()
            >>> decode(None, bytes([2, 0, 0, 0]) + b"hi")
            'hi'
        """

    def options(self) -> dict[str, Any]:
        """The settings that decide where records end, as a dict of JSON values or bytes.

        Counts, indexes and states that were made with other options are not used. The default is
        all of the instance's attributes.

        Examples:
            >>> class Fixed(sp.formats.RecordFormat):
            ...     name = "fixed"
            ...     def __init__(self, size):
            ...         self.size = size
            ...     def record_size(self, data):
            ...         return self.size
            ...     def decode(self, record):
            ...         return record
            >>> Fixed(8).options()
            {'size': 8}
        """
        state: Any = object.__getstate__(self) or {}
        return (state[0] or {}) | state[1] if isinstance(state, tuple) else dict(state)  # slots


@dataclass(frozen=True)
class Custom(Format):
    own: RecordFormat
    own_options: str  # as they were at first: the instance may change as it is used

    reader = "read_files"
    may_look_compressed = True

    @classmethod
    def of(cls, own: RecordFormat, max_record_bytes: int) -> "Custom":
        if not isinstance(own, RecordFormat):
            raise TypeError(
                "format must be an instance of a subclass of sp.formats.RecordFormat, "
                f"as in MyFormat(), not {own!r}"
            )
        kind, name, suffixes = type(own).__name__, getattr(own, "name", None), own.suffixes
        if not (isinstance(name, str) and name):
            raise TypeError(f"{kind} needs a name, as in name = {kind.lower()!r}")
        if not isinstance(suffixes, tuple | list) or any(str(one)[:1] != "." for one in suffixes):
            raise TypeError(f"{kind}.suffixes must be a tuple such as ('.rec',), not {suffixes!r}")
        options = own.options()
        try:
            text = json.dumps(options, sort_keys=True, default=_bytes_as_text)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"the options of {kind} are not JSON ({error}); give it an options() method "
                "that returns just the settings that decide where records end"
            ) from None
        return cls(max_record_bytes, own, text if options else "")

    @property
    def suffixes(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(suffix.lower() for suffix in self.own.suffixes)

    def options(self) -> dict[str, Any]:
        return {"format": self.own.name, "options": self.own_options or None}

    def scan(self, read: Read, offset: int, layout: Any) -> Iterator[Chunk]:
        data, missing = b"", 0
        while more := read(max(missing, CHUNK_BYTES)):
            data, edges = data + more, [0]
            while (at := edges[-1]) < len(data):
                size = self._size(data, at, offset)
                if size is None or at + size > len(data):
                    break
                edges.append(at + size)
            if at:
                spans = np.array(edges, dtype=np.int64)
                yield Chunk(offset, data, spans[:-1], spans[1:])
            data, offset = data[at:], offset + at
            # Doubling keeps the rescans of one long record linear.
            missing = min(len(data), self.max_record_bytes - len(data))
        if data:
            raise Malformed(
                f"the file is cut off, or is not {self.own.name}: it ends {len(data)} bytes into "
                f"the record at byte {offset}"
            )

    def _size(self, data: bytes, at: int, offset: int) -> int | None:
        look = _FIRST_LOOK
        try:
            while (size := self.own.record_size(data[at : at + look])) is None:
                if at + look >= len(data):
                    break
                look *= 4
        except ValueError as error:
            raise Malformed(
                f"there is no {self.own.name} record at byte {offset + at} ({error}); the file is "
                "damaged, or in another format"
            ) from error
        if size is not None and (type(size) is not int or size < 1):
            size = checks.integer(f"the result of {type(self.own).__name__}.record_size", size)
        if (size or len(data) - at) > self.max_record_bytes:
            raise self.too_long(offset + at, f", at byte {offset + at}")
        return size

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        decode = self.own.decode
        for record in records:
            try:
                item = decode(bytes(record))
            except ValueError as error:
                item = reject(f"bad {self.own.name} record: {error}")
            yield item


def _bytes_as_text(value: Any) -> str:
    if not isinstance(value, bytes):
        raise TypeError(f"one is a {type(value).__name__}")
    return repr(value)
