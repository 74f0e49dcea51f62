"""The file metadata and the errors that the HTTP, S3 and fsspec backends share."""

from collections.abc import Mapping
from typing import NamedTuple

CHANGED = "it has changed since it was listed; build the pipe again"


class Stat(NamedTuple):
    """A remote file's size, version (such as an ETag, or "") and Content-Encoding."""

    size: int
    version: str
    encoding: str = ""


class ReadError(Exception):
    """A failure that a retry would not solve. Its message says what is wrong with the file."""


class FileChangedError(ReadError):
    """The file on the server is not the one that was listed, or that was read in part."""

    def __str__(self) -> str:
        return ": ".join((*self.args, CHANGED))


class UnknownSizeError(ReadError):
    """The server does not say how large the file is."""

    def __str__(self) -> str:
        return "the server does not give the file's size; download the file first"


class RangeIgnoredError(Exception):
    """The server answered a range request with the whole file."""


class HttpStatusError(Exception):
    """A response with an error status."""

    def __init__(self, status: int, reason: str | None, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP Error {status}: {reason}")
        self.status, self.headers = status, headers
