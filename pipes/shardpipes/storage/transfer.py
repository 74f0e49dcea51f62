"""Downloading a remote file's bytes, and resuming where a failure interrupted them."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from math import inf
from pathlib import Path
from typing import Any

from shardpipes.errors import DataError
from shardpipes.storage.files import ByteRange
from shardpipes.storage.filesystems import FsspecFile
from shardpipes.storage.responses import CHANGED, UnusableResponse
from shardpipes.storage.retries import TIMEOUT, Retrier
from shardpipes.storage.s3 import S3Object
from shardpipes.storage.urls import is_web, without_query
from shardpipes.storage.web import HttpFile


def backend_for(
    url: str, options: Mapping[str, Any], size: int | None = None, version: str = "", name: str = ""
) -> HttpFile | FsspecFile:
    """Return the object that reads `url`, by its protocol.

    HTTP options other than `headers` are meant for aiohttp, so with them HTTP goes through fsspec.
    """
    if is_web(url) and options.keys() <= {"headers", TIMEOUT}:
        headers, timeout = options.get("headers") or {}, options.get(TIMEOUT)
        return HttpFile(url, headers, size, version, name or without_query(url), timeout)
    return (S3Object if url.startswith("s3://") else FsspecFile)(url, options, size, version)


def stream_range(
    byte_range: ByteRange, options: Mapping[str, Any], *, skip: bool = False, seconds: float = inf
) -> Generator[bytes, None, None]:
    """Yield exactly the bytes of `byte_range`, retrying for at most `seconds`.

    If the server ignores range requests, this raises `RangesUnsupported`, or, with `skip`, drops
    the bytes before the range.
    """
    file, start, stop = byte_range
    retrier = Retrier(file.url, options, listed=True, seconds=seconds)
    return _resumed(
        backend_for(file.url, options, file.size, file.version, file.name),
        start,
        stop,
        skip,
        retrier,
    )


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
            if not out.tell() or retrier.unusable:
                partial.unlink(missing_ok=True)
            raise


def _resumed(
    source: HttpFile | FsspecFile, start: int, stop: int | None, skip: bool, retrier: Retrier
) -> Generator[bytes, None, None]:
    """Yield the bytes from `start` up to `stop`, and request the rest again after a failure."""
    offset = start
    while offset != stop:
        try:
            with closing(source.chunks(offset, stop, skip or offset > start)) as chunks:
                for chunk in chunks:
                    end = offset + len(chunk)
                    # Check that the response ends before yielding its last bytes, so that a file
                    # that has grown never looks complete.
                    if stop is not None and end >= stop and (end > stop or next(chunks, b"")):
                        raise UnusableResponse(f"it has more than {stop} bytes: {CHANGED}")
                    retrier.record_success()
                    offset = end
                    yield chunk
            if stop in (None, offset):
                return
            raise ConnectionError(f"the response was cut off at byte {offset} of {stop}")
        except Exception as error:
            failure = retrier.wait(error)
        if failure:
            raise failure
