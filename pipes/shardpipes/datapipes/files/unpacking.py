"""Unpacking archives and compressed files, with the paths and objects that torchdata yields."""

import os
import posixpath
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from shardpipes import checks
from shardpipes.datapipes.files.archives import Members
from shardpipes.datapipes.files.handles import Item, LazyFile, file_of
from shardpipes.datapipes.files.inner import unpacking
from shardpipes.datapipes.files.streams import BadContent
from shardpipes.stages.replay import SeekingReplay
from shardpipes.storage.compression import (
    compressed,
    compression_named,
    strip_compression,
)
from shardpipes.storage.urls import is_url, redacted

# Our name for each of torchdata's file types.
_TYPES = {"gzip": "gzip", "lzma": "xz", "bz2": "bzip2", "zstd": "zstd", "tar": "tar", "zip": "zip"}


def members(find: Callable[..., Members], item: Item, place: SeekingReplay) -> Iterator[Item]:
    """Yield `(archive path/member name, file)` for the members that `find` lists."""
    path, archive = file_of(item)
    folder = redacted(str(path) if is_url(str(path)) else os.path.normpath(str(path)))
    for name, file in find(path, archive, place):
        # Remove any "..", or saving a member under its path could write anywhere.
        inside = posixpath.normpath(f"/{name}").lstrip("/")
        yield f"{folder}/{inside}", file


def without_suffix(compression: str, suffix: str, item: Item) -> Item:
    path, file = file_of(item)
    return str(path).removesuffix(suffix), unpacking(path, file, compression)


def file_type_of(file_type: Any) -> str | None:
    """Return our name for a `file_type`, which is a str or a member of torchdata's enum."""
    if file_type is None:
        return None
    return _TYPES[
        checks.choice("file_type", str(getattr(file_type, "value", file_type)).lower(), _TYPES)
    ]


def decompress(file_type: str | None, item: Item) -> Item:
    path, file = file_of(item)
    if (file_type := file_type or _by_suffix(redacted(str(path)))) in _ARCHIVES:
        return path, _ARCHIVES[file_type](file.stored, None, file.unpacked)
    return path, unpacking(path, file, file_type)


def _by_suffix(path: str) -> str:
    if strip_compression(path).lower().endswith(".tar"):
        return "tar"
    if path.lower().endswith(".zip"):
        return "zip"
    if not compressed(path):
        raise BadContent(f"the suffix of {path} names no compression; give decompress a file_type=")
    return compression_named(path)


class _LazyArchive(LazyFile):
    """An archive object that opens when used. `load_from_tar` and `load_from_zip` take it too."""

    @cached_property
    def _stream(self) -> Any:
        return self._archive(self._bytes)

    @cached_property
    def _bytes(self) -> Any:
        # An archive does not close a stream that it is given, but a LazyFile closes itself.
        return LazyFile(self.stored)

    def _archive(self, stored: Any) -> Any:
        raise NotImplementedError


class _LazyTar(_LazyArchive):
    """Acts as a `tarfile.TarFile`."""

    def _archive(self, stored: Any) -> Any:
        return tarfile.open(fileobj=stored)


class _LazyZip(_LazyArchive):
    """Acts as a `zipfile.ZipFile`."""

    def _archive(self, stored: Any) -> Any:
        return zipfile.ZipFile(stored)


_ARCHIVES = {"tar": _LazyTar, "zip": _LazyZip}
