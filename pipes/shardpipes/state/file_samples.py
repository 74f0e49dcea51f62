"""Sampling the bytes of files, to tell them from other files with the same names and sizes.

Modification times and ETags would be cheaper, but they change when the same data is copied, and a
state must still load then. Which bytes are read is part of the state format.
"""

import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import groupby
from operator import itemgetter

from shardpipes.errors import DataError
from shardpipes.formats.files import check_unchanged
from shardpipes.order.keys import derive
from shardpipes.storage.daemon_pool import DaemonPool
from shardpipes.storage.files import File
from shardpipes.storage.store import Store

_Range = tuple[File, int, int]

_WINDOW_BYTES = 4096
# The most files in a sample, and the most windows in all of them. A file's first and last windows
# are always read, and the last one holds the checksum of a gzip file.
_SMALL_SAMPLE = 4, 8
_LARGE_SAMPLE = 1024, 4096


class FileSample:
    """The checksums of a small sample of some files' bytes, and of a large one if they are local.

    Local files are read at once. Remote ones are read in `pool`, so that a server that is down
    can't hold up a checkpoint.
    """

    def __init__(self, files: Sequence[File], store: Store, pool: DaemonPool) -> None:
        self.files, self.process = files, os.getpid()
        self.requests: list[Future[int]] = []
        self._local: dict[str, int] = {}
        if any(file.remote for file in files):
            windows = _windows(files, *_SMALL_SAMPLE)
            self.requests = [pool.submit(_remote_checksum, store, window) for window in windows]
            return
        with suppress(DataError, OSError):
            self._local = {
                name: derive(*_local_checksums(_windows(files, *limits)))
                for name, limits in (("small", _SMALL_SAMPLE), ("large", _LARGE_SAMPLE))
            }

    def digests(self) -> dict[str, int]:
        """Return the hash of each sample that has been read whole by now.

        A file that can't be read must not cost the user a checkpoint, so it only leaves this empty.
        """
        if self.requests and all(job.done() and not job.exception() for job in self.requests):
            return {"small": derive(*(job.result() for job in self.requests))}
        return self._local


def _remote_checksum(store: Store, window: _Range) -> int:
    return zlib.crc32(store.fetch(*window, may_download=False))


def _local_checksums(windows: Iterator[_Range]) -> Iterator[int]:
    for file, ranges in groupby(windows, itemgetter(0)):
        with open(file.url, "rb") as stream:
            for _, start, stop in ranges:
                stream.seek(start)
                yield zlib.crc32(stream.read(stop - start))
        check_unchanged(file)


def _windows(files: Sequence[File], most_files: int, most_windows: int) -> Iterator[_Range]:
    """Yield evenly spaced byte ranges of evenly spaced files. A small file is one whole range."""
    chosen = [files[index] for index in _spaced(len(files) - 1, min(len(files), most_files))]
    for file in chosen:
        windows = most_windows // len(chosen)
        if file.size > windows * _WINDOW_BYTES:
            for start in _spaced(file.size - _WINDOW_BYTES, windows):
                yield file, start, start + _WINDOW_BYTES
        elif file.size:
            yield file, 0, file.size


def _spaced(last: int, count: int) -> list[int]:
    """`count` evenly spaced integers from 0 to `last`."""
    return [last * index // max(count - 1, 1) for index in range(count)]
