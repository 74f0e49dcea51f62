"""Listing remote files, in few round trips."""

import glob
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from shardpipes.errors import DataError
from shardpipes.storage import filesystems
from shardpipes.storage.files import File, chosen, hidden
from shardpipes.storage.transfer import remote, retried
from shardpipes.storage.urls import is_url, is_web, public, without_query

T = TypeVar("T")

_PARALLEL_REQUESTS = 64


def remote_files(
    urls: list[str], options: Mapping[str, Any], suffixes: tuple[str, ...]
) -> dict[str, list[File]]:
    if not urls:
        return {}
    known = _listed_together(urls, options)

    def resolve(url: str) -> list[File]:
        return [known[url]] if url in known else _resolved(url, options, suffixes)

    return dict(zip(urls, _in_parallel(resolve, urls), strict=True))


def _in_parallel(function: Callable[[str], T], urls: list[str]) -> list[T]:
    results: list[T] = []
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        # In slices, so that a failure does not leave a million requests queued.
        for start in range(0, len(urls), 4096):
            results += pool.map(function, urls[start : start + 4096])
    return results


def _listed_together(urls: list[str], options: Mapping[str, Any]) -> dict[str, File]:
    """One listing in place of a request for each of many names in one S3 folder."""
    folders: dict[str, list[str]] = {}
    for url in urls:
        if re.fullmatch(r"s3://[^*?\[]+/[^*?\[/]+", url):
            folders.setdefault(url.rpartition("/")[0], []).append(url)
    known: dict[str, File] = {}
    for folder, members in folders.items():
        prefix = os.path.commonprefix(members)[len(folder) + 1 :]  # noqa: RUF071
        if len(members) > 2:

            def attempt(folder: str = folder, prefix: str = prefix) -> list[File]:
                try:
                    return _listing(folder, options, "find", prefix=prefix)
                except PermissionError:
                    return []  # the right to read objects does not include listing them

            known |= {file.url: file for file in retried(attempt, folder, options)}
    return known


def _resolved(url: str, options: Mapping[str, Any], suffixes: tuple[str, ...]) -> list[File]:
    pattern = "*" in without_query(url) if is_web(url) else glob.has_magic(without_query(url))

    def single() -> File | None:
        nonlocal pattern
        try:
            return File(url, *remote(url, options).stat())
        except IsADirectoryError:
            pattern = False
        except FileNotFoundError:
            if not pattern:
                raise
        return None

    def stated(link: str) -> File:
        return File(link, *retried(remote(link, options).stat, link, options))

    many = "*" in without_query(url) or url.endswith("/")
    if not many and (file := retried(single, url, options)):
        return [file]
    files = retried(
        lambda: (_matches if pattern else _folder)(url, options, suffixes), url, options
    )
    # A web server's index pages give no sizes.
    return _in_parallel(stated, [file.url for file in files]) if is_web(url) else files


def _folder(url: str, options: Mapping[str, Any], suffixes: tuple[str, ...]) -> list[File]:
    files = _visible(_listing(url.rstrip("/") + "/", options, "find"), url)
    return chosen([file for file in files if not file.url.endswith("/")], url, suffixes)


def _matches(pattern: str, options: Mapping[str, Any], suffixes: tuple[str, ...]) -> list[File]:
    fixed = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
    files = []
    for match in _visible(_listing(pattern, options, "glob"), fixed):
        if not match.url.endswith("/"):
            files.append(match)
        elif "**" not in pattern and match.url != f"{fixed}/":
            files += _folder(match.url, options, suffixes)
    if not files:
        raise DataError(f"no file matches {public(pattern)}")
    return sorted(files, key=lambda file: file.url)


def _listing(url: str, options: Mapping[str, Any], method: str, **arguments: str) -> list[File]:
    """What the file system's `find` or `glob` gives. A folder's URL ends in a slash."""
    system, path = filesystems.connect(url, options)
    system.invalidate_cache()
    # What the file system strips off a URL, such as a host and a password, is put back.
    stripped = url.rstrip("/").removesuffix(path.rstrip("/"))
    files = {}
    for name, info in getattr(system, method)(path, detail=True, **arguments).items():
        found = name if is_url(name) else stripped + name
        if info["type"] == "directory":
            found = found.rstrip("/") + "/"
        # An index page's links with a query only sort it.
        if not (is_web(found) and found != without_query(found)):
            files[found] = File(found, info["size"] or 0, filesystems.version_of(info))
    return list(files.values())


def _visible(files: list[File], folder: str) -> list[File]:
    start = len(folder.rstrip("/")) + 1
    return [file for file in files if not any(map(hidden, file.url[start:].split("/")))]
