"""S3 and the other fsspec file systems."""

import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardpipes import checks
from shardpipes.storage.web import Unusable

_CHUNK_BYTES = 32 << 20
_EXTRAS = {"s3": ("s3fs", "s3"), "http": ("aiohttp", "http"), "https": ("aiohttp", "http")}
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "updated", "created")

# A forked child keeps its parent's entries unused: finalizing one would close shared sockets.
_instances: dict[tuple[int, str], Any] = {}
# Held across a fork, so that no child inherits a half-imported library.
_connecting = threading.RLock()


def _after_fork() -> None:
    global _connecting
    _connecting = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _connecting.acquire(),
        after_in_parent=lambda: _connecting.release(),
        after_in_child=_after_fork,
    )


def connect(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """This process's file system for `url`, and the path in it."""
    protocol = url.partition("://")[0].lower()
    if "::" in protocol:
        raise Unusable("chained URLs are not supported, as shardpipes caches by itself")
    with _connecting:
        import fsspec

        if protocol in _EXTRAS:
            checks.optional_module(*_EXTRAS[protocol])
        kind = fsspec.get_filesystem_class(protocol)
        settings = {**kind._get_kwargs_from_urls(url), **options}
        key = os.getpid(), fsspec.utils.tokenize(protocol, settings)
        if key not in _instances:
            _instances[key] = kind(**{"skip_instance_cache": True, **settings})
    return _instances[key], kind._strip_protocol(url)


def version_of(info: Mapping[str, Any]) -> str:
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


@dataclass(frozen=True)
class Stored:
    url: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)

    def stat(self) -> tuple[int, str]:
        system, path = connect(self.url, self.options)
        system.invalidate_cache(path)
        info = system.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError
        if info["size"] is None:
            raise Unusable("the server does not give the file's size; download the file first")
        return info["size"], version_of(info)

    def chunks(
        self, start: int, stop: int | None, size: int | None, version: str
    ) -> Iterator[bytes]:
        system, path = connect(self.url, self.options)
        if size is None:
            size, version = self.stat()
        end = size if stop is None else stop
        for at in range(start, end, _CHUNK_BYTES):
            upto = min(at + _CHUNK_BYTES, end)
            # An open end shows a file that has grown.
            chunk = system.cat_file(path, start=at, end=None if upto == size else upto)
            # Pieces of two versions must not be joined. A single piece needs no extra request.
            last_of_several = stop is None and at > 0 and upto == size
            if (len(chunk) != upto - at or last_of_several) and self._changed(size, version):
                raise Unusable("it has changed since it was listed; build the pipe again")
            if len(chunk) != upto - at:
                raise ConnectionError(f"{len(chunk)} bytes came where {upto - at} were asked for")
            yield chunk

    def _changed(self, size: int, version: str) -> bool:
        size_now, version_now = self.stat()
        return size_now != size or version not in ("", version_now)
