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
from shardpipes.storage.urls import redacted


@dataclass(frozen=True)
class Hashes:
    """The expected hash of each path, from the user's `hash_dict`."""

    expected: Mapping[Any, str]
    hash_type: str
    rewind: bool = True  # whether a file is left at its start, and not at its end

    def __post_init__(self) -> None:
        if not isinstance(self.expected, Mapping):
            raise TypeError(f"hash_dict must map paths to hashes, not {self.expected!r}")
        checks.choice("hash_type", self.hash_type, ("md5", "sha1", "sha256", "sha512"))
        normalised = {str(path): str(value).lower() for path, value in self.expected.items()}
        object.__setattr__(self, "expected", normalised)

    def check_hash(self, item: Item) -> Item:
        """Return the item if its content has the expected hash, and raise otherwise."""
        path, content = pair(item)
        if hasattr(content, "read"):
            content = LazyFile.of(content)
            stored = LazyFile(content.stored)  # whatever the mode, the hash is that of the bytes
        else:
            stored = content
        self.check(path, byte_chunks(stored))
        while not self.rewind and isinstance(content, LazyFile) and content.read(1 << 20):
            pass
        return path, content

    def check(self, path: Any, chunks: Iterable[bytes]) -> None:
        public_path = redacted(str(path))
        if (expected := self.expected.get(str(path))) is None:
            raise BadContent(f"hash_dict has no hash for {public_path}")
        if (actual := _digest(self.hash_type, chunks)) != expected:
            raise BadContent(
                f"{public_path} has the {self.hash_type} hash {actual}, and not {expected}"
            )

    def matches_file(self, path: str) -> bool:
        """Whether the local file at `path` has the expected hash."""
        status = os.stat(path)
        version = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        return _file_digest(self.hash_type, path, version) == self.expected.get(path)


def _digest(hash_type: str, chunks: Iterable[bytes]) -> str:
    digest = hashlib.new(hash_type, usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


@lru_cache(1 << 16)
def _file_digest(hash_type: str, path: str, version: object) -> str:
    """Hash a file. The result is cached by `version`, so later epochs need not hash it."""
    with open(path, "rb") as file:
        return _digest(hash_type, byte_chunks(file))
