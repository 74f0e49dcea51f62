"""The cache folder that a machine's processes share, and building a file in it exactly once."""

import hashlib
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

# A writer touches its lock file at this interval. After a long silence it counts as suspended.
_HEARTBEAT_SECONDS = 1
_SUSPENDED_SECONDS = 10


class BeingWritten(Exception):
    """A running thread or process is writing the file, at the path `partial`."""

    def __init__(self, partial: Path) -> None:
        self.partial = partial


def cache_root() -> Path:
    root = os.environ.get("SHARDPIPES_CACHE") or platformdirs.user_cache_dir("shardpipes")
    return Path(root).expanduser().absolute()


@cache
def machine() -> str:
    """Return a name that the processes under one kernel share, also across containers."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        name = socket.gethostname()
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def lock_for(target: Path, *, wait: bool = True) -> FileLock:
    """Return the lock that guards writing `target`. The kernel frees it if its holder dies."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise type(error)(
            error.errno,
            f"can't make the folder {target.parent} ({error.strerror}); "
            f"set SHARDPIPES_CACHE to move the cache, which is at {cache_root()}",
        ) from None
    path = target.with_name(f".{target.name}.lock")
    return FileLock(path, timeout=-1 if wait else 0, poll_interval=0.005, thread_local=False)


def partial_for(target: Path, slot: str = "") -> Path:
    """Return the temporary path at which the lock's holder writes `target`.

    The path is fixed, so that the next holder finds what a killed process left.
    """
    return target.with_name(f".{target.name}{slot}.part")


@contextmanager
def writer_slot(target: Path, *, wait: bool = True) -> Iterator[str]:
    """Become the one running writer of `target`, and yield the `slot` for `partial_for`.

    A suspended process keeps its lock, and may go on at any time. So the next writer takes the next
    slot, which has a lock and a partial file of its own. Without `wait`, this raises `BeingWritten`
    if a writer is running.
    """
    number = 0
    while True:
        slot = f".{number}" if number else ""
        lock = lock_for(target.with_name(target.name + slot), wait=False)
        with suppress(Timeout):
            lock.acquire()
            break
        if _is_silent(lock.lock_file):
            number += 1
        elif wait:
            number = 0
            time.sleep(0.005)
        else:
            raise BeingWritten(partial_for(target, slot))
    try:
        with _heartbeat(os.getpid()).touching(lock.lock_file):
            yield slot
    finally:
        lock.release()


class _Heartbeat:
    """Keeps touching a process's lock files, so that a slow writer does not look suspended.

    One thread serves all of them, and ends when there are none.
    """

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._lock, self._is_running = threading.Lock(), False

    @contextmanager
    def touching(self, path: str) -> Iterator[None]:
        _touch(path)
        with self._lock:
            self._paths.add(path)
            if not self._is_running:
                threading.Thread(target=self._run, name="shardpipes", daemon=True).start()
                self._is_running = True
        try:
            yield
        finally:
            self._paths.discard(path)

    def _run(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with self._lock:
                if not (paths := tuple(self._paths)):
                    self._is_running = False
                    return
            for path in paths:
                _touch(path)


@cache
def _heartbeat(pid: int) -> _Heartbeat:
    """Return the heartbeat of this process. A forked child needs its own."""
    return _Heartbeat()


def _touch(path: str) -> None:
    with suppress(OSError):  # the cache may have been deleted
        os.utime(path)


def _is_silent(lock_file: str) -> bool:
    """Whether the holder of a lock has stopped touching it."""
    try:
        touched = os.stat(lock_file).st_mtime
        return time.time() - touched > _SUSPENDED_SECONDS and _stays_untouched(lock_file, touched)
    except FileNotFoundError:
        return False


@lru_cache(256)
def _stays_untouched(lock_file: str, touched: float) -> bool:
    """Give a holder that has just taken the lock, or has just woken, a moment to touch it."""
    time.sleep(_HEARTBEAT_SECONDS / 4)
    return os.stat(lock_file).st_mtime == touched


def build_once(target: Path, build: Callable[[Path], None]) -> Path:
    """Return `target`, a file or folder. If it is missing, one process writes it with `build`."""
    if not target.exists():
        try:
            _build(target, build)
        except FileNotFoundError:
            _build(target, build)  # the cache may have been deleted meanwhile
    return target


def _build(target: Path, build: Callable[[Path], None]) -> None:
    with writer_slot(target) as slot:
        if not target.exists():
            partial = partial_for(target, slot)
            _remove(partial)
            try:
                build(partial)
                if not target.exists():  # or another writer took over, and has finished
                    partial.replace(target)
            finally:
                _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
