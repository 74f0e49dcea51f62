"""Reading the index folder that `shardpipes index` writes (see docs/reference/files.md)."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import msgspec
import numpy as np

from shardpipes.errors import DataError
from shardpipes.formats.base import Record
from shardpipes.formats.files import RecordFiles
from shardpipes.index import misreadings, naming, packs
from shardpipes.index.maps import mapped
from shardpipes.index.offsets import Offsets
from shardpipes.index.packs import ROW, Entry, Rows
from shardpipes.order.keys import Positions, span
from shardpipes.storage.files import File
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store
from shardpipes.storage.urls import is_url, redacted, without_query

MANIFEST = "shardpipes-index.idx"
_MAX_OPEN_PACKS = 4096


class _Versioned(msgspec.Struct):
    """The one field that a manifest has in every format."""

    format: int


class Manifest(_Versioned):
    """The index folder's table of contents: the reader's options, the packs and the files."""

    reader: str
    options: dict[str, Any]
    packs: list[tuple[str, int]]  # names and sizes
    files: list[Entry]
    scan_version: int = 1  # the lowest among the packs


def is_index_file(file: File) -> bool:
    """Whether `file` is a manifest or a pack, and so is not data."""
    return ".idx" in file.url and (
        file.name == MANIFEST or bool(packs.PACK_NAME.fullmatch(file.name))
    )


def manifest_file(location: Any, store: Store) -> File:
    """Return the manifest of the folder that `index=` names."""
    if not isinstance(location, str | os.PathLike):
        raise TypeError(
            f"index must be the path or URL of a folder from `shardpipes index`, not {location!r}"
        )
    location = os.fsdecode(location)
    folder = without_query(location) if is_url(location) else location
    url = f"{folder.rstrip('/')}/{MANIFEST}{location[len(folder) :]}"
    try:
        return expand(url, storage_options=store.storage_options)[0]
    except DataError as error:
        raise DataError(
            f"the index {redacted(location)} can't be opened ({error}). `shardpipes index PATHS "
            "-o DIR` makes one, or finishes it"
        ) from None


def _parsed(text: bytes) -> _Versioned:
    """Parse and validate a manifest. For an unknown format, return only the format's number."""
    try:
        manifest: Manifest = packs.loads(text, Manifest)
        if not all(packs.PACK_NAME.fullmatch(name) for name, _ in manifest.packs):
            raise ValueError("it lists a pack with an invalid name")
        if not {entry.pack for entry in manifest.files} <= set(range(len(manifest.packs))):
            raise ValueError("a file's entry refers to a pack that is not listed")
    except ValueError:
        other: _Versioned = packs.loads(text, _Versioned)
        if other.format == packs.FORMAT:
            raise
        return other
    return manifest


class StoredOffsets(Offsets):
    """The offsets in the local or remote folder that `index=` names.

    Packs are opened when they are first needed.
    """

    def __init__(self, location: Any, data: RecordFiles) -> None:
        source = manifest_file(location, data.store)
        self._location = os.fsdecode(location)
        manifest = self._read(source, data.store)
        naming.check_format(self, manifest.reader, manifest.options, data.format, "index")
        before, _, after = source.url.rpartition(MANIFEST)
        self._pack_files = [File(before + name + after, size, "") for name, size in manifest.packs]
        entries = list(self._entries(data.files, manifest))
        super().__init__(data, entries)
        self._versions = [entry.version for entry in entries]
        self._trusted = np.zeros(len(entries), bool)  # the files known to be unchanged so far
        self._opened: dict[int, Rows] = {}
        self._may_be_misread = manifest.scan_version < data.format.scan_version
        self._examined: set[int] = set()  # the archives whose gaps have been examined
        # Files without records are never read, so check here that they still have none.
        for index in np.flatnonzero(self.counts == 0).tolist() if data.format.padded else ():
            if entries[index].row != packs.NO_ROWS and not self.trusts(np.array([index])):
                self.check_ending(index, 0)
            if entries[index].row != packs.NO_ROWS and self._may_be_misread:
                self._examine_gaps(index)

    def __str__(self) -> str:
        return f"the index {redacted(self._location)}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_opened": {}}

    def trusts(self, files: Positions) -> bool:
        for index in set(files[~self._trusted[files]].tolist()):
            file = self.data.files[index]
            if not (file.version and packs.version_of(file) == self._versions[index]):
                return False
            self._trusted[index] = True
        return True

    def verified(
        self, records: Iterable[Record], files: Positions, numbers: Positions, rows: Rows
    ) -> Iterable[Record]:
        records = super().verified(records, files, numbers, rows)
        if not self._may_be_misread:
            return records
        if self.data.format.padded:
            for file in set(files[numbers == 0].tolist()) - self._examined:
                self._examine_gaps(file)
            return records
        for file in misreadings.with_title(self.data_by_ranges, files, numbers, rows):
            raise self._misread(file, "it takes the file's title for its header")
        if (lasts := np.flatnonzero(numbers == self.counts[files] - 1)).size:
            records = list(records)
            for last in lasts.tolist():
                if records[last][-1:] == b"\0":
                    cause = "the file ends in zeros, as after a broken download, so fetch it again"
                    raise self._misread(int(files[last]), cause)
        return records

    def wrong_count(self, file: int, found: str) -> DataError:
        if not self.trusts(np.array([file])):
            return super().wrong_count(file, found)
        return self._misread(file, f"it counts {self.counts[file]} records, and there are {found}")

    def _examine_gaps(self, file: int) -> None:
        """Raise if an archive has samples, or zeros in their place, where the index has none."""
        count = int(self.counts[file])
        rows = self.consecutive_rows(file, span(0, count)) if count else np.empty(0, ROW)
        if cause := misreadings.in_tar(self.data_by_ranges, file, rows):
            raise self._misread(file, cause)
        self._examined.add(file)

    def _misread(self, file: int, cause: str) -> DataError:
        return DataError(
            f"{self} does not fit {self.data.files[file]}: {cause}. Delete the index, and run "
            "`shardpipes index` again"
        )

    def whole_pack(self, pack: int) -> Rows:
        if (rows := self._opened.get(pack)) is None:
            if len(self._opened) >= _MAX_OPEN_PACKS:
                self._opened.clear()
            rows = self._opened[pack] = self._open(pack)
        return rows

    def pack_slice(self, pack: int, start: int, stop: int) -> Rows:
        if not (file := self._pack_files[pack]).remote:
            return super().pack_slice(pack, start, stop)
        return np.frombuffer(
            self.data.store.fetch(file, start * ROW.itemsize, stop * ROW.itemsize), ROW
        )

    def damaged(self, pack: int) -> DataError:
        return DataError(
            f"{self._pack_files[pack]} is missing or damaged; delete it, and run "
            "`shardpipes index` again"
        )

    def stale(self, file: File) -> DataError:
        return DataError(f"{file} has changed since {self} was made; run `shardpipes index` again")

    def _open(self, pack: int) -> Rows:
        if (file := self._pack_files[pack]).remote:
            with self.data.store.open(file) as stream:
                content = np.frombuffer(stream.read(), np.uint8)
        elif os.path.isfile(file.url):
            content = mapped(file.url)
        else:
            raise self.damaged(pack)
        if content.size != file.size:
            raise self.damaged(pack)
        return packs.rows_of(content)

    def _read(self, source: File, store: Store) -> Manifest:
        with store.open(source) as stream:
            text = stream.read()
        try:
            manifest = _parsed(text)
        except ValueError as error:
            raise DataError(
                f"{source} is damaged ({error}); run `shardpipes index` again"
            ) from None
        if manifest.format != packs.FORMAT:
            raise DataError(f"{self} has format {manifest.format}; upgrade shardpipes to read it")
        return cast(Manifest, manifest)

    def _entries(self, files: Sequence[File], manifest: Manifest) -> Iterator[Entry]:
        """Yield the entry of each file, and raise if one is missing or has another size."""
        find = naming.finder({entry.name: entry for entry in manifest.files})
        for file in files:
            if (entry := find(file)) is None:
                raise DataError(f"{self} lacks {file}; run `shardpipes index` again")
            if entry.size != file.size:
                raise self.stale(file)
            yield entry
