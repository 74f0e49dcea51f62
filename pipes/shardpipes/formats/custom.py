"""User-defined formats: the public `RecordFormat`, and its adapter to the internal `Format`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardpipes import checks
from shardpipes.formats.base import CHUNK_BYTES, Chunk, Format, Malformed, Read, Record, Reject

# How many bytes `record_size` gets on its first call. They are copied, so they are few.
_FIRST_PEEK_BYTES = 256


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
        """The number of bytes in the record that `data` begins with, or None to get more bytes.

        Raise ValueError if no record starts here. That ends the read, even with `on_error="skip"`.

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
    """A `Format` that finds and decodes records with a user's `RecordFormat`."""

    user_format: RecordFormat
    user_options: str  # its `options()` as JSON, taken once, because use may change the instance

    reader = "read_files"
    may_look_compressed = True

    @classmethod
    def of(cls, user_format: RecordFormat, max_record_bytes: int) -> "Custom":
        """Check the user's format, and wrap it."""
        if not isinstance(user_format, RecordFormat):
            raise TypeError(
                "format must be an instance of a subclass of sp.formats.RecordFormat, "
                f"as in MyFormat(), not {user_format!r}"
            )
        class_name, name, suffixes = (
            type(user_format).__name__,
            getattr(user_format, "name", None),
            user_format.suffixes,
        )
        if not (isinstance(name, str) and name):
            raise TypeError(f"{class_name} needs a name, as in name = {class_name.lower()!r}")
        if not isinstance(suffixes, tuple | list) or any(
            str(suffix)[:1] != "." for suffix in suffixes
        ):
            raise TypeError(
                f"{class_name}.suffixes must be a tuple such as ('.rec',), not {suffixes!r}"
            )
        options = user_format.options()
        try:
            text = json.dumps(options, sort_keys=True, default=_bytes_as_text)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"the options of {class_name} are not JSON ({error}); give it an options() method "
                "that returns just the settings that decide where records end"
            ) from None
        return cls(max_record_bytes, user_format, text if options else "")

    @property
    def suffixes(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(suffix.lower() for suffix in self.user_format.suffixes)

    def options(self) -> dict[str, Any]:
        return {"format": self.user_format.name, "options": self.user_options or None}

    def scan(self, read: Read, offset: int, layout: Any) -> Iterator[Chunk]:
        data, wanted_bytes = b"", 0
        while more := read(max(wanted_bytes, CHUNK_BYTES)):
            data, edges = data + more, [0]
            while (start := edges[-1]) < len(data):
                size = self._size(data, start, offset)
                if size is None or start + size > len(data):
                    break
                edges.append(start + size)
            if start:
                spans = np.array(edges, dtype=np.int64)
                yield Chunk(offset, data, spans[:-1], spans[1:])
            data, offset = data[start:], offset + start
            # Doubling the read size keeps the total time to rescan one long record linear.
            wanted_bytes = min(len(data), self.max_record_bytes - len(data))
        if data:
            raise Malformed(
                f"the file is cut off, or is not {self.user_format.name}: it ends {len(data)} "
                f"bytes into the record at byte {offset}"
            )

    def _size(self, data: bytes, start: int, offset: int) -> int | None:
        """Return the size of the record at `data[start]`, or None if `data` is too short."""
        peek_bytes = _FIRST_PEEK_BYTES
        try:
            while (size := self.user_format.record_size(data[start : start + peek_bytes])) is None:
                if start + peek_bytes >= len(data):
                    break
                peek_bytes *= 4
        except ValueError as error:
            raise Malformed(
                f"there is no {self.user_format.name} record at byte {offset + start} ({error}); "
                "the file is damaged, or in another format"
            ) from error
        if size is not None and (type(size) is not int or size < 1):
            size = checks.integer(
                f"the result of {type(self.user_format).__name__}.record_size", size
            )
        if (size or len(data) - start) > self.max_record_bytes:
            raise self.too_long(offset + start, f", at byte {offset + start}")
        return size

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        decode = self.user_format.decode
        for record in records:
            try:
                item = decode(bytes(record))
            except ValueError as error:
                item = reject(f"bad {self.user_format.name} record: {error}")
            yield item


def _bytes_as_text(value: Any) -> str:
    if not isinstance(value, bytes):
        raise TypeError(f"an option is a {type(value).__name__}")
    return repr(value)
