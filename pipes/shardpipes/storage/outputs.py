"""`Output`, the contract of a folder that files are written to, and its local implementation."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from filelock import Timeout

from shardpipes.errors import DataError
from shardpipes.storage.cache import lock_for, partial_for
from shardpipes.storage.files import File
from shardpipes.storage.store import Store

T = TypeVar("T")


class Claimed(Exception):
    """Another process holds the claim on a file."""


class Output:
    """A local or remote folder that `sp.write` or `shardpipes index` writes to.

    A `name` is a path from this folder down, with "/" between its parts.
    """

    is_remote: bool
    scratch: Path  # the local folder that holds a file while it is being written
    store: Store  # reads the files that `files` and `stat` return

    def map(self, function: Callable[[str], T], names: Iterable[str]) -> list[T]:
        """Return `function` of each name, which reads a little of that file."""
        return list(map(function, names))

    def location(self, name: str) -> str:
        """Return the path or URL of `name`, without credentials."""
        raise NotImplementedError

    def make_folder(self, name: str = "") -> None:
        raise NotImplementedError

    def names(self, folder: str = "") -> list[str]:
        """Return the sorted names directly in `folder`, without that folder's own."""
        raise NotImplementedError

    def files(self, names: Iterable[str]) -> dict[str, File]:
        """Return those of the top folder's `names` that are files, the oldest first."""
        raise NotImplementedError

    def stat(self, name: str) -> File | None:
        raise NotImplementedError

    def read(self, name: str) -> bytes | None:
        """Return what `replace` has stored, or None if there is no such file."""
        raise NotImplementedError

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Return the file's bytes from `start` up to `stop`, or as many as it has."""
        raise NotImplementedError

    def create(self, name: str) -> BinaryIO:
        """Open a seekable file for a `name` that is unique. It is stored once it is committed."""
        raise NotImplementedError

    def commit(self, name: str, file: BinaryIO) -> str:
        """Store a file from `create`, and return its version if a move keeps that, or else ""."""
        raise NotImplementedError

    def move(self, name: str, target: str) -> None:
        """Rename a file. After a kill, `name` still exists unless `target` is whole."""
        raise NotImplementedError

    def replace(self, name: str, content: bytes, check: Callable[[], None] = lambda: None) -> None:
        """Set a small file's content, so that `read` gives either all the old or all the new.

        The caller holds the file's lock or claim. `check` runs just before, and may raise.
        """
        raise NotImplementedError

    def repair(self, name: str) -> None:
        """Complete a `replace` that was killed, where that can leave half a file."""

    def delete(self, name: str) -> None:
        """Delete a file, if it exists."""
        raise NotImplementedError

    def lock(self, name: str, is_needed: Callable[[], bool]) -> AbstractContextManager[bool]:
        """Wait for a brief lock, and give what `is_needed` returns while it is held.

        If that is false, the block may run without the lock, once no other process holds it.
        """
        raise NotImplementedError

    def claim(self, name: str) -> AbstractContextManager[Callable[[], bool]]:
        """Become the one writer of a file, and give a function that tells if this still is.

        If another process has the claim, this either raises `Claimed` or takes it from that one.
        """
        raise NotImplementedError

    def has_claims(self, folder: str, names: Iterable[str]) -> bool:
        """Whether any of the `names` in `folder` may have a running writer."""
        raise NotImplementedError

    def put(self, write: Callable[[BinaryIO], str]) -> None:
        """Let `write` fill a file under a temporary name, and return the name to move it to."""
        unfinished = f".{uuid.uuid4().hex}.part"
        try:
            with self.create(unfinished) as file:
                name = write(file)
                self.commit(unfinished, file)
            self.move(unfinished, name)
        except BaseException:
            with suppress(DataError):
                self.delete(unfinished)
            raise


class LocalOutput(Output):
    """A local or mounted folder. With `syncs`, each write waits until the file is on disk."""

    is_remote, store = False, Store()

    def __init__(self, folder: str | Path, *, syncs: bool = True) -> None:
        self.scratch = self._folder = Path(os.path.abspath(folder))
        self._syncs = syncs

    def location(self, name: str) -> str:
        return str(self._folder / name)

    def make_folder(self, name: str = "") -> None:
        (self._folder / name).mkdir(parents=True, exist_ok=True)

    def names(self, folder: str = "") -> list[str]:
        return sorted(os.listdir(self._folder / folder))

    def files(self, names: Iterable[str]) -> dict[str, File]:
        found = [(name, file) for name in names if (file := self.stat(name))]
        return dict(sorted(found, key=lambda item: int(item[1].version)))

    def stat(self, name: str) -> File | None:
        try:
            return File.from_status(path := self.location(name), os.stat(path))
        except FileNotFoundError:
            return None

    def read(self, name: str) -> bytes | None:
        try:
            return (self._folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        with (self._folder / name).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def create(self, name: str) -> BinaryIO:
        return (self._folder / name).open("w+b")

    def commit(self, name: str, file: BinaryIO) -> str:
        self._flush(file)
        file.close()  # a network file system may set the time only now
        return str((self._folder / name).stat().st_mtime_ns)

    def move(self, name: str, target: str) -> None:
        (self._folder / name).replace(self._folder / target)

    def replace(self, name: str, content: bytes, check: Callable[[], None] = lambda: None) -> None:
        with (partial := partial_for(self._folder / name)).open("wb") as file:
            file.write(content)
            self._flush(file)
        check()
        partial.replace(self._folder / name)

    def delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    @contextmanager
    def lock(self, name: str, is_needed: Callable[[], bool]) -> Iterator[bool]:
        with lock_for(self._folder / name):
            yield is_needed()

    @contextmanager
    def claim(self, name: str) -> Iterator[Callable[[], bool]]:
        lock = lock_for(self._folder / name, wait=False)
        try:
            lock.acquire()
        except Timeout:
            raise Claimed from None
        try:
            yield lambda: True
        finally:
            lock.release()

    def has_claims(self, folder: str, names: Iterable[str]) -> bool:
        try:
            for name in names:
                with self.claim(f"{folder}/{name}"):
                    pass
        except Claimed:
            return True
        return False

    def _flush(self, file: BinaryIO) -> None:
        file.flush()
        if self._syncs:
            os.fsync(file.fileno())
