"""Enforcing `memory_limit` on the records that a process holds.

Records beyond the limit go to temporary files in the cache directory.
"""

import mmap
import os
import tempfile
import threading
import weakref
from contextlib import AbstractContextManager, suppress
from typing import IO, Any

from shardpipes import settings
from shardpipes.storage.cache import cache_root

# A file's disk space is freed only when nothing in it is needed, so files are kept this small.
_SPILL_FILE_BYTES = 256 << 20


class Spilled:
    """A range of bytes in a temporary file, which vanishes with the process. Slices are `bytes`."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self._size)
        return os.pread(self._file.fileno(), stop - start, self._start + start)

    def mapped(self) -> memoryview:
        """Return the bytes as a read-only memory map."""
        before = self._start % mmap.ALLOCATIONGRANULARITY
        options = {"access": mmap.ACCESS_READ, "offset": self._start - before}
        return memoryview(mmap.mmap(self._file.fileno(), before + self._size, **options))[before:]


class _Budget:
    """The bytes that this process holds in memory, and the temporary file for further records."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # the garbage collector may call `release` at any point
        self.used = 0
        self.file: Any = lambda: None  # a weak reference to the current `_SpillFile`

    def release(self, size: int) -> None:
        with self.lock:
            self.used -= size


_budget = _Budget()


def lock() -> AbstractContextManager[Any]:
    """Return the lock that makes a call of `fits` and the allocation one step among threads."""
    return _budget.lock


def fits(owner: Any, size: int, *, share: float = 1, regardless: bool = False) -> bool:
    """Count `size` bytes against the limit while `owner` lives, and return True.

    If the total would exceed this `share` of the limit, count nothing and return False, unless
    `regardless` is set.
    """
    with _budget.lock:
        if not regardless and _budget.used + size > share * settings.current.memory_limit:
            return False
        _budget.used += size
    weakref.finalize(owner, _budget.release, size).atexit = False
    return True


def spilled(*pieces: Any) -> Spilled:
    """Write these bytes end to end to a temporary file."""
    with _budget.lock:
        try:
            if (file := _budget.file()) is None or file.tell() >= _SPILL_FILE_BYTES:
                cache_root().mkdir(parents=True, exist_ok=True)
                _budget.file = weakref.ref(file := _SpillFile())
            start = file.tell()
            size = sum(map(file.write, pieces))
            file.write(bytes(-size % 64))  # Arrow wants its buffers aligned
            file.flush()
        except OSError as error:
            _budget.file = lambda: None
            raise OSError(
                error.errno,
                f"the records exceed memory_limit={settings.current.memory_limit}, and the rest "
                f"can't be stored in {cache_root()} ({error.strerror}). Raise the limit with "
                "sp.configure, lower block_size, or move the cache with SHARDPIPES_CACHE",
            ) from None
    return Spilled(file, start, size)


class _SpillFile:
    """A temporary file that closes when it is garbage collected, without a `ResourceWarning`."""

    def __init__(self) -> None:
        file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
        self.tell, self.write, self.flush, self.fileno = (
            file.tell,
            file.write,
            file.flush,
            file.fileno,
        )
        weakref.finalize(self, _close, file)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # a full disk was reported by the write
        file.close()


def _after_fork() -> None:
    global _budget
    _budget = _Budget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
