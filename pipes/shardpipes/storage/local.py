"""Listing local files. They are handled a folder at a time, as there may be very many."""

import fnmatch
import glob
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby, pairwise
from operator import attrgetter, itemgetter
from pathlib import Path

from shardpipes.errors import DataError
from shardpipes.storage import progress
from shardpipes.storage.files import (
    HUDI_PREFIX,
    JOBS_FOLDER,
    Chooser,
    File,
    Folder,
    is_scratch,
    many_files,
    visible,
)

_HAS_DIR_FD = os.stat in os.supports_dir_fd
_LOST_AND_FOUND = "lost+found"  # at the top of a disk, where only root may read it


def local_files(
    name: str, suffixes: tuple[str, ...], choose: Chooser = attrgetter("data")
) -> list[File]:
    """Return the files of a local path, folder or glob, each once.

    A folder gives what `choose` takes of its files with `suffixes`.
    """
    path = os.path.abspath(name)
    with suppress(OSError, ValueError):  # only a quicker way to the same answer, for long lists
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return [File.from_status(path, status)]
    groups, recursive = [_split(path)], False
    if not (exists := os.path.lexists(path)):
        if not glob.has_magic(name):
            raise DataError(f"there is no file or folder {path}")
        groups, recursive = _matches(name), "**" in name and not name.endswith(os.sep)
    files: list[File] = []
    for prefix, names in groups:
        for entry in _entries(prefix, names):
            if isinstance(entry, list):
                files += entry
            elif not recursive:
                folder = Folder.of(entry, list(walk(entry, _with_records)), suffixes)
                files += choose(folder._replace(data=_without_aliases(folder.data)))
    if not files:
        raise DataError(f"no file matches {path}")
    return files if exists else _without_aliases(files)


def walk(
    folder: str,
    wanted: Callable[[str, list[str]], list[str]] = lambda folder, names: visible(names),
    ancestors: frozenset[str] = frozenset(),
) -> Iterator[File]:
    """Yield the files below a local folder, in no defined order.

    `wanted` picks from the names in each folder. Links are followed, except those back to one of
    the folder's `ancestors`.
    """
    real = os.path.realpath(folder)
    if real in ancestors or os.path.basename(real) == _LOST_AND_FOUND:
        return
    try:
        names = sorted(wanted(folder, os.listdir(folder)))
    except OSError as error:
        raise DataError(f"can't read {folder}: {error.strerror}") from None
    for entry in _entries(os.path.join(folder, ""), names):
        progress.advance(len(entry) if isinstance(entry, list) else 0)
        yield from entry if isinstance(entry, list) else walk(entry, wanted, ancestors | {real})


def _with_records(folder: str, names: list[str]) -> list[str]:
    """Return the visible names, and the hidden ones under which writers keep their records."""
    if os.path.basename(os.path.dirname(folder)) == JOBS_FOLDER:
        return fnmatch.filter(names, "*.json")  # a running job's other files come and go
    return visible(names) + [name for name in names if name.startswith((JOBS_FOLDER, HUDI_PREFIX))]


def _without_aliases(files: list[File]) -> list[File]:
    """Drop the files that are only a second path to another, as `latest/x` is to `v1/x`.

    Links to one file that is not listed itself all stay, as Hugging Face's cache stores equal
    files in that way.
    """
    stamps = list(map(attrgetter("size", "version"), files))
    if len(copies := Counter(stamps)) == len(files):
        return files
    real_folder, links_in = cache(os.path.realpath), cache(_links_in)
    suspects = [file.url for file, stamp in zip(files, stamps, strict=True) if copies[stamp] > 1]
    folders = {path.rpartition(os.sep)[0] or os.sep for path in suspects}
    if len(set(map(real_folder, folders))) == len(folders) and not any(map(_has_links, folders)):
        return files  # only a quicker way to the same answer, as unpacked files often share a time
    by_place: dict[str, str] = {}
    for path in sorted(suspects, key=lambda path: links_in(os.path.dirname(path))):
        folder, name = os.path.split(path)
        by_place.setdefault(os.path.join(real_folder(folder), name), path)
    aliases = set(suspects) - {
        path
        for place, path in by_place.items()
        if not (os.path.islink(place) and os.path.realpath(place) in by_place)
    }
    return [file for file in files if file.url not in aliases]


def _has_links(folder: str) -> bool:
    """Whether a folder has a link among its entries, or may have one."""
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entry.is_symlink() for entry in entries)
    return True


def _links_in(folder: str) -> int:
    """Count the links among a folder and those above it."""
    return sum(map(os.path.islink, (Path(folder), *Path(folder).parents)))


def _split(path: str) -> tuple[str, list[str]]:
    folder, separator, name = path.rpartition(os.sep)
    return folder + separator, [name]


def _matches(pattern: str) -> list[tuple[str, list[str]]]:
    """Return a glob's sorted matches, as (folder, names) for each run that shares a folder."""
    _check_readable(pattern)
    parent, last = os.path.split(pattern)
    if last in ("", "**", os.curdir, os.pardir):
        paths = {os.path.abspath(match) for match in glob.iglob(pattern, recursive=True)}
    else:
        folders = glob.iglob(os.path.join(os.curdir, parent, ""), recursive=True)
        prefixes = {os.path.join(os.path.abspath(folder), "") for folder in folders}
        groups = [(prefix, sorted(_names(prefix, last))) for prefix in sorted(prefixes)]
        if not any(b.startswith(a) for (a, _), (b, _) in pairwise(groups)):
            return groups
        # A folder's own files sort among those of the folders below it.
        paths = {prefix + name for prefix, names in groups for name in names}
    runs = groupby(map(_split, sorted(paths)), key=itemgetter(0))
    return [(prefix, visible([name for _, (name,) in run])) for prefix, run in runs]


def _names(folder: str, pattern: str) -> list[str]:
    """Return the visible names in `folder` that match `pattern`."""
    if not glob.has_magic(pattern):
        return visible([pattern] if os.path.lexists(folder + pattern) else [])
    try:
        return visible(fnmatch.filter(os.listdir(folder), pattern))
    except (PermissionError, FileNotFoundError):
        return []  # the folder is one that `_check_readable` excuses, or is gone
    except OSError as error:
        raise DataError(f"can't read {folder}: {error.strerror}") from None


def _check_readable(pattern: str) -> None:
    """Raise if the user can't read a folder that the pattern searches, as glob would skip it."""
    if not pattern.endswith("**"):
        parent, last = os.path.split(pattern.rstrip(os.sep))
    else:
        parent, last = pattern, "*"
    while True:
        recursive = "**" in os.path.basename(parent)
        needed = os.X_OK | os.R_OK * (recursive or glob.has_magic(last))
        for folder in glob.iglob(os.path.join(parent or os.curdir, ""), recursive=True):
            name = os.path.basename(folder.rstrip(os.sep))
            if not (os.access(folder, needed) or name == _LOST_AND_FOUND or is_scratch(name)):
                raise DataError(
                    f"{pattern} may match files in {folder}, which this user may not read. Make "
                    "it readable, or write a glob or a list that leaves it out."
                )
        if not glob.has_magic(parent):
            return
        parent, last = os.path.split(parent)


def _entries(prefix: str, names: list[str]) -> list[list[File] | str]:
    """Stat the `names` of one folder, and return, in order, lists of files and folders' paths."""
    entries: list[list[File] | str] = []
    paths: list[str] = []
    sizes: list[int] = []
    versions: list[str] = []
    path, folder = prefix, None
    try:
        # Through the open folder, the kernel need not follow the whole path for each name.
        if _HAS_DIR_FD and len(names) > 8:
            folder = os.open(prefix, os.O_RDONLY)
        for name in names:
            path = prefix + name
            status = os.stat(path if folder is None else name, dir_fd=folder)
            if stat.S_ISREG(status.st_mode):
                paths.append(path)
                sizes.append(status.st_size)
                versions.append(str(status.st_mtime_ns))
            elif stat.S_ISDIR(status.st_mode):
                entries += [many_files(paths, sizes, versions), path]
                paths, sizes, versions = [], [], []
            else:
                raise DataError(f"{path} is not a regular file; give a stream to sp.source instead")
    except OSError as error:
        raise DataError(f"can't read {path}: {error.strerror}") from None
    finally:
        if folder is not None:
            os.close(folder)
    return [*entries, many_files(paths, sizes, versions)]
