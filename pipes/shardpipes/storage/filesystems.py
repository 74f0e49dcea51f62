"""Reading through fsspec, with file system instances that are safe to use after a fork."""

import inspect
import os
import re
import sys
import threading
import time
from collections.abc import Generator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from math import inf
from typing import Any

from shardpipes import checks, late
from shardpipes.storage.responses import (
    FileChangedError,
    RangeIgnoredError,
    ReadError,
    Stat,
    UnknownSizeError,
)
from shardpipes.storage.urls import is_web

# Requests grow from the first size to the second, so that the first bytes come soon.
_FIRST_BYTES, _CHUNK_BYTES = 4 << 20, 32 << 20
# Asking for a file's version after every range would double the requests.
_TRUSTED_SECONDS = 60
_VERSION_KEYS = (
    *("ETag", "etag", "Last-Modified", "LastModified", "mtime", "updated", "created"),
    *("blob_id", "xet_hash", "last_modified", "modify", "modificationTime"),
)

# The folders that the current listing could not read, each with its error.
listing_failures: ContextVar[list[tuple[str, Exception]]] = ContextVar("unlisted")
_last_checked: dict[tuple[str, str], float] = {}  # by URL and version

# A forked child keeps its parent's objects, unused: finalizing them would close shared sockets.
_instances: dict[tuple[int, str], Any] = {}
_inherited: list[Any] = []


def _hub() -> dict[str, Any]:
    """Return the globals of huggingface_hub's HTTP module, or harmless ones if not imported."""
    return vars(sys.modules.get("huggingface_hub.utils._http", os))


def _before_fork() -> None:
    # huggingface_hub's fork hook closes its client in the child, and waits there for a lock that
    # one of our threads may have held. That hook runs before ours if the Hub was imported first.
    if (client := _hub().get("_GLOBAL_CLIENT")) is not None:
        client.close = partial(_close_if_own, client, os.getpid())


def _close_if_own(client: Any, owner: int) -> None:
    """Close `client` in the process that created it. A forked child keeps it open, unused."""
    if os.getpid() == owner:
        type(client).close(client)
    else:
        _inherited.append(client)


def _after_fork() -> None:
    if "_CLIENT_LOCK" in (hub := _hub()):
        _inherited.append(hub.get("_GLOBAL_CLIENT"))
        hub.update(_GLOBAL_CLIENT=None, _CLIENT_LOCK=threading.Lock())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def connect(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """Return this process's file system for `url`, and the path within it."""
    protocol = url.partition("://")[0].lower()
    if re.search(r"^[^/]*::|::\w+://", url):
        raise ReadError("chained URLs are not supported, as shardpipes caches by itself")
    if is_web(url):
        raise ReadError("an HTTP URL can only be read")
    with late.importing():
        import fsspec

        if protocol == "s3":
            checks.optional_module("s3fs", "s3")
        system_class = fsspec.get_filesystem_class(protocol)
        settings = {**system_class._get_kwargs_from_urls(url), **options}
        key = os.getpid(), fsspec.utils.tokenize(protocol, settings)
        if key not in _instances:
            _instances[key] = _with_error_reporting(
                system_class(**{"skip_instance_cache": True, **settings})
            )
    return _instances[key], system_class._strip_protocol(url)


def _with_error_reporting(system: Any) -> Any:
    """Patch the walk of `system` to record the folders that fail in `listing_failures`.

    fsspec silently drops such a folder, and does not pass `on_error` on to its recursive calls.
    """
    name = "_walk" if system.async_impl else "walk"
    walk = getattr(system, name)

    def reporting(path: str, *arguments: Any, **options: Any) -> Any:
        if (failures := listing_failures.get(None)) is not None:
            options["on_error"] = lambda error: failures.append((path, error))
        return walk(path, *arguments, **options)

    if {"on_error", "kwargs"} & inspect.signature(walk).parameters.keys():
        setattr(system, name, reporting)
    return system


def version_of(info: Mapping[str, Any]) -> str:
    """Return the ETag, modification time or the like from fsspec's `info`, or ""."""
    key = next((key for key in _VERSION_KEYS if info.get(key)), "")
    version = info.get(key, "")
    # memory:// lists a timestamp, and gives a datetime for a single file.
    is_date = key == "created" and isinstance(version, datetime)
    return str(version.timestamp() if is_date else version)


def same_version(one: str, other: str) -> bool:
    """Whether two versions are equal. Azure's listings leave out an ETag's quotes."""
    return one.strip('"') == other.strip('"')


class FsspecFile:
    """A remote file that is read through fsspec.

    Once `size` and `version` are known, a read raises if the file no longer matches them.
    """

    def __init__(
        self, url: str, options: Mapping[str, Any], size: int | None, version: str
    ) -> None:
        self._url, self._options, self._size, self._version = url, options, size, version
        self._on_hub = url.startswith("hf://")

    @property
    def versioned(self) -> bool:
        """Whether a change that keeps the size would be seen."""
        return bool(self._version)

    def stat(self) -> Stat:
        system, path = connect(self._url, self._options)
        if self._on_hub:
            # Without these arguments, the Hub's file system lists the whole folder.
            info = system.info(path, refresh=True, expand_info=True)
        else:
            system.invalidate_cache(path)
            info = system.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError
        if (size := info["size"]) is None:
            raise UnknownSizeError
        return Stat(size, version_of(info))

    def chunks(self, start: int, stop: int | None, skip: bool) -> Generator[bytes, None, None]:
        """Yield the bytes from `start` up to `stop`, or to the end if that is None.

        If the server ignores the range, `skip` allows dropping the bytes before `start`.
        """
        system, path = connect(self._url, self._options)
        if self._size is None:
            self._size, self._version, _ = self.stat()
        size, offset, step = self._size, start, _FIRST_BYTES
        if start > size:
            raise FileChangedError
        end = size if stop is None else stop
        exact = {"cache_type": "none"} if self._on_hub else {}
        while offset < end:
            upto = min(offset + step, end)
            # The last request has no end, which reveals whether the file has grown.
            chunk = system.cat_file(path, start=offset, end=None if upto == size else upto, **exact)
            if len(chunk) == size != upto - offset:
                if start and not skip:
                    raise RangeIgnoredError
                chunk, upto = chunk[offset:end], end
            # Bytes of two versions must not be joined. With `skip`, the caller has earlier bytes.
            joined = offset > start or (skip and start > 0)
            self._check_unchanged(force=len(chunk) != upto - offset or (joined and upto == end))
            if len(chunk) != upto - offset:
                raise ConnectionError(f"asked for {upto - offset} bytes, but received {len(chunk)}")
            yield chunk
            offset, step = upto, min(2 * step, _CHUNK_BYTES)

    def _check_unchanged(self, *, force: bool) -> None:
        """Raise if the file has changed. Unless `force`, a recent check is trusted."""
        key = self._url, self._version
        if force or time.monotonic() - _last_checked.get(key, -inf) > _TRUSTED_SECONDS:
            _last_checked.pop(key, None)
            size, version, _ = self.stat()
            if size != self._size or (self._version and not same_version(self._version, version)):
                raise FileChangedError
            _last_checked[key] = time.monotonic()
