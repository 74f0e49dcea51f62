"""The file metadata and the errors that the HTTP, S3 and fsspec backends share."""

from collections.abc import Mapping
from typing import NamedTuple

CHANGED = "it has changed since it was listed; build the pipe again"
NO_SIZE = "the server does not give the file's size; download the file first"


class Stat(NamedTuple):
    """A remote file's size, version (such as an ETag, or "") and Content-Encoding."""

    size: int
    version: str
    encoding: str = ""


class UnusableResponse(Exception):
    """A problem with a response that a retry would not solve, such as a changed file."""


class RangesUnsupported(Exception):
    """The server answered a range request with the whole file."""


class HTTPError(Exception):
    """A response with an error status."""

    def __init__(self, status: int, reason: str | None, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP Error {status}: {reason}")
        self.status, self.headers = status, headers
