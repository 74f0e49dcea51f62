"""Taking an `hf://` URL apart."""

import re
from typing import NamedTuple
from urllib.parse import unquote

COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

# Buckets have no commits. They and other kinds of URL are left to fsspec.
_URL = re.compile(
    r"(hf://(?:(dataset|space|model)s/)?(?!(?:buckets|kernels|datasets|spaces|models)/)([\w.-]+/[\w.-]+)"
    r"(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?)(?:/(.*))?",
    re.DOTALL,
)


class Repo(NamedTuple):
    """A repository on the Hub."""

    kind: str  # "dataset", "model" or "space"
    name: str  # "owner/name"

    def __str__(self) -> str:
        return self.name if self.kind == "model" else f"{self.kind}s/{self.name}"


class Address(NamedTuple):
    """The parts of a URL such as `hf://datasets/owner/name@revision/path`."""

    root: str  # the URL as it was written, up to its path
    repo: Repo
    revision: str | None
    path: str


def address_of(url: str) -> Address | None:
    """Return the parts of `url`, or None if it is not in a repository on the Hub.

    >>> address_of("hf://datasets/me/data@refs/pr/1/a/b.txt")[1:]
    (Repo(kind='dataset', name='me/data'), 'refs/pr/1', 'a/b.txt')
    """
    if not (found := _URL.fullmatch(url)):
        return None
    root, kind, name, revision, path = found.groups()
    return Address(root, Repo(kind or "model", name), revision and unquote(revision), path or "")
