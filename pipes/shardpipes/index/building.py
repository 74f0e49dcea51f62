"""Writing an index folder, for `shardpipes index`.

The finished packs are the only record of progress, so a rerun scans just the files that they lack.
"""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import msgspec
from tqdm import tqdm

from shardpipes.formats.files import RecordFiles
from shardpipes.index import naming, packs
from shardpipes.index.folder import MANIFEST, Manifest
from shardpipes.index.packs import Directory, Entry
from shardpipes.storage.outputs import Output

_PACKS = 64
_SECONDS_BETWEEN_REPORTS = 0.2
# Set in each process of the pool: the job, and a shared count of the bytes scanned.
_building: Any = None
_scanned: Any = None


class _Pack(NamedTuple):
    """What a manifest needs to know of a pack."""

    name: str
    size: int
    scan_version: int


class IndexBuilder:
    """The job of indexing the files of `data` into `folder`."""

    def __init__(self, data: RecordFiles, folder: Output) -> None:
        self._data, self._folder = data, folder
        self._names = naming.short_names(data.files)
        folder.make_folder()

    def run(self, rank: int, ranks: int, jobs: int) -> int:
        """Scan this rank's share of the new and changed files, and return how many those were."""
        data, (entries, _) = self._data, self._existing_entries()
        # A file without a version is always scanned, as it may have changed.
        known = [entry and file.version for entry, file in zip(entries, data.files, strict=True)]
        share = list(packs.file_groups(data.files, _PACKS))[rank::ranks]
        work = [
            missing
            for group in share
            if (missing := [index for index in group if not known[index]])
        ]
        if work:
            total = sum(data.files[index].size for missing in work for index in missing)
            _run_in_processes(self, work, jobs, total, f"rank {rank}" if ranks > 1 else "indexing")
        return sum(map(len, work))

    def write(self, indices: list[int], report: Callable[[int], None]) -> None:
        """Scan the files with these indices into one pack. `report` gets the bytes scanned."""
        data = replace(self._data, files=tuple(self._data.files[index] for index in indices))
        named = [
            (self._names[index], packs.version_of(self._data.files[index])) for index in indices
        ]
        packs.write_pack(self._folder, data, named, checksums=True, report=report)

    def finish(self) -> list[Entry | None]:
        """Return each file's entry or None, and write the manifest if all files have one."""
        by_file, all_packs = self._existing_entries()
        entries = [entry for entry in by_file if entry is not None]
        if len(entries) == len(by_file):
            used = {
                pack: number
                for number, pack in enumerate(dict.fromkeys(entry.pack for entry in entries))
            }
            files = [
                msgspec.structs.replace(entry, name=name, pack=used[entry.pack])
                for name, entry in zip(self._names, entries, strict=True)
            ]
            format, listed = self._data.format, [all_packs[pack] for pack in used]
            manifest = Manifest(
                packs.FORMAT,
                format.reader,
                format.options(),
                [(pack.name, pack.size) for pack in listed],
                files,
                min(pack.scan_version for pack in listed),
            )

            def write(out: BinaryIO) -> str:
                out.write(packs.dumps(manifest))
                return MANIFEST

            self._folder.put(write)
        return by_file

    def _existing_entries(self) -> tuple[list[Entry | None], list[_Pack]]:
        """Return each file's latest entry or None, and the packs."""
        entries, listed = {}, list[_Pack]()
        folder = self._folder
        found = folder.files(filter(packs.PACK_NAME.fullmatch, folder.names()))

        def directory_of(name: str) -> Directory | None:
            return packs.read_directory(found[name].size, partial(folder.read_range, name))

        directories = folder.map(directory_of, found)
        for (name, pack), directory in zip(found.items(), directories, strict=True):
            if directory and naming.same_records(
                directory.reader, directory.options, self._data.format
            ):
                for entry in directory.files:
                    entry.pack = len(listed)
                    entries[entry.size, entry.version] = entry
                listed.append(_Pack(name, pack.size, directory.scan_version))
        return [
            entries.get((file.size, packs.version_of(file))) for file in self._data.files
        ], listed


def _run_in_processes(
    building: IndexBuilder, tasks: list[list[int]], jobs: int, total: int, title: str
) -> None:
    """Write a pack for each task in up to `jobs` processes, and show a progress bar."""
    # Forked, so that a format which the calling script defines needs no import.
    context = multiprocessing.get_context("fork" if hasattr(os, "fork") else None)
    scanned = context.Value("q")
    pool = ProcessPoolExecutor(min(jobs, len(tasks)), context, _init_process, (building, scanned))
    try:
        left = {pool.submit(_write_task, task) for task in tasks}
        with tqdm(desc=title, total=total, unit="B", unit_scale=True, disable=None) as progress:
            while left:
                done, left = wait(left, _SECONDS_BETWEEN_REPORTS)
                progress.update(scanned.value - progress.n)
                for future in done:
                    future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _init_process(building: IndexBuilder, scanned: Any) -> None:
    global _building, _scanned
    _building, _scanned = building, scanned
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Exit when the parent dies, as the pool's processes would otherwise wait for ever."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_REPORTS)
    os._exit(1)


def _write_task(indices: list[int]) -> None:
    def report(size: int) -> None:
        with _scanned.get_lock():
            _scanned.value += size

    _building.write(indices, report)
