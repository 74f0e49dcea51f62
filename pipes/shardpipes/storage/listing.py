"""Listing remote files, folders and globs, in few round trips."""

import glob
import os
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from shardpipes.errors import DataError
from shardpipes.storage import filesystems, progress
from shardpipes.storage.compression import compressed
from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import Chooser, ContentEncodedFile, File, Folder, hidden, is_scratch
from shardpipes.storage.hub.addresses import address_of
from shardpipes.storage.hub.api import Client
from shardpipes.storage.hub.commits import has_moved
from shardpipes.storage.hub.trees import Tree
from shardpipes.storage.index_pages import linked_urls
from shardpipes.storage.retries import retried
from shardpipes.storage.transfer import backend_for
from shardpipes.storage.urls import is_url, is_web, redacted, without_query

T = TypeVar("T")
# Returns the files to take from the folder at a URL.
_FolderLister = Callable[[str], list[File]]

_PARALLEL_REQUESTS, _QUEUED_REQUESTS = 64, 4096
# S3 Express has names of its own for its buckets, and lists only by a prefix that ends in "/".
_S3_EXPRESS = re.compile(r"s3://[^/]*--xa?-s3(/|$)")


def remote_files(
    urls: list[str], options: Mapping[str, Any], suffixes: tuple[str, ...], choose: Chooser
) -> dict[str, list[File]]:
    """Return the files that each URL stands for.

    A folder gives what `choose` takes of its files with `suffixes`.
    """
    if not urls:
        return {}
    known = _listed_together(urls, options)

    def in_folder(url: str) -> list[File]:
        folder = Folder.of(url, files_below(url, options), suffixes)
        return choose(folder._replace(data=with_sizes(folder.data, options)))

    def resolve(url: str) -> list[File]:
        return [known[url]] if url in known else _list_url(url, options, in_folder)

    # The Hub's files are looked up in a few listings, which threads would only wait for.
    on_hub = {url: address for url in urls if (address := address_of(url))}
    others = [url for url in urls if url not in on_hub]
    files = dict(zip(others, _in_parallel(resolve, others), strict=True))
    try:
        return files | {url: resolve(url) for url in on_hub}
    except DataError:
        names = {(address.repo, address.revision) for address in on_hub.values()}
        if not [name for name in names if has_moved(Client(options), *name)]:
            raise
    return files | {url: resolve(url) for url in on_hub}


def _in_parallel(function: Callable[[str], T], urls: list[str]) -> list[T]:
    return list(in_threads(function, urls, _PARALLEL_REQUESTS, _QUEUED_REQUESTS))


def _listed_together(urls: list[str], options: Mapping[str, Any]) -> dict[str, File]:
    """Look up URLs that share an folder of a bucket with one listing, not one request each."""
    folders: dict[str, list[str]] = {}
    for url in urls:
        if re.fullmatch(r"(s3|hf)://[^*?\[]+/[^*?\[/]+", url) and not address_of(url):
            folders.setdefault(url.rpartition("/")[0], []).append(url)
    known: dict[str, File] = {}
    for folder, members in folders.items():
        prefix = os.path.commonprefix(members)[len(folder) + 1 :]  # noqa: RUF071
        if len(members) > 2:

            def attempt(folder: str = folder, prefix: str = prefix) -> list[File]:
                try:
                    # With no prefix, `find` would go through all that lies below the folder.
                    if folder.startswith("hf://") or _S3_EXPRESS.match(folder) or not prefix:
                        return _listing(folder, options, "ls")
                    return _listing(folder, options, "find", prefix=prefix)
                except (PermissionError, FileNotFoundError):
                    return []  # the right to read objects does not include listing them

            known |= {file.url: file for file in retried(attempt, folder, options)}
    return known


def _list_url(url: str, options: Mapping[str, Any], in_folder: _FolderLister) -> list[File]:
    """Return the files of one URL, which may be a file, a folder or a glob."""
    is_pattern = "*" in without_query(url) if is_web(url) else glob.has_magic(without_query(url))

    def as_file() -> File | None:
        nonlocal is_pattern
        try:
            return stat_file(url, options)
        except IsADirectoryError:
            is_pattern = False
        except FileNotFoundError:
            if not is_pattern:
                raise
        return None

    never_a_file = "*" in without_query(url) or url.endswith("/")
    if not never_a_file and (file := retried(as_file, url, options)):
        return [file]
    return _list_glob(url, options, in_folder) if is_pattern else in_folder(url)


def with_sizes(files: list[File], options: Mapping[str, Any]) -> list[File]:
    """Return listed files with their sizes and versions, which a web server's index pages lack."""

    def stat(url: str) -> File:
        return retried(lambda: stat_file(url, options), url, options)

    urls = [file.url for file in files if is_web(file.url) and not file.size]
    known = dict(zip(urls, _in_parallel(stat, urls), strict=True)) if urls else {}
    return [known.get(file.url, file) for file in files]


def stat_file(url: str, options: Mapping[str, Any]) -> File:
    """Ask the server for the size and version of the file at `url`, without retrying."""
    if address_of(url):
        return Tree(url, options).file()
    size, version, encoding = backend_for(url, options).stat()
    progress.advance()
    file = File(url, size, version)
    if encoding and size and not compressed(file.name):
        return ContentEncodedFile(url, size, version, ".gz" if encoding == "gzip" else ".zst")
    return file


def files_in(url: str, options: Mapping[str, Any]) -> list[str]:
    """Return the sorted URLs of the files directly in a folder, or a file's own URL."""
    files = retried(lambda: _listing(url, options, "ls"), url, options)
    return sorted(file.url for file in files if not file.url.endswith("/"))


def files_from(prefix: str, options: Mapping[str, Any]) -> list[str]:
    """The sorted URLs of all S3 objects that begin with `prefix`."""
    folder, _, start = (prefix if prefix.count("/") > 2 else f"{prefix}/").rpartition("/")
    narrowed = {} if _S3_EXPRESS.match(folder) else {"prefix": start}
    files = retried(lambda: _listing(folder, options, "find", **narrowed), prefix, options)
    return sorted(file.url for file in files if file.url.startswith(prefix) and file.url[-1] != "/")


def files_below(url: str, options: Mapping[str, Any]) -> list[File]:
    """Return the files at any depth below a folder, with the hidden ones."""
    files = retried(lambda: _listing(url.rstrip("/") + "/", options, "find"), url, options)
    return [file for file in files if not file.url.endswith("/")]


def _list_glob(pattern: str, options: Mapping[str, Any], in_folder: _FolderLister) -> list[File]:
    """Return the files that match a glob, and the data files of the folders that match."""
    fixed = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
    matches = _visible(retried(lambda: _listing(pattern, options, "glob"), pattern, options), fixed)
    files = with_sizes([match for match in matches if not match.url.endswith("/")], options)
    for match in matches:
        if match.url.endswith("/") and "**" not in pattern and match.url != f"{fixed}/":
            files += in_folder(match.url)
    if not files:
        raise DataError(f"no file matches {redacted(pattern)}")
    return sorted(files, key=lambda file: file.url)


def _listing(url: str, options: Mapping[str, Any], method: str, **arguments: str) -> list[File]:
    """Call the file system's `ls`, `find` or `glob`. A folder's URL in the result ends in "/"."""
    if is_web(url):
        return [File(link, 0, "") for link in _web_listing(url, options, method)]
    if address_of(url):
        return {"ls": Tree.children, "find": Tree.below, "glob": Tree.matches}[method](
            Tree(url, options)
        )
    system, path = filesystems.connect(url, options)
    asked = path
    if method == "glob" and _S3_EXPRESS.match(url):
        # fsspec lists by the text before the first wildcard, so that name has to begin with one.
        asked = re.sub(r"^([^*?\[]*/)([^*?\[/!])(?=[^/]*[*?\[])", r"\1[\2]", path)
    system.invalidate_cache()
    failures: list[tuple[str, Exception]] = []
    token = filesystems.listing_failures.set(failures)
    try:
        listed = getattr(system, method)(asked, detail=True, **arguments)
    finally:
        filesystems.listing_failures.reset(token)
    for folder, error in failures:
        if not isinstance(error, FileNotFoundError) and _could_match(
            folder, path, method == "glob"
        ):
            raise error
    if method == "ls":
        listed = {info["name"]: info for info in listed}
    to_url, files = _url_maker(url, path), {}
    for name, info in listed.items():
        file_url = name if is_url(name) else to_url(name)
        if info["type"] == "directory":
            file_url = file_url.rstrip("/") + "/"
        files[file_url] = File(file_url, info["size"] or 0, filesystems.version_of(info))
    return list(files.values())


def _web_listing(url: str, options: Mapping[str, Any], method: str) -> list[str]:
    """Return the URLs that a web server's index pages give for `ls`, `find` or `glob`."""
    if url != without_query(url):
        raise DataError(
            f"{redacted(url)} has a query, so it can't be listed as a folder or a glob; name its "
            "files with a brace range, or give a token in storage_options={'headers': ...}"
        )
    if method != "glob":
        return linked_urls(url.rstrip("/") + "/", "*" if method == "ls" else "**", options)
    # The folder ends before the first wildcard of the path. An IPv6 host has brackets too.
    start = len(re.sub(r"(://[^/]*/(?:[^*\[]*/)?).*", r"\1", url))
    return linked_urls(url[:start], url[start:], options)


def _could_match(folder: str, path: str, is_pattern: bool) -> bool:
    """Whether `folder` could hold files that a listing of `path` gives."""
    parts, asked = folder.rstrip("/").split("/"), path.rstrip("/").split("/")
    if any((hidden(part) or is_scratch(part)) and part not in asked for part in parts):
        return False
    fixed = asked[: asked.index("**")] if "**" in asked else asked
    return not is_pattern or all(map(fnmatchcase, parts, fixed))


def _url_maker(url: str, path: str) -> Callable[[str], str]:
    """Return a function that turns the file system's paths back into URLs.

    It restores what the file system removed from `url` to get `path`, such as a host or a password.
    """
    scheme, _, rest = url.partition("://")
    written, stripped = rest.rstrip("/").split("/"), path.rstrip("/").split("/")
    while written and stripped and written[-1] == stripped[-1]:
        del written[-1], stripped[-1]
    return lambda name: f"{scheme}://" + "/".join(written + name.split("/")[len(stripped) :])


def _visible(files: list[File], folder: str) -> list[File]:
    """Drop the files that have a hidden name in their path below `folder`."""
    start = len(folder.rstrip("/")) + 1
    return [file for file in files if not any(map(hidden, file.url[start:].split("/")))]
