"""The files of a commit, which never change, and so are listed once and then cached.

A listing has all that lies below one folder, and takes an API call for each 1,000 entries. It is of
the narrowest folder at first, as a repository may be huge. Later ones are of ever wider folders, so
that data in many folders does not cost a call for each.
"""

import glob
import re
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from shardpipes.storage import progress
from shardpipes.storage.files import File, HubFile
from shardpipes.storage.hub import records
from shardpipes.storage.hub.addresses import Address, address_of
from shardpipes.storage.hub.api import Client
from shardpipes.storage.hub.commits import commit_of

# Each file's size, Git hash and whether it is in large-file storage, by its path in the repository.
_Entries: TypeAlias = dict[str, tuple[int, str, bool]]

_NARROW_LISTINGS = 3


class _Listing:
    """All the files below one folder."""

    def __init__(self, entries: _Entries) -> None:
        self.entries, self._paths = entries, sorted(entries)

    def below(self, folder: str) -> list[str]:
        if not folder:
            return self._paths
        # "0" is the character after "/".
        start, stop = (bisect_left(self._paths, folder + end) for end in "/0")
        return self._paths[start:stop]


_listings: dict[Path, dict[str, _Listing]] = {}  # for each commit's folder in the cache, by folder


class Tree:
    """The commit that the job reads for `url`. `commit` is for a URL beside a listed file."""

    def __init__(self, url: str, options: Mapping[str, Any], commit: str | None = None) -> None:
        address = address_of(url)
        assert address is not None
        self._address: Address = address
        self._client, self._path = Client(options), address.path.strip("/")
        self._commit = commit or commit_of(self._client, address.repo, address.revision)
        self._home = records.path_for("trees", str(address.repo), self._commit)
        self._known = _listings.setdefault(self._home, {})

    def file(self) -> HubFile:
        """Return the file at the URL, or raise `IsADirectoryError` or `FileNotFoundError`."""
        folder, _, name = self._path.rpartition("/")
        # A name with no suffix is likely a folder, whose parent may be far larger.
        if not name or ("." not in name and self._cached(folder) is None and self.below()):
            raise IsADirectoryError
        if entry := self._listing(folder).entries.get(self._path):
            return self._file(self._path, entry)
        if self.below():
            raise IsADirectoryError
        raise FileNotFoundError(f"the commit {self._commit[:10]} has no such file or folder")

    def below(self) -> list[File]:
        """Return the files at any depth below the URL's folder."""
        return self._files_below(self._path)

    def children(self) -> list[File]:
        """Return the files directly in the URL's folder, or the URL's own file."""
        with suppress(IsADirectoryError):
            return [self.file()]
        start = len(f"{self._address.root}/{self._path}".rstrip("/")) + 1
        return [file for file in self.below() if "/" not in file.url[start:]]

    def matches(self) -> list[File]:
        """Return the files and folders that match the URL as a glob. A folder's ends in "/"."""
        from fsspec.utils import glob_translate

        root, pattern = self._address.root, self._address.path
        fixed = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        files = self._files_below(fixed)
        expression = re.compile(glob_translate(f"{glob.escape(root)}/{pattern}"))
        folders: set[str] = set()
        for file in files:
            folder = file.url
            while len(folder := folder.rpartition("/")[0]) > len(root) and folder not in folders:
                folders.add(folder)
        end = "/" * pattern.endswith(("/", "/**"))
        return [file for file in files if expression.match(file.url)] + [
            File(f"{folder}/", 0, "") for folder in folders if expression.match(folder + end)
        ]

    def _file(self, path: str, entry: tuple[int, str, bool]) -> HubFile:
        return HubFile(f"{self._address.root}/{path}", entry[0], entry[1], self._commit, entry[2])

    def _files_below(self, folder: str) -> list[File]:
        listing = self._listing(folder)
        return [self._file(path, listing.entries[path]) for path in listing.below(folder)]

    def _listing(self, folder: str) -> _Listing:
        """Return a listing of `folder`, or of a folder above it."""
        if (listing := self._in_memory(folder)) is not None:
            return listing
        with records.locked(self._home):
            if (listing := self._cached(folder)) is None:
                made = max(len(self._known), len(list(self._home.glob("[!.]*"))))
                folders = _upwards(folder)
                folder = folders[min(max(made + 1 - _NARROW_LISTINGS, 0), len(folders) - 1)]
                path = self._home / records.digest(folder)
                entries = records.from_job(path, _Entries, lambda: self._fetch(folder))
                records.write(path, entries)
                self._known[folder] = listing = _Listing(entries)
        return listing

    def _in_memory(self, folder: str) -> _Listing | None:
        return next((self._known[top] for top in _upwards(folder) if top in self._known), None)

    def _cached(self, folder: str) -> _Listing | None:
        for top in _upwards(folder) if self._in_memory(folder) is None else ():
            if (entries := records.read(self._home / records.digest(top), _Entries)) is not None:
                self._known[top] = _Listing(entries)
        return self._in_memory(folder)

    def _fetch(self, folder: str) -> _Entries:
        repo = self._address.repo

        def fetch(api: Any) -> _Entries:
            from huggingface_hub.errors import EntryNotFoundError

            listing, where = {}, {"revision": self._commit, "repo_type": repo.kind}
            with suppress(EntryNotFoundError):
                for entry in api.list_repo_tree(repo.name, folder, recursive=True, **where):
                    if hasattr(entry, "blob_id"):
                        listing[entry.path] = entry.size, entry.blob_id, entry.lfs is not None
                        progress.advance()
            return listing

        with progress.showing("listing", "file"):
            return self._client.call(fetch, repo, self._commit)


def _upwards(folder: str) -> list[str]:
    """Return `folder` and those above it, up to the repository's top, which is ""."""
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:depth]) for depth in range(len(parts), -1, -1)]
