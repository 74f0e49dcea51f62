"""A listed file, a byte range of it, and the rules for which files of a folder are data."""

import os
import re
import reprlib
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import unquote

from shardpipes.errors import DataError, warn
from shardpipes.storage.compression import strip_compression
from shardpipes.storage.urls import is_url, is_web, redacted

_MARKER = re.compile(r"_(SUCCESS|temporary|(common_)?metadata|(started|committed)_.*|_MACOSX)")
# Hadoop and pyarrow skip every name with a "_" in front, but `_background_noise_` is data.
_SCRATCH = re.compile(r"_(staging|temporary)([-_.].*)?|_delta_log|_spark_metadata")
# Files that accompany data without being data.
_COMPANION = re.compile(
    r"(readme|licen[cs]e|notice|copying|citation|changelog|(md5|sha\d+)sums)\b.*"
    r"|.*\.(md|rst|py|sh|ipynb|ya?ml|toml|ini|crc|md5|sha\d+|idx|lock|log)|thumbs\.db",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True, repr=False)
class File:
    """A file as it was when listed. `url` may hold credentials; `str(file)` does not."""

    url: str  # or the absolute path of a local file
    size: int
    version: str  # an ETag or a modification time; "" if unknown

    @staticmethod
    def from_status(path: str, status: os.stat_result) -> "File":
        """Return the local file at the absolute `path`, as `status` describes it."""
        return File(path, status.st_size, str(status.st_mtime_ns))

    @property
    def remote(self) -> bool:
        return self.url[:1] != "/" and is_url(self.url)

    @property
    def name(self) -> str:
        if self.url[:1] == "/":
            return self.url.rpartition("/")[2]
        name = os.path.basename(redacted(self.url))
        return unquote(name) if is_web(self.url) else name

    def matches(self, status: os.stat_result) -> bool:
        """Whether a local file is still as it was listed."""
        return status.st_size == self.size and self.version in (str(status.st_mtime_ns), "")

    def __repr__(self) -> str:
        return self.url if self.url[:1] == "/" else redacted(self.url)


@dataclass(frozen=True, slots=True, repr=False)
class ContentEncodedFile(File):
    """A file that is served with a Content-Encoding under a name with no compression suffix.

    `name` appends the matching `suffix`, so that readers decompress the file.
    """

    suffix: str

    @property
    def name(self) -> str:
        return File(self.url, self.size, self.version).name + self.suffix


class ByteRange(NamedTuple):
    """The bytes of a file from `start` up to `stop`."""

    file: File
    start: int
    stop: int

    @classmethod
    def of(cls, file: File) -> "ByteRange":
        """Return the range that covers all of `file`."""
        return cls(file, 0, file.size)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def whole(self) -> bool:
        return self.size == self.file.size


def many_files(urls: list[str], sizes: list[int], versions: list[str]) -> list[File]:
    """Build a `File` for each URL, one field at a time, as a frozen class's `__init__` is slow."""
    files: list[File] = list(map(object.__new__, repeat(File, len(urls))))
    for field, values in (("url", urls), ("size", sizes), ("version", versions)):
        deque(map(getattr(File, field).__set__, files, values), maxlen=0)
    return files


def visible(names: list[str]) -> list[str]:
    return [name for name in names if name[:1] not in "._" or not hidden(name)]


def hidden(name: str) -> bool:
    """Whether listings skip `name`: a dot file, or a marker such as `_SUCCESS`."""
    return name[:1] == "." or (name[:1] == "_" and _MARKER.fullmatch(name) is not None)


def is_companion(file: File) -> bool:
    """Whether `file` is one that usually accompanies data, such as a README or a checksum."""
    return _COMPANION.fullmatch(file.name) is not None


def is_scratch(folder: str) -> bool:
    """Whether `folder` is the name of a writer's working folder, such as Spark's `_staging`."""
    return _SCRATCH.fullmatch(folder) is not None


def without_scratch(files: list[File], location: str) -> list[File]:
    """Drop the files in scratch folders, with a warning, unless `location` names the folder."""
    named = [part for part in location.split("/") if part.startswith("_")]
    skipped = {
        file.url: part
        for file in files
        if "/_" in file.url
        for part in file.url.split("/")[:-1]
        if is_scratch(part) and not any(fnmatchcase(part, pattern) for pattern in named)
    }
    if not skipped:
        return files
    message = (
        f"in {redacted(location)}, {len(skipped)} files under "
        f"{' and '.join(sorted(set(skipped.values())))} were skipped, as tools such as Spark "
        "keep their working files there; add that folder to the paths to read them"
    )
    if len(skipped) == len(files):
        raise DataError(message)
    warn(message)
    return [file for file in files if file.url not in skipped]


def data_files(files: Iterable[File], folder: str, suffixes: tuple[str, ...]) -> list[File]:
    """Return a folder's files that end in one of `suffixes`, sorted. No suffixes means all.

    Other files cause a warning if they could be data.
    """
    kept, skipped = [], []
    for file in sorted(files, key=attrgetter("url")):
        if (
            not suffixes
            or file.url.endswith(suffixes)
            or strip_compression(file.name).lower().endswith(suffixes)
        ):
            kept.append(file)
        elif not is_companion(file):
            skipped.append(file)
    others = ""
    if skipped:
        others = (
            f"{len(skipped)} files that don't end in {' or '.join(suffixes)} were skipped "
            f"({reprlib.repr([file.name for file in skipped[:4]])}); "
            "a glob such as 'folder/*' reads files of any name"
        )
    if not kept:
        raise DataError(f"the folder {redacted(folder)} has no data files{others and ': '}{others}")
    if skipped:
        warn(f"in {redacted(folder)}, {others}")
    return kept
