"""Opening URLs, with the options that torchdata passed to requests, fsspec and S3."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from shardpipes import late
from shardpipes.datapipes.files.handles import Item, LazyFile, text_encoding
from shardpipes.datapipes.files.inner import unpacking
from shardpipes.datapipes.lengths import LengthOf
from shardpipes.stages.skipping import SkipErrors
from shardpipes.storage.compression import compression_named
from shardpipes.storage.files import ContentEncodedFile
from shardpipes.storage.filesystems import connect
from shardpipes.storage.http_options import HttpOptions
from shardpipes.storage.single_url import file_or_content
from shardpipes.storage.store import Store
from shardpipes.storage.urls import is_url, is_web, redacted

_DRIVE_HOSTS = ("drive.google.com", "docs.google.com")


def web_options(timeout: float | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a DataPipe's arguments as storage options, or raise if we can't honour one."""
    HttpOptions.of(options := {**kwargs, "timeout": timeout})
    late.before_workers("urllib3", "encodings.idna")
    return options


@dataclass(frozen=True)
class Download:
    """A function that turns an HTTP URL into `(url, file)`, without using the disk cache."""

    options: Mapping[str, Any] = field(repr=False)
    refuses_drive: bool

    def __call__(self, url: str) -> Item:
        if not (isinstance(url, str) and is_web(url)):
            raise ValueError(
                f"{redacted(str(url))} is not an HTTP URL; use open_files_by_fsspec for it"
            )
        if self.refuses_drive and urlsplit(url).hostname in _DRIVE_HOSTS:
            raise ValueError(
                f"Google Drive may answer {redacted(url)} with a page and not the file; download "
                "it first, or give read_from_http a direct link"
            )
        if isinstance(reply := file_or_content(url, self.options), bytes):
            return url, LazyFile.of(reply)
        file = LazyFile(partial(Store(self.options, cache_limit=0).open, reply))
        if isinstance(reply, ContentEncodedFile):
            return url, unpacking(url, file, compression_named(reply.name))
        return url, file


@dataclass(frozen=True, eq=False)
class SkipUrls(SkipErrors):
    """Drops the URLs that failed. As in torchdata, `len` still counts them."""

    def nominal_length(self, of: LengthOf) -> int:
        return of(self.parent)


def open_by_fsspec(
    mode: str, options: Mapping[str, Any], for_open: Mapping[str, Any], path: Any
) -> Item:
    """Open a file through fsspec's own `open`, for options that only the file system knows."""
    url, rest = str(path), dict(for_open)
    encoding, newline = text_encoding(mode, rest.pop("encoding", None)), rest.pop("newline", None)
    stored = partial(_opened, url if is_url(url) else f"file://{url}", options, rest)
    return url, LazyFile(stored, encoding, bool(rest.get("compression")), newline)


def _opened(url: str, options: Mapping[str, Any], for_open: Mapping[str, Any]) -> Any:
    if is_web(url):
        from fsspec.core import compr, get_compression

        _, file = Download(options, refuses_drive=False)(url)
        compression = None if file.unpacked else get_compression(url, for_open.get("compression"))
        return compr[compression](file.stored(), mode="rb")
    system, path = connect(url, options)
    return system.open(path, "rb", **for_open)


def s3_options(request_timeout_ms: float, region: str) -> dict[str, Any]:
    """Translate the arguments of torchdata's S3 DataPipes into options for s3fs."""
    options: dict[str, Any] = {"client_kwargs": {"region_name": region}} if region else {}
    if request_timeout_ms > 0:
        seconds = request_timeout_ms / 1000
        options["config_kwargs"] = {"connect_timeout": seconds, "read_timeout": seconds}
    return options


def refuse_iopath(pathmgr: Any, handler: Any) -> None:
    if pathmgr is not None or handler is not None:
        raise TypeError(
            "pathmgr= and handler= are iopath's, and these files go through fsspec. Register a "
            "file system with fsspec, and give its options to the methods that end in _by_fsspec"
        )
