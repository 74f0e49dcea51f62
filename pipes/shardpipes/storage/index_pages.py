"""Listing an HTTP folder or glob, by following the links on the server's index pages."""

import glob
import html
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote, urljoin

from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import hidden, is_scratch
from shardpipes.storage.responses import HttpStatusError
from shardpipes.storage.retries import retried
from shardpipes.storage.urls import without_query, without_userinfo
from shardpipes.storage.web import HttpFile

# The target of an <a>, or a whole URL anywhere in the page.
_LINK = re.compile(
    r"""<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))|(https?://[^\s"'<>]+)""",
    re.IGNORECASE,
)
_PARALLEL_PAGES = 16


def linked_urls(folder: str, pattern: str, options: Mapping[str, Any]) -> list[str]:
    """Return the URLs below `folder` whose paths from there match the glob `pattern`.

    A folder's URL ends in "/", and so does `folder`. Only the pages of folders that could hold a
    match are read.
    """
    # An escaped character, such as %2A, stands for itself.
    parts = re.sub("(%[0-9A-Fa-f]{2})+", lambda match: glob.escape(unquote(match[0])), pattern)
    wanted = parts.rstrip("/").split("/")

    def links_of(page: str) -> list[str]:
        def attempt() -> list[str]:
            try:
                return [page + link for link in _links(folder + page, options)]
            except HttpStatusError as error:
                unwanted = (
                    hidden(name) or is_scratch(name) for name in {*_names(page)} - {*wanted}
                )
                if page and (error.status == 404 or any(unwanted)):
                    return []  # a dead link, or a folder that holds no data
                raise

        return retried(attempt, folder + page, options)

    found: set[str] = set()
    pages = [""]
    while pages:
        linked = in_threads(links_of, pages, _PARALLEL_PAGES, len(pages))
        new = {path for paths in linked for path in paths} - found
        found |= new
        pages = [
            path
            for path in sorted(new)
            if path.endswith("/") and _matches(_names(path), wanted, below=True)
        ]
    return [
        folder + path
        for path in sorted(found)
        if _matches(_names(path), wanted) and (path.endswith("/") or not pattern.endswith("/"))
    ]


def _links(folder: str, options: Mapping[str, Any]) -> set[str]:
    """Return the paths, relative to `folder`, of the links on its page that lead below it."""
    try:
        page = HttpFile(folder, options).html()
    except HttpStatusError as error:
        if error.status != 404:
            raise
        page = HttpFile(folder[:-1], options).html()  # some servers know it only without the "/"
    if page is None:
        return set()
    text, final_url = page
    moved_to = without_query(final_url)
    base = without_userinfo(moved_to if moved_to.endswith("/") else folder)[0]
    depth, paths = len(_address(base)), set()
    for groups in _LINK.findall(text):
        link = html.unescape("".join(groups)).strip()
        # A link with a query only sorts the page.
        if not re.search("[?#]", link):
            try:
                url = without_userinfo(urljoin(base, link))[0]
            except ValueError:  # it is not a URL
                continue
            if _address(url)[:depth] == _address(base):
                paths.add("/".join(url.split("/")[2 + depth :]))
    return {path for path in paths if not {"", ".", ".."} & {*_names(path)}}


def _address(url: str) -> list[str]:
    """Return the host and the names of the path. A page behind a proxy may give another scheme."""
    return _names(url.partition("://")[2])


def _names(path: str) -> list[str]:
    return [unquote(name) for name in path.rstrip("/").split("/")]


def _matches(names: list[str], wanted: list[str], *, below: bool = False) -> bool:
    """Whether a path matches a glob's parts, or with `below`, whether a longer path could."""
    if not names or not wanted:
        return bool(wanted) if below else names == wanted
    if wanted[0] != "**":
        return fnmatchcase(names[0], wanted[0]) and _matches(names[1:], wanted[1:], below=below)
    return below or any(_matches(names[at:], wanted[1:]) for at in range(len(names) + 1))
