"""Parsing a field that names media: bytes, a path, or a dict with one of them and a time span."""

import io
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from shardpipes.errors import DataError
from shardpipes.storage.urls import is_url

# A manifest rounds its times, and tools differ on whether a lossy file's padding counts.
ROUNDED_SECONDS = 0.25


class OffsetBesideError(DataError):
    """A sample has an "offset" beside its media field, and the program has to say what it means."""


@dataclass(frozen=True)
class Segment:
    """A media file, and the stretch of it that is wanted, in seconds from its start."""

    file: bytes | Path = field(repr=False)
    offset: float = 0.0
    duration: float | None = None  # None is up to the end

    @classmethod
    def of(cls, value: Any, root: Path, timed: bool = True) -> "Segment | None":
        """Parse a field's value, or return None for an empty one.

        A relative path starts at `root`. "offset" and "duration" are read only if `timed` is set.
        """
        cell: Mapping[str, Any] = {}
        if isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:
            cell, value = value, _bytes_or_path(value)
        if value is None:
            return None
        if not timed:
            return cls(_file(value, root))
        return cls(_file(value, root), _seconds(cell, "offset") or 0.0, _seconds(cell, "duration"))

    @property
    def is_whole(self) -> bool:
        """Whether the whole file is wanted."""
        return not self.offset and self.duration is None

    def read(self) -> bytes:
        """Return the bytes of the whole file."""
        return self.file if isinstance(self.file, bytes) else self.file.read_bytes()

    def open(self) -> io.BytesIO | io.FileIO:
        """Open the whole file, unbuffered."""
        return io.BytesIO(self.file) if isinstance(self.file, bytes) else io.FileIO(self.file)


def check_no_span_beside(sample: Mapping[str, Any], seconds: float = math.inf) -> None:
    """Raise if a sample's own "offset" may mean a segment of a file that is decoded whole.

    It may as well say where a clip was cut from, as it must if the file's length in `seconds` is
    the sample's "duration".
    """
    offset, duration = sample.get("offset"), sample.get("duration")
    if not isinstance(offset, Real):
        return
    if any(isinstance(value, Mapping) and "offset" in value for value in sample.values()):
        return
    if isinstance(duration, Real) and seconds < math.inf:
        is_part = seconds > float(duration) + ROUNDED_SECONDS
    else:
        is_part = 0 < float(offset) < seconds
    if is_part:
        raise OffsetBesideError(
            f"the sample has 'offset' {offset} beside it, but only an offset inside the field "
            'selects a segment. For the segment, map the field to {"path": path, "offset": '
            'row["offset"], "duration": row.get("duration")}. For the whole file, map it to '
            '{"path": path, "offset": 0}. Bytes go under "bytes" in place of "path"'
        )


def _bytes_or_path(cell: Mapping[str, Any]) -> Any:
    """Return the bytes, or else the path, from a Hugging Face `{"bytes", "path"}` dict."""
    data, path = cell.get("bytes"), cell.get("path")
    if isinstance(data, list) or isinstance(path, list):
        raise TypeError("it is a column of a batch; call decode before batch")
    if data is None and "array" in cell:
        raise TypeError("it is decoded already, and has its values under 'array'")
    return path if data is None else data


def _file(value: Any, root: Path) -> bytes | Path:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, str | os.PathLike):
        raise TypeError(
            f"it holds a {type(value).__name__}, and not bytes, a path, or a dict of them. If "
            "Hugging Face datasets has decoded it, cast the column to a type with decode=False"
        )
    if is_url(os.fspath(value)):
        raise ValueError("it is a URL, and decode opens only local files; fetch it in a map")
    return root / Path(value).expanduser()


def _seconds(cell: Mapping[str, Any], key: str) -> float | None:
    """Return the offset or the duration. A table's rows have None where they state none."""
    if (value := cell.get(key)) is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"its {key!r} must be a number of seconds, not {value!r:.100}")
    seconds = float(value)
    if not 0 <= seconds < math.inf or (key == "duration" and not seconds):
        least = "above 0" if key == "duration" else "of at least 0"
        raise ValueError(f"its {key!r} must be a finite number of seconds {least}, not {value}")
    return seconds
