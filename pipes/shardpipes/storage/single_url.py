"""Opening one URL as it is written, without expanding it and without the cache."""

from collections.abc import Mapping
from typing import Any

from shardpipes.storage.files import ContentEncodedFile, File
from shardpipes.storage.listing import stat_file
from shardpipes.storage.responses import UnknownSizeError
from shardpipes.storage.retries import retried
from shardpipes.storage.transfer import read_url

# A small response may be generated for each request, so its size and version can't be relied on.
_TAKEN_WHOLE_BYTES = 4 << 20


def file_or_content(url: str, options: Mapping[str, Any]) -> File | bytes:
    """Return a `File` to stream, or the content itself if it is small or of unknown size."""

    def stat() -> File | None:
        try:
            return stat_file(url, options)
        except (IsADirectoryError, UnknownSizeError):
            return None

    file = retried(stat, url, options)
    if file and (file.size > _TAKEN_WHOLE_BYTES or isinstance(file, ContentEncodedFile)):
        return file
    return read_url(url, options)
