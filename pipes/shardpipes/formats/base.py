"""`Format`, the contract of every file format whose files are a sequence of records.

Reading has two steps. `scan` finds where the records are, without parsing them. shardpipes then
counts, indexes, shuffles and shards those byte ranges, and calls `parse` only on the records
that a worker needs. `formats/table.py` lists the formats.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, ClassVar, NamedTuple, TypeAlias

from shardpipes import checks
from shardpipes.order.keys import Positions

MAX_RECORD_BYTES = 256 << 20
CHUNK_BYTES = 1 << 20

# Returns at most that many bytes of the decompressed file, and b"" at its end.
Read: TypeAlias = Callable[[int], bytes]
Record: TypeAlias = bytes | memoryview
# Called with the cause when a record is bad. It raises, or returns what to yield for that record.
Reject: TypeAlias = Callable[[str], Any]


@dataclass(frozen=True)
class Format:
    """A record format, together with the reader's arguments, which are its fields.

    A subclass is a frozen dataclass that sets `reader` and implements `scan` and `parse`. The rest
    is optional. An instance is pickled for workers and shared by threads, so it keeps no state.
    """

    max_record_bytes: int

    # The function in `readers.py`. States, counts and indexes store this name; never change it.
    reader: ClassVar[str]
    # In lower case. A folder gives only its files that end in one of these; empty means all files.
    suffixes: ClassVar[tuple[str, ...]] = ()
    # Whether errors give a line number, and not a byte offset.
    has_lines: ClassVar[bool] = False
    # Whether zeros follow the last record, so that a file can gain a record and keep its size.
    padded: ClassVar[bool] = False
    # Raised whenever `scan` finds other records in some file, so that cached indexes are rebuilt.
    scan_version: ClassVar[int] = 1
    # Whether a valid file may start with the magic bytes of gzip or another compression.
    may_look_compressed: ClassVar[bool] = False
    # True for a subclass that implements `layout`; `__init_subclass__` sets it.
    has_layout: ClassVar[bool] = False

    def scan(self, read: Read, offset: int, layout: Any) -> Iterator["Chunk"]:
        """Find every record from `offset` to the end of the file, and yield them in order.

        `read` starts at `offset`, which is 0 or the start of a record. Read about `CHUNK_BYTES` at
        a time, and yield no chunk without records. The records found must not depend on where the
        reads end. Raise `Malformed` if the file is cut off or damaged, and `self.too_long(...)`
        before holding much more than `max_record_bytes` of one record.

        A scan may start at any record, so a record's span must include its length prefix or header.

        `layout` is the result of `self.layout`, or the `File` if the format has no such method.
        """
        raise NotImplementedError

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        """Yield exactly one sample for each record; for a bad record, yield `reject(cause)`.

        Records come from any file, in any order, and `layouts` has the layout for each. Take one
        record at a time, because `reject` blames the last one taken. A record may be a memoryview
        of a large buffer, so copy the bytes that the sample keeps.
        """
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """Return the arguments that decide where the records are, as JSON values.

        Counts, indexes and states store them, and fit only a reader whose options are the same.
        """
        return {}

    def layout(self, read: Read, name: str) -> Any:
        """Return what `scan` and `parse` need from the top of the file `name`, such as a header.

        `read` starts at offset 0. The result is cached for each file, and must be picklable.
        """
        raise NotImplementedError

    def reading(self, stream: BinaryIO, offset: int) -> Read:
        """Return the `read` for `scan`, at `offset`. Override it only to convert the bytes."""
        stream.seek(offset)
        return stream.read

    @property
    def recodes(self) -> bool:
        """Whether `reading` converts the bytes, so that offsets are not the stored file's."""
        return False

    def too_long(self, offset: int, hint: str = "") -> "Malformed":
        """Return the error for a record at `offset` that exceeds `max_record_bytes`."""
        return Malformed(
            f"a record is longer than max_record_bytes={self.max_record_bytes}{hint}", offset
        )

    def __post_init__(self) -> None:
        """Check the reader's arguments. An override calls this first."""
        checks.integer("max_record_bytes", self.max_record_bytes)

    def __init_subclass__(cls) -> None:
        cls.has_layout = cls.layout is not Format.layout


class Chunk(NamedTuple):
    """Consecutive whole records of one file. Record `i` is `data[starts[i]:ends[i]]`."""

    offset: int  # where `data` starts in the file
    data: bytes
    starts: Positions
    ends: Positions

    def records(self, chosen: Positions | slice) -> list[bytes]:
        """Return copies of the records with these indexes in the chunk."""
        spans = map(slice, self.starts[chosen].tolist(), self.ends[chosen].tolist())
        return list(map(self.data.__getitem__, spans))


class Malformed(Exception):
    """An error in a file's structure, at byte `offset`. `on_error="skip"` does not skip it.

    `RecordFiles` turns it into a `DataError` that names the file and the line.
    """

    def __init__(self, cause: str, offset: int | None = None) -> None:
        super().__init__(cause)
        self.offset = offset


def read_record(stream: IO[bytes]) -> bytes:
    """Read all of `stream` as one record, and raise as soon as it exceeds `MAX_RECORD_BYTES`."""
    content = stream.read(MAX_RECORD_BYTES + 1)
    if len(content) > MAX_RECORD_BYTES:
        raise ValueError(f"it holds a record of more than {MAX_RECORD_BYTES} bytes")
    return content
