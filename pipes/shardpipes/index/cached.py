"""The index that is built automatically for plain local files, and kept in the cache.

Processes that read the same files share the work: each locks a group of files and writes its pack.
"""

import os
import socket
import time
from array import array
from contextlib import suppress
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shardpipes.errors import DataError, explaining_full_disk
from shardpipes.formats.files import RecordFiles, changed_error, status_of
from shardpipes.formats.tar import Tar
from shardpipes.index import members, packs
from shardpipes.index.members import Members
from shardpipes.index.offsets import Offsets
from shardpipes.index.packs import Entry, Rows
from shardpipes.order.keys import Positions, derive
from shardpipes.storage import progress
from shardpipes.storage.cache import BeingWritten, cache_root, writer_slot
from shardpipes.storage.files import File
from shardpipes.storage.outputs import LocalOutput

# Enough packs for a machine's ranks to share the work, but none so small that sharing would gain
# little, as each is mapped at every start.
_MOST_PACKS, _LEAST_PACK_DATA = 8, 64 << 20
_KEPT_UNUSED_SECONDS = 30 * 24 * 3600

_MappedPack = tuple[str, NDArray[np.uint8], packs.Directory]  # its name, content and directory

# For each pack that this process has read, by folder and name: the hashes of its files' keys. A
# name is a hash of the pack's directory, so these never change. With them, each of many sources in
# one folder maps only its own packs.
_contents: dict[Path, dict[str, "array[int]"]] = {}


class CachedOffsets(Offsets):
    """The offsets of local files, from packs in the cache that are built if missing.

    Their packs are all memory-mapped at the start, so that eviction can't disturb a reader.
    """

    def __init__(self, data: RecordFiles, stamps: list[str]) -> None:
        build = _CacheBuilder(data, stamps)
        entries, self._in_use = build.run()
        self._tables = {
            pack: table
            for pack, (_, content, directory) in self._in_use.items()
            if (table := packs.member_table(content, directory))
        }
        self._stamps, self._folder = stamps, build.folder
        super().__init__(data, entries)

    @classmethod
    def of(cls, data: RecordFiles) -> "CachedOffsets":
        """Index the files as they are on this machine.

        Their sizes must be the listed ones. Their modification times may differ, as a pipe can be
        unpickled on a machine that has a copy of the data.
        """
        statuses = [(file.url, status_of(file.url)) for file in data.files]
        for file, (_, status) in zip(data.files, statuses, strict=True):
            if status.st_size != file.size:  # another rank may have counted the earlier content
                raise changed_error(file)
        files = tuple(File.from_status(url, status) for url, status in statuses)
        return cls(replace(data, files=files), [_stamp(status) for _, status in statuses])

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker must read the same version of the files as its parent counted.
        if get_spawning_popen() is None:
            return CachedOffsets.of, (self.data,)
        return CachedOffsets, (self.data, self._stamps)

    def whole_pack(self, pack: int) -> Rows:
        return packs.rows_of(self._in_use[pack][1])

    def members(self, files: Positions, numbers: Positions, rows: Rows) -> Members | None:
        if len(self._tables) < len(self._in_use) or not files.size:
            return None
        pack_rows, sizes = self._first_rows[files] + numbers, rows["size"].astype(np.int64)
        return Members.find(self._tables, self._packs[files], pack_rows, sizes, self.damaged)

    def damaged(self, pack: int) -> DataError:
        (path := self._folder / self._in_use[pack][0]).unlink(missing_ok=True)
        return DataError(
            f"the cached index {path} was damaged, and is deleted; build the pipe again"
        )


class _CacheBuilder:
    """A search for the packs that a list of files needs, which writes the missing ones."""

    def __init__(self, data: RecordFiles, stamps: list[str]) -> None:
        self._data, format = data, data.format
        self._machine = f"{socket.gethostname()} {status_of(data.files[0].url).st_dev}"
        parent = os.path.commonpath({os.path.dirname(file.url) for file in data.files})
        scanner = format.reader, format.scan_version, str(format.options()), format.max_record_bytes
        self._has_members = type(format) is Tar  # a subclass makes other samples
        versions = (packs.FORMAT, members.VERSION) if self._has_members else (packs.FORMAT,)
        self.folder = cache_root() / "index" / f"{derive(*versions, *scanner, ascii(parent)):016x}"
        self._mapped: list[_MappedPack] = []
        self._entries: dict[tuple[str, str], Entry] = {}  # by path and stamp
        self._keys = [(file.url, stamp) for file, stamp in zip(data.files, stamps, strict=True)]
        self._contents, own = _contents.setdefault(self.folder, {}), set(map(hash, self._keys))
        known = self._contents.copy()  # Another thread may add to it.
        self._of_others = {name for name, keys in known.items() if own.isdisjoint(keys)}
        self._seen = set(self._of_others)  # the names of those packs, and of the ones in _mapped

    def run(self) -> tuple[list[Entry], dict[int, _MappedPack]]:
        """Return each file's entry, and the packs that are needed."""
        remedy = "Make room for the files' index there, or move the cache with SHARDPIPES_CACHE."
        with explaining_full_disk(cache_root(), remedy), progress.showing("counting", "B"):
            built = self._complete()
        entries = list(map(self._entries.__getitem__, self._keys))
        used = {entry.pack for entry in entries}
        for pack in used:
            with suppress(OSError):
                os.utime(self.folder / self._mapped[pack][0])
        if built:
            self._evict(used)
        return entries, {pack: self._mapped[pack] for pack in used}

    def _complete(self) -> bool:
        """Make sure that every file is in a pack, and return whether this process wrote any.

        It first takes the groups that no other process has locked, and then waits for the rest.
        """
        self._load_new_packs()
        files = self._data.files
        count = min(sum(file.size for file in files) // _LEAST_PACK_DATA or 1, _MOST_PACKS)
        left, built = list(packs.file_groups(files, count)), False
        while left := [group for group in left if self._missing(group)]:
            for wait in (False, True):
                for group in filter(self._missing, left):
                    name = f"{derive(ascii(self._keys[group[0]][0])):016x}"
                    with suppress(BeingWritten), writer_slot(self.folder / name, wait=wait):
                        built |= self._build(group)
        return built

    def _build(self, group: range) -> bool:
        """Write a pack for the files of `group` that lack one, and return whether it did."""
        self._load_new_packs()
        if missing := self._missing(group):
            subset = replace(self._data, files=tuple(self._data.files[index] for index in missing))
            if table := members.TableWriter() if self._has_members else None:
                format = replace(cast(Tar, subset.format), on_sample=table.add)
                subset = replace(subset, format=format)
            named = [self._keys[index] for index in missing]
            try:
                folder = LocalOutput(self.folder, syncs=False)
                packs.write_pack(
                    folder,
                    subset,
                    named,
                    machine=self._machine,
                    checksums=False,
                    members=table,
                    report=progress.advance,
                )
            except FileNotFoundError:  # the cache was cleared meanwhile
                return False
            self._load_new_packs()
        return bool(missing)

    def _missing(self, group: range) -> list[int]:
        return [index for index in group if self._keys[index] not in self._entries]

    def _load_new_packs(self) -> None:
        """Map the packs that have appeared in the folder since the last call."""
        with suppress(FileNotFoundError, NotADirectoryError):
            for name, pack, directory in packs.packs_in(self.folder, self._seen):
                for entry in directory.files:
                    entry.pack = len(self._mapped)
                    self._entries[entry.name, entry.version] = entry
                self._mapped.append((name, pack, directory))
                keys = (hash((entry.name, entry.version)) for entry in directory.files)
                self._contents[name] = array("q", keys)

    def _evict(self, used: set[int]) -> None:
        """Delete this machine's outdated packs, and any cached index that has long been unused.

        Another machine may share the cache and have different files at the same paths, so its packs
        are never judged outdated.
        """
        self._seen -= self._of_others
        self._load_new_packs()
        for pack, (name, _, directory) in enumerate(self._mapped):
            unused_here = pack not in used and directory.machine == self._machine
            if unused_here and not any(map(_is_current, directory.files)):
                with suppress(OSError):
                    (self.folder / name).unlink()
        # Unlike rglob, os.walk skips a folder that another process has just removed.
        for parent, folders, files in os.walk(self.folder.parent):
            for path in map(Path(parent).joinpath, folders + files):
                with suppress(OSError):
                    if path.stat().st_mtime < time.time() - _KEPT_UNUSED_SECONDS:
                        (Path.rmdir if path.is_dir() else Path.unlink)(path)


def _stamp(status: os.stat_result) -> str:
    """Return a version string that changes whenever the file is modified or replaced."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ino} {status.st_ctime_ns}"


def _is_current(entry: Entry) -> bool:
    try:
        return _stamp(os.stat(entry.name)) == entry.version
    except OSError:
        return False
