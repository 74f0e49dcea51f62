"""Finding a sidecar file, such as the .idx that belongs to a .bin."""

import os
from collections.abc import Mapping
from typing import Any

from shardpipes.storage.files import File, HubFile
from shardpipes.storage.hub.addresses import address_of
from shardpipes.storage.hub.trees import Tree
from shardpipes.storage.local import local_files
from shardpipes.storage.retries import is_absence, retried
from shardpipes.storage.transfer import backend_for
from shardpipes.storage.urls import is_url, without_query


def find_sidecar(file: File, suffix: str, options: Mapping[str, Any]) -> File | None:
    """Return the file at the same path as `file` but with `suffix`, or None if there is none."""
    plain = without_query(file.url) if file.remote else file.url
    url = os.path.splitext(plain)[0] + suffix + file.url[len(plain) :]
    return find_file(url, options, file.commit if isinstance(file, HubFile) else None)


def find_file(url: str, options: Mapping[str, Any], commit: str | None = None) -> File | None:
    """Return the file at a URL or an absolute path, or None. `commit` is as for `Tree`."""
    if not is_url(url):
        return local_files(url, ())[0] if os.path.isfile(url) else None

    def attempt() -> File | None:
        try:
            if address_of(url):
                return Tree(url, options, commit).file()
            size, version, _ = backend_for(url, options).stat()
        except Exception as error:
            if is_absence(error):
                return None
            raise
        return File(url, size, version)

    return retried(attempt, url, options)
