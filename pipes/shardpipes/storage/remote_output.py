"""Writing to a folder through fsspec, with no more than listing, writing, moving and deleting.

Neither a write nor a move needs to be atomic, but a listing must show what was written before it.
Nothing frees a lock when its holder is killed. So a brief lock expires, and a claim goes to the
process that asked last, while the earlier one finds out before its next change.
"""

import os
import random
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from math import inf
from typing import Any, BinaryIO, TypeVar, cast

from shardpipes.errors import DataError
from shardpipes.storage.cache import cache_root
from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import File
from shardpipes.storage.filesystems import connect, version_of
from shardpipes.storage.outputs import LocalOutput, Output
from shardpipes.storage.responses import ReadError
from shardpipes.storage.retries import retried
from shardpipes.storage.store import Store
from shardpipes.storage.urls import is_url, is_web, redacted, without_query

T = TypeVar("T")

_LOCK_SECONDS = 30  # a lock that is seen for this long has lost its holder
_LONGEST_PAUSE = 1
_THREADS = 16
_COPY_BYTES = 4 << 20
_TIME_KEYS = ("LastModified", "mtime", "updated", "last_modified", "modify", "created")
_INSTEAD = "Write to a local folder, or to a URL such as s3://bucket/folder"


def output_at(location: str, storage_options: Mapping[str, Any] | None = None) -> Output:
    """Return the output for a folder's path or URL, without touching it."""
    store, location = Store(storage_options, cache_limit=0), location.removeprefix("file://")
    if not is_url(location):
        return LocalOutput(os.path.expanduser(location))
    check_writable(location)
    return RemoteOutput(location, store)


def check_writable(url: str) -> None:
    """Raise if the form of `url` shows that it can't be written to."""
    if is_web(url):
        raise ValueError(f"can't write to {redacted(url)}: HTTP is read-only. {_INSTEAD}")
    if url.startswith("hf://"):
        raise ValueError(
            f"can't write to {redacted(url)}: the Hub would make a commit of every change. Write "
            "to a local folder, and upload that"
        )
    if url != without_query(url):
        raise ValueError(
            f"can't write to {redacted(url)} with a query; pass those settings as storage options"
        )


class RemoteOutput(Output):
    """A folder at an fsspec URL. Every request is retried, and fails as a `DataError`."""

    is_remote = True

    def __init__(self, url: str, store: Store) -> None:
        self._url, self.store, self.scratch = url.removesuffix("/"), store, cache_root()
        self._options = store.storage_options or {}
        self._is_s3 = url.lower().startswith(("s3://", "s3a://"))
        self._retry_seconds = inf

    def map(self, function: Callable[[str], T], names: Iterable[str]) -> list[T]:
        # A file system that is not asynchronous may have just one connection, as FTP's has.
        if self._request("", lambda system, path: system.async_impl):
            return list(in_threads(function, names, _THREADS, _THREADS))
        return super().map(function, names)

    def location(self, name: str) -> str:
        return redacted(self._url_of(name))

    def make_folder(self, name: str = "") -> None:
        if not self._is_s3:  # S3 has no folders, and s3fs would create a misspelt bucket
            self._request(name, lambda system, path: system.makedirs(path, exist_ok=True))

    def names(self, folder: str = "") -> list[str]:
        return sorted(self._listing(folder))

    def files(self, names: Iterable[str]) -> dict[str, File]:
        listed = self._listing("")
        found = sorted(filter(listed.__contains__, names), key=lambda name: _time(listed[name]))
        return {name: self._file(name, listed[name]) for name in found}

    def stat(self, name: str) -> File | None:
        info = self._if_present(name, lambda system, path: system.info(path))
        return None if info is None else self._file(name, info)

    def read(self, name: str) -> bytes | None:
        content = self._content(name)
        while content is not None and not self._is_s3:
            if whole := self._completion(name, content):
                return whole
            # A write may have ended since the first read.
            if content == (content := self._content(name)):
                break
        return content

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        data = self._if_present(
            name, lambda system, path: system.cat_file(path, start=start, end=stop)
        )
        return data or b""

    def create(self, name: str) -> BinaryIO:
        # The file has no name, so that a kill leaves nothing on this machine.
        self.scratch.mkdir(parents=True, exist_ok=True)
        return cast(BinaryIO, tempfile.TemporaryFile(dir=self.scratch))

    def commit(self, name: str, file: BinaryIO) -> str:
        size = file.seek(0, os.SEEK_END)

        def upload(system: Any, path: str) -> None:
            file.seek(0)
            with system.open(path, "wb") as target:
                shutil.copyfileobj(file, target, _COPY_BYTES)
            _check_size(system, path, size)

        self._request(name, upload)
        return ""

    def move(self, name: str, target: str) -> None:
        def attempt(system: Any, path: str) -> None:
            _move(system, connect(self._url_of(name), self._options)[1], path)

        self._request(target, attempt)

    def replace(self, name: str, content: bytes, check: Callable[[], None] = lambda: None) -> None:
        def write(system: Any, path: str) -> None:
            check()  # before each try, as an outage may last long
            system.pipe_file(path, content)

        def write_twice(system: Any, path: str) -> None:
            # If the second write stops halfway, `read` takes the rest from the first.
            self.repair(name)
            system.pipe_file(partial := _partial(path), content)
            _check_size(system, partial, len(content))
            write(system, path)
            _check_size(system, path, len(content))
            self.delete(_partial(name))

        self._request(name, write if self._is_s3 else write_twice)

    def repair(self, name: str) -> None:
        if not self._is_s3 and self.stat(_partial(name)):
            content = self._content(name)
            if content is not None and (whole := self._completion(name, content)):
                self._request(name, lambda system, path: system.pipe_file(path, whole))

    def delete(self, name: str) -> None:
        self._if_present(name, lambda system, path: system.rm_file(path), "delete")

    @contextmanager
    def lock(self, name: str, is_needed: Callable[[], bool]) -> Iterator[bool]:
        # Each process that wants the lock adds a marker, and has it once it lists only its own.
        own, pause, first_seen = "", 0.02, dict[str, float]()
        try:
            while True:
                is_wanted = bool(own) or is_needed()
                markers = self._markers(name, "lock")
                if markers == [own] or not (markers or is_wanted):
                    break
                if not markers:
                    self._touch(own := _marker(name, "lock"))
                    continue
                if own and own != markers[0]:  # all but one step back
                    self.delete(own)
                    own = ""
                for marker in set(markers) - {own}:
                    now = time.monotonic()
                    if now - first_seen.setdefault(marker, now) > _LOCK_SECONDS:
                        self.delete(marker)
                time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
                pause = min(2 * pause, _LONGEST_PAUSE)
            yield bool(own) and is_needed()
        finally:
            if own:
                self._release(own)

    @contextmanager
    def claim(self, name: str) -> Iterator[Callable[[], bool]]:
        own = _marker(name, "claim")
        try:
            self._touch(own)
            for other in set(self._markers(name, "claim")) - {own}:
                self.delete(other)
            yield lambda: self.stat(own) is not None
        finally:
            self._release(own)

    def has_claims(self, folder: str, names: Iterable[str]) -> bool:
        claims = (name for name in self.names(folder) if name.endswith(".claim"))
        return not {claim[1:].rsplit(".", 2)[0] for claim in claims}.isdisjoint(names)

    def _markers(self, name: str, kind: str) -> list[str]:
        folder, _, last = name.rpartition("/")
        return [
            f"{folder}/{marker}".lstrip("/")
            for marker in self.names(folder)
            if marker.startswith(f".{last}.") and marker.endswith(f".{kind}")
        ]

    def _touch(self, marker: str) -> None:
        self._request(marker, lambda system, path: system.pipe_file(path, b"\n"))

    def _release(self, marker: str) -> None:
        with suppress(DataError):  # then it is left as after a kill
            self.delete(marker)

    def _completion(self, name: str, content: bytes) -> bytes | None:
        """Return the whole file, if `content` is what an unfinished write has stored of it."""
        whole = self._content(_partial(name)) or b""
        return whole if len(whole) > len(content) and whole.startswith(content) else None

    def _content(self, name: str) -> bytes | None:
        return self._if_present(name, lambda system, path: system.cat_file(path))

    def _listing(self, folder: str) -> dict[str, Any]:
        """Return fsspec's info on each file in `folder`, by its name."""
        infos = self._if_present(folder, lambda system, path: system.ls(path, detail=True), "list")
        return {
            info["name"].rpartition("/")[2]: info
            for info in infos or ()
            if info["type"] != "directory"
        }

    def _file(self, name: str, info: Mapping[str, Any]) -> File:
        return File(self._url_of(name), info["size"], version_of(info))

    def _url_of(self, name: str) -> str:
        return f"{self._url}/{name}"

    def _if_present(self, name: str, call: Callable[[Any, str], T], verb: str = "read") -> T | None:
        def attempt(system: Any, path: str) -> T | None:
            with suppress(FileNotFoundError):
                return call(system, path)
            return None

        return self._request(name, attempt, verb)

    def _request(self, name: str, call: Callable[[Any, str], T], verb: str = "write") -> T:
        """Return `call` of the file system and the path of `name`."""
        url = self._url_of(name)

        def attempt() -> T:
            system, path = connect(url, self._options)
            system.invalidate_cache()
            try:
                return call(system, path)
            except NotImplementedError:
                raise ReadError(
                    f"its file system is read-only, or can't list, move or delete. {_INSTEAD}"
                ) from None

        try:
            return retried(attempt, url, self._options, verb, self._retry_seconds)
        except BaseException:
            self._retry_seconds = 0  # so that cleaning up does not wait for an outage again
            raise


def _move(system: Any, source: str, target: str) -> None:
    from fsspec import AbstractFileSystem

    try:
        if type(system).mv is AbstractFileSystem.mv:
            # That `mv` does the same, but would take a name with a "[" in it for a glob.
            system.cp_file(source, target)
            system.rm_file(source)
        else:
            system.mv(source, target)
            system.invalidate_cache()
            if system.exists(source):  # some report a refusal only in their reply
                raise ReadError("the file system did not move a file there")
    except FileNotFoundError:
        system.invalidate_cache()
        if not system.exists(target):  # or an earlier try has moved it
            raise


def _check_size(system: Any, path: str, size: int) -> None:
    system.invalidate_cache()
    if (stored := system.info(path)["size"]) != size:
        raise ConnectionError(f"the server has stored {stored} of {size} bytes")


def _time(info: Mapping[str, Any]) -> Any:
    return next((info[key] for key in _TIME_KEYS if info.get(key) is not None), 0)


def _beside(name: str, ending: str) -> str:
    folder, separator, last = name.rpartition("/")
    return f"{folder}{separator}.{last}.{ending}"


def _partial(name: str) -> str:
    return _beside(name, "part")


def _marker(name: str, kind: str) -> str:
    return _beside(name, f"{uuid.uuid4().hex}.{kind}")
