"""Sampling the bytes of files, to tell them from other files with the same names and sizes.

Modification times and ETags would be cheaper, but they change when the same data is copied, and a
state must still load then. Which bytes are read is part of the state format.
"""

import zlib
from collections.abc import Iterator, Sequence

from shardpipes.errors import DataError
from shardpipes.order.keys import derive
from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import File
from shardpipes.storage.store import Store

_Range = tuple[File, int, int]

_WINDOW_BYTES = 4096
# The most files in a sample, and the most windows in all of them. A file's first and last windows
# are always read, and the last one holds the checksum of a gzip file.
_SMALL_SAMPLE = 4, 8
_LARGE_SAMPLE = 1024, 4096


def content_digests(files: Sequence[File], store: Store) -> dict[str, int]:
    """Return the hash of a small sample of the bytes, and for local files of a large one too.

    The result is empty if a file can't be read. That must not cost the user a checkpoint, and
    reading the data reports it anyway.
    """

    def checksum(window: _Range) -> int:
        return zlib.crc32(store.fetch(*window, may_download=False))

    small = list(_windows(files, *_SMALL_SAMPLE))
    try:
        if any(file.remote for file in files):
            return {"small": derive(*in_threads(checksum, small, len(small) or 1, len(small)))}
        large = _windows(files, *_LARGE_SAMPLE)
        return {"small": derive(*map(checksum, small)), "large": derive(*map(checksum, large))}
    except DataError:
        return {}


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
