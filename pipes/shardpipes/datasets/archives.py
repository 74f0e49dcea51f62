"""Reading the members of a downloaded archive as streams, without extracting them to disk."""

import io
import posixpath
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from shardpipes.storage.compression import decompressed, strip_compression

# What a download may unpack to: this many times its size, but at least FLOOR_BYTES.
MAX_RATIO = 50
FLOOR_BYTES = 64 << 20
_BUFFER_BYTES = 1 << 16

Members = Iterator[tuple[str, IO[bytes]]]


class _Budget:
    """The bytes that a download may still unpack to, as a guard against zip bombs."""

    def __init__(self, path: Path) -> None:
        self.limit = self.left = max(MAX_RATIO * path.stat().st_size, FLOOR_BYTES)

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise ValueError(f"it unpacks to more than the limit of {self.limit:,} bytes")


class _Metered(io.RawIOBase):
    """A stream that charges what is read to a budget, for content of undeclared size."""

    def __init__(self, stream: IO[bytes], budget: _Budget) -> None:
        self._stream, self._budget = stream, budget

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._budget.spend(len(data))
        buffer[: len(data)] = data
        return len(data)


def members(path: Path, nested: str = "") -> Members:
    """Yield (name, stream) for each regular file in a zip or tar, or for a plain file itself.

    A stream is valid until the next is yielded. A member whose base name is `nested` is itself a
    tar, and its members are yielded in its place.
    """
    budget, name = _Budget(path), strip_compression(path.name)
    with path.open("rb") as file:
        if name.endswith(".zip"):
            yield from _zip_members(file, budget)
        elif name.endswith(".tar"):
            yield from _tar_members(decompressed(file, path.name), budget, nested)
        else:
            metered = _Metered(decompressed(file, path.name), budget)
            yield name, io.BufferedReader(metered, _BUFFER_BYTES)


def _zip_members(file: IO[bytes], budget: _Budget) -> Members:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                budget.spend(member.file_size)
                with archive.open(member) as stream:
                    yield posixpath.normpath(member.filename), stream


def _tar_members(file: IO[bytes], budget: _Budget, nested: str) -> Members:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            if member.isfile():
                budget.spend(member.size)
                name, stream = posixpath.normpath(member.name), archive.extractfile(member)
                assert stream is not None
                if posixpath.basename(name) == nested:
                    yield from _tar_members(decompressed(stream, name), budget, "")  # type: ignore[arg-type]
                else:
                    yield name, stream
