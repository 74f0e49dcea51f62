"""Downloading a remote file's bytes, and resuming where a failure interrupted them."""

import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from math import inf
from pathlib import Path
from typing import Any, TypeAlias

from shardpipes.errors import DataError
from shardpipes.storage.files import ByteRange, File
from shardpipes.storage.filesystems import FsspecFile
from shardpipes.storage.hub.addresses import address_of
from shardpipes.storage.hub.reading import HubObject
from shardpipes.storage.responses import FileChangedError
from shardpipes.storage.retries import Retrier
from shardpipes.storage.s3 import S3Object
from shardpipes.storage.urls import is_web
from shardpipes.storage.web import HttpFile

Backend: TypeAlias = HttpFile | HubObject | FsspecFile


def backend_for(url: str, options: Mapping[str, Any], listed: File | None = None) -> Backend:
    """Return the object that reads `url`, by its protocol. `listed` is what is known of it."""
    if address_of(url):
        return HubObject(url, options, listed)
    size, version, name = (listed.size, listed.version, listed.name) if listed else (None, "", "")
    if is_web(url):
        return HttpFile(url, options, size, version, name)
    return (S3Object if url.startswith("s3://") else FsspecFile)(url, options, size, version)


def stream_range(
    byte_range: ByteRange, options: Mapping[str, Any], *, skip: bool = False, seconds: float = inf
) -> Generator[bytes, None, None]:
    """Yield exactly the bytes of `byte_range`, retrying for at most `seconds`.

    If the server ignores range requests, this raises `RangeIgnoredError`, or, with `skip`, drops
    the bytes before the range.
    """
    file, start, stop = byte_range
    retrier = Retrier(file.url, options, listed=True, seconds=seconds)
    return _resumed(backend_for(file.url, options, file), start, stop, skip, retrier)


def read_url(url: str, options: Mapping[str, Any]) -> bytes:
    """Return the current content of `url`, whatever its size."""
    return b"".join(_resumed(backend_for(url, options), 0, None, True, Retrier(url, options)))


def download(url: str, partial: Path, report: Callable[[int], object], seconds: float) -> None:
    """Download `url` to `partial`, after the bytes that are already there.

    `report` receives the size so far. The caller holds the file's lock.
    """
    with partial.open("ab") as out:
        start, retrier = out.tell(), Retrier(url, {}, seconds=seconds)
        try:
            for chunk in _resumed(backend_for(url, {}), start, None, True, retrier):
                out.write(chunk)
                report(out.tell())
        except DataError:
            # Bytes of another version, or past the file's end, would fail every later try too.
            if not out.tell() or retrier.invalidates:
                partial.unlink(missing_ok=True)
            raise


def _resumed(
    source: Backend, start: int, stop: int | None, skip: bool, retrier: Retrier
) -> Generator[bytes, None, None]:
    """Yield the bytes from `start` up to `stop`, and request the rest again after a failure.

    If the server gives no version, the request goes back to `start`, to see that the bytes that
    were yielded are still the file's.
    """
    offset, checksum = start, None  # the checksum is of those bytes
    while offset != stop:
        try:
            first = offset if checksum is None else start
            with closing(source.chunks(first, stop, skip or offset > start)) as chunks:
                for chunk in _after(chunks, offset - first, checksum or 0):
                    end = offset + len(chunk)
                    # Check that the response ends before yielding its last bytes, so that a file
                    # that has grown never looks complete.
                    if stop is not None and end >= stop and (end > stop or next(chunks, b"")):
                        raise FileChangedError(f"it has more than {stop} bytes")
                    retrier.record_success()
                    if checksum is not None or (offset == start and not source.versioned):
                        checksum = zlib.crc32(chunk, checksum or 0)
                    offset = end
                    yield chunk
            if stop in (None, offset):
                return
            raise ConnectionError(f"the response was cut off at byte {offset} of {stop}")
        except Exception as error:
            failure = retrier.wait(error)
        if failure:
            raise failure


def _after(chunks: Iterator[bytes], count: int, checksum: int) -> Iterator[bytes]:
    """Yield what follows the first `count` bytes, or raise if those have another `checksum`."""
    found, chunk = 0, b""
    while count:
        if not (chunk := next(chunks, b"")):
            raise ConnectionError("the response was cut off earlier than the one before")
        repeated, chunk = chunk[:count], chunk[count:]
        found, count = zlib.crc32(repeated, found), count - len(repeated)
        if not count and found != checksum:
            raise FileChangedError
    if chunk:
        yield chunk
    yield from chunks
