"""Parsing URLs, and removing their credentials from paths and errors that are shown."""

import re
from urllib.parse import unquote

from shardpipes.storage.responses import HttpStatusError, ReadError

_SCHEME = re.compile(r"[A-Za-z][\w+.-]+(::|://)")
# Up to the last "@" of the host part, or of a password that holds an unescaped "/".
_USERINFO = re.compile(r"(?<=://)(?:[^/?#]*|[^/?#:\[]*:(?!\d+[/?#])[^?#]*)@")
# Azure writes a container's name where others write a user's.
_CONTAINER = re.compile(r"(abfs|wasb)s?://[a-z0-9$-]+@")
_QUERY = re.compile(r"[?#].*", re.DOTALL)
_ANY_URL = re.compile(r"\w+://[^\s'\"]+")


def is_url(location: str) -> bool:
    return _SCHEME.match(location) is not None


def is_web(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def without_query(url: str) -> str:
    # In an object store's key, "#" and "?" are ordinary characters, unless options follow.
    return _QUERY.sub("", url) if is_web(url) else re.sub(r"\?[^/]*=.*", "", url)


def without_userinfo(url: str) -> tuple[str, str]:
    """The URL without `user:password@`, and that part without its `@`."""
    if "@" not in url or _CONTAINER.match(url):
        return url, ""
    match = _USERINFO.search(url)
    return _USERINFO.sub("", url), match[0][:-1] if match else ""


def origin(url: str) -> str:
    """The scheme, host and port.

    >>> origin("HTTPS://me:secret@Host:8000/a")
    'https://host:8000'
    """
    return "/".join(without_query(without_userinfo(url)[0]).split("/", 3)[:3]).lower()


def redacted(location: str) -> str:
    """Return `location` without its credentials and query, so that it is safe to show.

    >>> redacted("https://me:secret@host/a.tar?token=secret")
    'https://host/a.tar'
    """
    return without_query(without_userinfo(location)[0]) if is_url(location) else location


def describe(error: BaseException, url: str, options: object = None) -> str:
    """Return a library's error as text, without any secrets from the URL or the options."""
    text = _ANY_URL.sub(lambda match: redacted(match[0]), str(error))
    bare, userinfo = without_userinfo(url)
    secrets = [bare[len(without_query(bare)) :], *userinfo.split(":", 1), *_texts(options)]
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) > 3:
            # An error may quote a header's value in its escaped form.
            text = text.replace(secret, "***").replace(repr(secret)[1:-1], "***")
    if isinstance(error, ReadError | HttpStatusError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _texts(value: object) -> list[str]:
    """Return the strings among the values of nested dicts and tuples."""
    if isinstance(value, dict | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts(item)]
    return [value] if isinstance(value, str) else []
