"""A listed file or folder, a byte range, and the rules for which files of a folder are data."""

import glob
import os
import re
import reprlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import unquote

from shardpipes.errors import DataError
from shardpipes.storage.compression import strip_compression
from shardpipes.storage.urls import is_url, is_web, redacted

JOBS_FOLDER = ".shardpipes-written"  # where `sp.write` keeps its records, beside the shards
HUDI_PREFIX = ".hoodie"  # of the names under which a Hudi table keeps its records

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

    @property
    def cache_url(self) -> str:
        """The URL by which the cache knows the file."""
        return self.url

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


@dataclass(frozen=True, slots=True, repr=False)
class HubFile(File):
    """A file of one commit on the Hugging Face Hub. Its version is a hash of its content."""

    commit: str = field(compare=False)
    is_large: bool  # whether the Hub sends requests for it on to another host

    @property
    def cache_url(self) -> str:
        """The URL without a commit, as a file that a new commit leaves alone is still cached."""
        return self.url.replace(f"@{self.commit}/", "/", 1)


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


class Folder(NamedTuple):
    """A folder that was given as a path, and the files at any depth below it."""

    url: str  # with no separator at its end
    data: list[File]  # those that have the wanted suffixes, sorted
    others: list[File]  # the rest, with writers' hidden records; a web server's have no size

    @classmethod
    def of(cls, url: str, files: list[File], suffixes: tuple[str, ...]) -> "Folder":
        """Sort the `files` that were listed below `url` into data and others."""
        url = url.rstrip("/")
        start = len(url)
        aside = {
            file.url
            for file in files
            if file.url.find("/.", start) >= 0 or file.url.find("/_", start) >= 0
            for parts in [file.url[start:].split("/")]
            if any(map(hidden, parts)) or any(map(is_scratch, parts[:-1]))
        }
        data = data_files((file for file in files if file.url not in aside), url, suffixes)
        taken = {file.url for file in data} if len(data) < len(files) else None
        return cls(url, data, [file for file in files if file.url not in taken] if taken else [])

    def path_of(self, file: File) -> str:
        """Return the path of a file from this folder down, with "/" between its parts."""
        path = file.url[len(self.url) + 1 :]
        return unquote(path) if is_web(self.url) else path.replace(os.sep, "/")

    def glob(self, pattern: str) -> str:
        """Return the glob for `pattern` in this folder, in quotes, to be shown in an error."""
        return repr(f"{glob.escape(redacted(self.url))}/{pattern}")

    def pattern_of(self, files: list[File], depth: int = 0) -> str:
        """Return a pattern for the paths of `files`, without their first `depth` parts."""
        nested = any(self.path_of(file).count("/") > depth for file in files)
        return f"{'**/' * nested}*{shared_suffix(files)}"

    def __str__(self) -> str:
        return redacted(self.url)


# Returns the files to take from a folder, or raises if it can't be read as one data set.
Chooser = Callable[[Folder], list[File]]


def many_files(urls: list[str], sizes: list[int], versions: list[str]) -> list[File]:
    """Build a `File` for each URL, one field at a time, as a frozen class's `__init__` is slow."""
    files: list[File] = list(map(object.__new__, repeat(File, len(urls))))
    for name, values in (("url", urls), ("size", sizes), ("version", versions)):
        deque(map(getattr(File, name).__set__, files, values), maxlen=0)
    return files


def shared_suffix(files: list[File]) -> str:
    """Return a pattern for the files' suffix, such as ".jsonl.gz", or "" if they share none."""
    suffixes = set()
    for file in files:
        name = os.path.basename(file.url)
        stem = os.path.splitext(strip_compression(name))[0]
        suffixes.add(name[len(stem) :])
    shared = os.path.commonprefix(list(suffixes))  # noqa: RUF071
    return shared + "*" * (len(suffixes) > 1) if len(shared) > 1 else ""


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
    """Drop the files in scratch folders, unless `location` names the folder."""
    named = [part for part in location.split("/") if part.startswith("_")]
    skipped = {
        file.url: part
        for file in files
        if "/_" in file.url
        for part in file.url.split("/")[:-1]
        if is_scratch(part) and not any(fnmatchcase(part, pattern) for pattern in named)
    }
    if len(skipped) == len(files):
        raise DataError(
            f"{redacted(location)} matches only files under "
            f"{' and '.join(sorted(set(skipped.values())))}, where tools such as Spark keep their "
            "working files; name that folder in the path to read them"
        )
    return [file for file in files if file.url not in skipped] if skipped else files


def data_files(files: Iterable[File], folder: str, suffixes: tuple[str, ...]) -> list[File]:
    """Return a folder's files that end in one of `suffixes`, sorted. No suffixes means all."""
    kept, skipped = [], []
    usual = tuple(suffix + more for suffix in suffixes for more in ("", ".gz", ".zst"))
    for file in sorted(files, key=attrgetter("url")):
        if (
            not suffixes
            or file.url.endswith(usual)  # only a quicker way to the same answer
            or strip_compression(file.name).lower().endswith(suffixes)
        ):
            kept.append(file)
        elif not is_companion(file):
            skipped.append(file.name)
    if kept:
        return kept
    cause = (
        f": {len(skipped)} files don't end in {' or '.join(suffixes)} "
        f"({reprlib.repr(skipped[:4])}); a glob such as 'folder/*' reads files of any name"
    )
    raise DataError(f"the folder {redacted(folder)} has no data files{cause if skipped else ''}")
