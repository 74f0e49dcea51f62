"""Opening listed files, the remote ones through the disk cache."""

import io
import os
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, cast

from shardpipes import checks
from shardpipes.errors import DataError, warn
from shardpipes.storage import background, copies
from shardpipes.storage.files import File, Piece
from shardpipes.storage.ranges import Arriving, Part, Pieced, Ranges
from shardpipes.storage.replies import CHANGED, NoRanges
from shardpipes.storage.transfer import streamed
from shardpipes.storage.uncached_reader import Flow

# The files that this process has taken whole, for want of ranges.
_taken_whole: set[File] = set()


@dataclass(frozen=True)
class Store:
    """How to reach remote files, and how many bytes of them the cache may hold."""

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
        """The file's bytes as stored. A remote file is read as it arrives, once per machine."""
        if not file.remote:
            try:
                return open(file.url, "rb")
            except OSError as error:
                raise _unreadable(file, error) from None
        if finished := self._finished(file):
            return finished
        whole = Piece.of(file)
        if self.cache_limit == 0:
            raw = Pieced(file, partial(Flow, options=self._options, skip=True))
        else:
            raw = Arriving(file, self._part, partial(copies.held, whole), self.prefetch)
        return io.BufferedReader(raw, 1 << 16)

    def open_ranges(self, file: File, spans: Iterable[tuple[int, int]] = ()) -> BinaryIO:
        """As `open`, but only what is read is transferred, and each of `spans` as a unit."""
        if not file.remote:
            return self.open(file)
        return self._finished(file) or cast(
            BinaryIO, Ranges(file, self._part, spans, partial(self._without_ranges, file))
        )

    def fetch(self, file: File, start: int, stop: int) -> bytes:
        """Exactly these bytes, which are not stored."""
        if not 0 <= start <= stop <= file.size:
            raise DataError(f"{file} has {file.size} bytes, so not those from {start} to {stop}")
        if not file.remote:
            return _local_range(file, start, stop)
        if finished := self._finished(file):
            with finished:
                finished.seek(start)
                if len(data := finished.read(stop - start)) == stop - start:
                    return data
        with suppress(NoRanges):
            return b"".join(streamed(Piece(file, start, stop), self._options))
        self._without_ranges(file)
        parts = []
        with closing(self._part(Piece.of(file))) as whole:
            whole.read(file.size - 1, 1)  # a transfer that stopped would start again from the top
            while start < stop:
                parts.append(whole.read(start, stop - start))
                start += len(parts[-1])
        _taken_whole.add(file)
        return b"".join(parts)

    def prefetch(self, wanted: Iterable[File | Piece]) -> None:
        """Start to transfer these, in order, as far as they fit in the cache."""
        total = 0
        for one in wanted:
            piece = Piece.of(one) if isinstance(one, File) else one
            if not piece.file.remote:
                continue
            total += piece.size
            if self.cache_limit is not None and total > self.cache_limit:
                return
            if piece.size and not any(map(copies.is_finished, {piece, Piece.of(piece.file)})):
                writer = copies.Writer(
                    piece, copies.path_of(piece), self._options, self.cache_limit
                )
                background.submit(writer.target, writer.write_ahead, piece.size)

    @property
    def _options(self) -> Mapping[str, Any]:
        return self.storage_options or {}

    def _finished(self, file: File) -> BinaryIO | None:
        return None if self.cache_limit == 0 else copies.open_finished(Piece.of(file))

    def _part(self, piece: Piece) -> Part:
        if self.cache_limit == 0:
            return Flow(piece, self._options, skip=False)
        return copies.Copy(piece, self._options, self.cache_limit)

    def _without_ranges(self, file: File) -> None:
        """Allow the whole file in place of a range, unless each range would cost all of it."""
        cause = f"the server of {file} ignores range requests, so the file has to be cached whole"
        if self.cache_limit == 0:
            raise DataError(f"{cause}, which cache_limit=0 forbids") from None
        if self.cache_limit and file in _taken_whole and not copies.held(Piece.of(file)):
            warn(f"{cause}, and it was evicted and is transferred again; raise cache_limit")


def _local_range(file: File, start: int, stop: int) -> bytes:
    try:
        descriptor = os.open(file.url, os.O_RDONLY)
        try:
            data = os.pread(descriptor, stop - start, start)
            # One call gives at most 2 GiB.
            while (at := start + len(data)) < stop and (
                more := os.pread(descriptor, stop - at, at)
            ):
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
