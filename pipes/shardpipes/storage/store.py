"""Opening listed files. Remote files are read through the disk cache."""

import io
import os
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, cast

from shardpipes import checks
from shardpipes.errors import DataError, warn
from shardpipes.storage import background, old_copies
from shardpipes.storage.cached_reader import (
    CachedReader,
    CacheWriter,
    cache_path,
    cached_bytes,
    is_finished,
    open_finished,
)
from shardpipes.storage.files import ByteRange, File, HubFile
from shardpipes.storage.hub.reading import HubObject
from shardpipes.storage.responses import CHANGED, RangeIgnoredError
from shardpipes.storage.streams import DownloadingStream, PartialStream, RangeReader, RemoteStream
from shardpipes.storage.transfer import stream_range
from shardpipes.storage.uncached_reader import UncachedReader

READ_BINARY = os.O_RDONLY | getattr(os, "O_BINARY", 0)  # Windows would convert line ends

_FOOTER_BYTES = 1 << 16  # as much as readers take of a file's head or end
_MOST_CACHED_FETCH_BYTES = 1 << 20
_MOST_PLAIN_HUB_BYTES = 10 << 20  # The Hub keeps larger files on another host.

# The files that this process has downloaded whole, because their servers ignore range requests.
_downloaded_whole: set[File] = set()


@dataclass(frozen=True)
class Store:
    """An opener of listed files, which holds a reader's `storage_options` and `cache_limit`."""

    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)
    cache_limit: int | None = None

    def __post_init__(self) -> None:
        options = self.storage_options
        if options is not None:
            if not isinstance(options, Mapping):
                raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
            object.__setattr__(self, "storage_options", dict(options))
        limit = checks.optional_integer("cache_limit, in bytes,", self.cache_limit, 0)
        object.__setattr__(self, "cache_limit", limit)

    def open(self, file: File) -> BinaryIO:
        """Open a file, without decompressing it.

        A remote file is downloaded once per machine, and can be read during the download.
        """
        if not file.remote:
            try:
                return open(file.url, "rb")
            except OSError as error:
                raise _unreadable(file, error) from None
        if cached := self._open_cached(file):
            return cached
        whole = ByteRange.of(file)
        if self.cache_limit == 0:
            raw = RemoteStream(file, partial(UncachedReader, options=self._options, skip=True))
        else:
            raw = DownloadingStream(file, self._reader, partial(cached_bytes, whole), self.prefetch)
        return io.BufferedReader(raw, 1 << 16)

    def open_ranges(self, file: File, spans: Iterable[tuple[int, int]] = ()) -> BinaryIO:
        """Like `open`, but download only what is read. Each of `spans` is one request."""
        if not file.remote:
            return self.open(file)
        if cached := self._open_cached(file):
            return cached
        self._share_link(file)
        return cast(
            BinaryIO, PartialStream(file, self._reader, spans, partial(self._check_fallback, file))
        )

    def fetch(self, file: File, start: int, stop: int, *, may_download: bool = True) -> bytes:
        """Return the bytes from `start` up to `stop`.

        If the server ignores range requests, the whole file is downloaded, or without
        `may_download` this raises `DataError`. Otherwise only some reads of the Hub are cached.
        """
        if not 0 <= start <= stop <= file.size:
            raise DataError(
                f"can't read bytes {start} to {stop} of {file}, which has {file.size} bytes"
            )
        if not file.remote:
            return _local_range(file, start, stop)
        if cached := self._open_cached(file):
            with cached:
                cached.seek(start)
                if len(data := cached.read(stop - start)) == stop - start:
                    return data
        if stop - start == file.size:
            self._share_link(file)
        with suppress(RangeIgnoredError):
            if self.cache_limit != 0 and (kept := _kept_of_hub(file, start, stop, may_download)):
                return self._through_cache(kept, start, stop)
            return b"".join(stream_range(ByteRange(file, start, stop), self._options))
        if not may_download:
            raise DataError(f"the server of {file} ignores range requests")
        self._check_fallback(file)
        data = self._through_cache(ByteRange.of(file), start, stop)
        _downloaded_whole.add(file)
        return data

    def prefetch(self, wanted: Iterable[File | ByteRange]) -> None:
        """Queue downloads of these files or ranges, in order, as far as they fit in the cache."""
        total = 0
        for target in wanted:
            byte_range = ByteRange.of(target) if isinstance(target, File) else target
            if not byte_range.file.remote:
                continue
            total += byte_range.size
            if self.cache_limit is not None and total > self.cache_limit:
                return
            covering = {byte_range, ByteRange.of(byte_range.file)}
            if byte_range.size and not any(map(is_finished, covering)):
                path = cache_path(byte_range)
                writer = CacheWriter(byte_range, path, self._options, self.cache_limit)
                background.submit(writer.target, writer.prefetch, byte_range.size)

    def keep_copies(self, files: Iterable[File]) -> None:
        """Keep what is cached of these files while this process runs, even if they change."""
        if self.cache_limit != 0:
            old_copies.keep_copies(files)

    @property
    def _options(self) -> Mapping[str, Any]:
        return self.storage_options or {}

    def _open_cached(self, file: File) -> BinaryIO | None:
        """Open the file's cached copy, or return None if there is no complete one."""
        return None if self.cache_limit == 0 else open_finished(ByteRange.of(file))

    def _reader(self, byte_range: ByteRange) -> RangeReader:
        if self.cache_limit == 0:
            return UncachedReader(byte_range, self._options, skip=False)
        return CachedReader(byte_range, self._options, self.cache_limit)

    def _share_link(self, file: File) -> None:
        """Get the job's link for a file of the Hub so small that its head or footer is all of it.

        Every machine reads those. A request for a part of a file shares its link by itself.
        """
        if isinstance(file, HubFile) and file.is_large and 0 < file.size <= _FOOTER_BYTES:
            HubObject(file.url, self._options, file).share_link()

    def _through_cache(self, byte_range: ByteRange, start: int, stop: int) -> bytes:
        """Download `byte_range` to the cache, and return its bytes from `start` up to `stop`."""
        parts = []
        with closing(self._reader(byte_range)) as reader:
            # Wait for the last byte, as an interrupted download would have to start over.
            reader.read(byte_range.stop - 1, 1)
            while start < stop:
                parts.append(reader.read(start, stop - start))
                start += len(parts[-1])
        return b"".join(parts)

    def _check_fallback(self, file: File) -> None:
        """Check that the whole file may be downloaded, as its server ignores range requests.

        Raises if caching is off, and warns if the file was downloaded before and has been evicted.
        """
        cause = f"the server of {file} ignores range requests, so the file has to be cached whole"
        if self.cache_limit == 0:
            raise DataError(f"{cause}, which cache_limit=0 forbids") from None
        if self.cache_limit and file in _downloaded_whole and not cached_bytes(ByteRange.of(file)):
            warn(f"{cause}, but it was evicted and is downloaded again; increase cache_limit")


def _kept_of_hub(file: File, start: int, stop: int, may_download: bool) -> ByteRange | None:
    """Return the range to cache for a `fetch` from the Hub, or None to cache nothing.

    A small file is taken whole, as each of its ranges would count against the quota. Of a large
    one, the head and a state's samples are kept, which a second run needs again.
    """
    if not isinstance(file, HubFile) or start == stop:
        return None
    if not file.is_large and file.size <= _MOST_PLAIN_HUB_BYTES:
        return ByteRange.of(file)
    is_needed_again = (start == 0 or not may_download) and stop - start <= _MOST_CACHED_FETCH_BYTES
    return ByteRange(file, start, stop) if is_needed_again else None


def _local_range(file: File, start: int, stop: int) -> bytes:
    try:
        descriptor = os.open(file.url, READ_BINARY)
        try:
            os.lseek(descriptor, start, os.SEEK_SET)
            data = os.read(descriptor, stop - start)
            # One call gives at most 2 GiB.
            while (left := stop - start - len(data)) and (more := os.read(descriptor, left)):
                data += more
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _unreadable(file, error) from None
    if not file.matches(status) or len(data) != stop - start:
        raise DataError(f"can't read {file}: {CHANGED}")
    return data


def _unreadable(file: File, error: OSError) -> DataError:
    return DataError(f"can't read {file}: {error.strerror}")
