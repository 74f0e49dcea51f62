"""Comparing content with the hash that it should have."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from shardpipes import checks
from shardpipes.datapipes.files.handles import Item, LazyFile, pair
from shardpipes.datapipes.files.streams import BadContent, byte_chunks
from shardpipes.storage.urls import public


@dataclass(frozen=True)
class Hashes:
    expected: Mapping[Any, str]
    kind: str

    def __post_init__(self) -> None:
        if not isinstance(self.expected, Mapping):
            raise TypeError(f"hash_dict must map paths to hashes, not {self.expected!r}")
        checks.choice("hash_type", self.kind, ("md5", "sha1", "sha256", "sha512"))
        spelled = {str(path): str(value).lower() for path, value in self.expected.items()}
        object.__setattr__(self, "expected", spelled)

    def check_hash(self, item: Item) -> Item:
        path, content = pair(item)
        if hasattr(content, "read"):
            content = LazyFile.of(content)
            stored = LazyFile(content.stored)  # whatever the mode, the hash is that of the bytes
        else:
            stored = content
        self.check(path, byte_chunks(stored))
        return path, content

    def check(self, path: Any, chunks: Iterable[bytes]) -> None:
        shown = public(str(path))
        if (expected := self.expected.get(str(path))) is None:
            raise BadContent(f"hash_dict has no hash for {shown}")
        if (found := _digest(self.kind, chunks)) != expected:
            raise BadContent(f"{shown} has the {self.kind} hash {found}, and not {expected}")

    def holds_for(self, path: str) -> bool:
        status = os.stat(path)
        version = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        return _of_file(self.kind, path, version) == self.expected.get(path)


def _digest(kind: str, chunks: Iterable[bytes]) -> str:
    digest = hashlib.new(kind, usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


@lru_cache(1 << 16)
def _of_file(kind: str, path: str, version: object) -> str:
    """Cached, so that not every epoch reads the file twice."""
    with open(path, "rb") as file:
        return _digest(kind, byte_chunks(file))
