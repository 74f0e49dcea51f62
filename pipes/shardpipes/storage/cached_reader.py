"""Reading a byte range of a remote file through the disk cache.

One thread on the machine downloads the range into a partial file, and renames that file when it is
complete. Any number of readers, in any process, read it meanwhile. Other machines that share the
folder see only complete files, as NFS may show them zeros in a file that is growing.

A partial file only grows, and only by bytes of the version that was listed. So the bytes in a
reader's open file are always correct, even if the writer dies or the cache is deleted.
"""

import errno
import hashlib
import os
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, BinaryIO

from shardpipes.errors import DataError
from shardpipes.storage import background, eviction
from shardpipes.storage.cache import BeingWritten, cache_root, machine, partial_for, writer_slot
from shardpipes.storage.files import ByteRange
from shardpipes.storage.old_copies import delete_old_copies
from shardpipes.storage.responses import CHANGED, RangeIgnoredError
from shardpipes.storage.transfer import stream_range
from shardpipes.storage.uncached_reader import UncachedReader

# How often a waiting reader tries to take the download over, in case its writer has stopped.
_TAKE_OVER_SECONDS = 0.1
# A prefetch stops retrying soon. It leaves a long outage to the reader, which can report it.
_PREFETCH_RETRY_SECONDS = 2


def cache_path(byte_range: ByteRange) -> Path:
    """Return the path of a range's complete cache file. Eviction reads the size from its name."""
    file = byte_range.file
    part = () if byte_range.whole else (file.size, byte_range.start)
    key = (file.cache_url, file.version, *part)
    identity = hashlib.sha256(ascii(key).encode()).hexdigest()
    return cache_root() / "remote" / f"{identity[:40]}-{byte_range.size}"


def _on_this_machine(target: Path) -> Path:
    """Return the path after which this machine's locks and partial files for `target` are named."""
    return target.with_name(f"{target.name}.{machine()}")


def _size_of(path: Path) -> int:
    """Return the size of the file at `path`, or -1 if there is none."""
    try:
        return path.stat().st_size
    except OSError:
        return -1


def is_finished(byte_range: ByteRange) -> bool:
    """Whether all of the range is in the cache."""
    return _size_of(cache_path(byte_range)) == byte_range.size


def cached_bytes(byte_range: ByteRange) -> int:
    """Return how many bytes of the range have been downloaded so far."""
    target = cache_path(byte_range)
    return max(_size_of(partial_for(_on_this_machine(target))), _size_of(target), 0)


def open_finished(byte_range: ByteRange) -> BinaryIO | None:
    """Open the range's cache file and mark it as used, or return None if it is incomplete."""
    path = cache_path(byte_range)
    with suppress(OSError):
        stream = path.open("rb")
        if os.fstat(stream.fileno()).st_size == byte_range.size:
            eviction.mark_used(path)
            return stream
        stream.close()
    return None


@dataclass(frozen=True)
class CacheWriter:
    """The download of one byte range to `target`, its path in the cache."""

    byte_range: ByteRange
    target: Path
    options: Mapping[str, Any] = field(repr=False)
    limit: int | None  # the user's cache_limit

    def prefetch(self) -> None:
        """Download the range before any reader needs it."""
        with suppress(BeingWritten):
            self.write(lambda out: None, lambda: True, ahead=True)

    def write(
        self, on_open: Callable[[BinaryIO], object], keep_going: Callable[[], bool], *, ahead: bool
    ) -> None:
        """Complete the cache file, or raise `BeingWritten`.

        `on_open` receives the partial file once it is open. The download stops early when
        `keep_going` returns false. `ahead` marks a prefetch.
        """
        target, size, file = self.target, self.byte_range.size, self.byte_range.file
        with writer_slot(_on_this_machine(target), wait=False) as slot:
            partial = partial_for(_on_this_machine(target), slot)
            if _size_of(target) == size:
                return
            # Without a version, the bytes that a killed process left may be of other content.
            if not file.version or _size_of(partial) > size:
                partial.unlink(missing_ok=True)
            missing = size - max(_size_of(partial), 0)
            if not eviction.make_room(partial, size, missing, self.limit, ahead=ahead):
                return
            with open(os.open(partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0) as out:
                on_open(out)
                try:
                    finished = self._fill(out, partial, keep_going, ahead)
                finally:
                    still_linked = _is_same_file(out, partial)
                    if still_linked and not _size_of(partial):
                        partial.unlink(missing_ok=True)
            if _size_of(target) == size:
                # Another writer was quicker. Replacing its file would break a reader on NFS.
                partial.unlink(missing_ok=True)
            elif finished and still_linked:
                eviction.mark_used(partial, unread=ahead)
                delete_old_copies(file, target)
                partial.replace(target)

    def _fill(
        self, out: BinaryIO, partial: Path, keep_going: Callable[[], bool], ahead: bool
    ) -> bool:
        """Append the missing bytes to `out`, and return whether it is complete."""
        byte_range, written_to = self.byte_range, out.seek(0, os.SEEK_END)
        rest = byte_range._replace(start=byte_range.start + written_to)
        seconds, checked_at = _PREFETCH_RETRY_SECONDS if ahead else inf, written_to
        with closing(
            stream_range(rest, self.options, skip=byte_range.whole, seconds=seconds)
        ) as chunks:
            for chunk in chunks:
                if os.fstat(out.fileno()).st_size < written_to:
                    return False  # the file was truncated, and writing more would leave a hole
                rest_of_chunk = memoryview(chunk)
                while rest_of_chunk:
                    written = os.pwrite(out.fileno(), rest_of_chunk, written_to)
                    written_to, rest_of_chunk = written_to + written, rest_of_chunk[written:]
                if (missing := byte_range.size - written_to) and not keep_going():
                    return False
                if missing and written_to - checked_at >= eviction.ROOM_CHECK_BYTES:
                    checked_at = written_to
                    if not eviction.make_room(partial, byte_range.size, missing, None, ahead=ahead):
                        return False
        return True


class CachedReader:
    """A reader of one byte range from the cache. It starts the download if none is running.

    If the disk has no room for the download, it streams the rest of the range.
    """

    def __init__(
        self, byte_range: ByteRange, options: Mapping[str, Any], limit: int | None
    ) -> None:
        self.byte_range, self._target = byte_range, cache_path(byte_range)
        self._writer = CacheWriter(byte_range, self._target, options, limit)
        self._stream = open_finished(byte_range)
        self._followed: Path | None = None  # the partial file of another writer
        # For a file with no version: how far it was read, and the size and checksum of the bytes
        # that came from an earlier download, which the open file must repeat.
        self._read_to = 0
        self._earlier: tuple[int, int] | None = None
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._uncached: UncachedReader | None = None  # is set along with a lack of room
        self._last_attempt, self._write_errors, self._closed = -inf, 0, False

    def read(self, offset: int, max_bytes: int) -> bytes:
        """Return 1 to `max_bytes` bytes from `offset` in the remote file, once they are cached."""
        offset, pause = offset - self.byte_range.start, 0.0005
        while True:
            writing = self._thread is not None and self._thread.is_alive()
            if data := self._available(offset, max_bytes):
                self._read_to = max(self._read_to, offset + len(data))
                if self._thread and offset + len(data) == self.byte_range.size:
                    self._thread.join()  # or the process could exit before the file is renamed
                return data
            if failure := None if writing else self._failure:
                # Without a version, streamed bytes might not belong to those that were read.
                if self._uncached and (self.byte_range.file.version or not self._read_to):
                    with suppress(RangeIgnoredError):
                        return self._uncached.read(self.byte_range.start + offset, max_bytes)
                self._failure = self._uncached = None
                raise failure
            if not writing and self._last_attempt > -inf and self._reopen():
                continue
            if not writing and time.monotonic() - self._last_attempt > _TAKE_OVER_SECONDS:
                self._start_download()
                continue
            time.sleep(pause := min(pause * 1.3, 0.01))

    def close(self) -> None:
        self._closed = True
        if self._uncached:
            self._uncached.close()
        if self._stream:
            self._stream.close()
            if self._last_attempt > -inf:
                eviction.mark_used(self._target)  # a prefetched file no longer counts as unread

    def _available(self, offset: int, max_bytes: int) -> bytes:
        """Return the bytes from `offset` that have arrived in the open file."""
        if not self._stream:
            return b""
        if self._earlier:
            size, checksum = self._earlier
            if os.fstat(self._stream.fileno()).st_size < size:
                return b""
            if _checksum(self._stream, size) != checksum:
                raise DataError(f"can't read {self.byte_range.file}: {CHANGED}")
            self._earlier = None
        return os.pread(self._stream.fileno(), max_bytes, offset)

    def _reopen(self) -> bool:
        """Open the file that is in the cache, and return whether it replaced the open file."""
        size = self.byte_range.size
        for path, least in ((self._target, size), (self._followed, 1)):
            if path and least <= _size_of(path) <= size:
                if self._stream and _is_same_file(self._stream, path):
                    return False
                with suppress(FileNotFoundError):
                    self._use(path.open("rb"))
                    return True
        return False

    def _use(self, stream: BinaryIO) -> None:
        if self._stream:
            if not (self.byte_range.file.version or self._earlier):
                self._earlier = self._read_to, _checksum(self._stream, self._read_to)
            self._stream.close()
        self._stream = stream

    def _start_download(self) -> None:
        """Try to become the writer, and wait until the partial file is open or the try ends."""
        settled, self._followed = threading.Event(), None
        self._thread = background.start(self._write, settled)
        settled.wait()
        self._last_attempt = time.monotonic()

    def _write(self, settled: threading.Event) -> None:
        """Run the download, in a background thread. A failure is kept for `read` to raise."""
        slots, has_slot = background.unattended_slots(), False

        def on_open(out: BinaryIO) -> None:
            self._use(os.fdopen(os.dup(out.fileno()), "rb", buffering=0))
            settled.set()

        def keep_going() -> bool:
            nonlocal has_slot
            # Continue after the reader is closed, if a slot is free: a reader that wanted only
            # the start of a file is likely to come back.
            if self._closed and not has_slot:
                stack.close()
                if not (has_slot := slots.acquire(blocking=False)):
                    return False
                stack.callback(slots.release)
            return True

        try:
            with ExitStack() as stack:
                stack.enter_context(background.urgent())
                self._writer.write(on_open, keep_going, ahead=False)
        except BeingWritten as other:
            self._followed = other.partial
        except OSError as error:
            self._write_errors += 1
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._uncached = UncachedReader(self.byte_range, self._writer.options, skip=False)
            if not isinstance(error, FileNotFoundError) or self._write_errors > 3:
                self._failure = DataError(
                    f"can't write {self.byte_range.file} to the cache {cache_root()}: "
                    f"{error.strerror}; set SHARDPIPES_CACHE to another folder, "
                    "or pass cache_limit=0 to store nothing"
                )
        except Exception as error:
            self._failure = error
        finally:
            settled.set()


def _checksum(stream: BinaryIO, size: int) -> int:
    """Return the CRC of the first `size` bytes of an open file."""
    checksum, step = 0, 1 << 20
    for at in range(0, size, step):
        checksum = zlib.crc32(os.pread(stream.fileno(), min(step, size - at), at), checksum)
    return checksum


def _is_same_file(stream: BinaryIO, path: Path) -> bool:
    """Whether `path` still names the file that `stream` has open."""
    try:
        return os.path.samestat(os.fstat(stream.fileno()), path.stat())
    except FileNotFoundError:
        return False
