"""Listing local files. They are handled a folder at a time, as there may be very many."""

import fnmatch
import glob
import os
import stat
from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import itemgetter

from shardpipes.errors import DataError, warn
from shardpipes.storage.files import File, data_files, many_files, visible

_HAS_DIR_FD = os.stat in os.supports_dir_fd


def local_files(name: str, suffixes: tuple[str, ...]) -> list[File]:
    """Return the files of a local path, folder or glob. A folder gives those with `suffixes`."""
    path = os.path.abspath(name)
    groups, recursive = [_split(path)], False
    if not os.path.lexists(path):
        if not glob.has_magic(name):
            raise DataError(f"there is no file or folder {path}")
        groups, recursive = _matches(name), "**" in name and not name.endswith(os.sep)
    files: list[File] = []
    for prefix, names in groups:
        for entry in _entries(prefix, names):
            if isinstance(entry, list):
                files += entry
            elif not recursive:
                files += data_files(walk(entry), entry, suffixes)
    if not files:
        raise DataError(f"no file matches {path}")
    return files


def walk(folder: str, ancestors: frozenset[str] = frozenset()) -> Iterator[File]:
    """Yield the visible files below a local folder, in no defined order.

    Links are followed, except those back to one of the folder's `ancestors`.
    """
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    try:
        names = sorted(visible(os.listdir(folder)))
    except OSError as error:
        raise DataError(f"can't read {folder}: {error.strerror}") from None
    for entry in _entries(os.path.join(folder, ""), names):
        yield from entry if isinstance(entry, list) else walk(entry, ancestors | {real})


def _split(path: str) -> tuple[str, list[str]]:
    folder, separator, name = path.rpartition(os.sep)
    return folder + separator, [name]


def _matches(pattern: str) -> list[tuple[str, list[str]]]:
    """Return a glob's sorted matches, as (folder, names) for each run that shares a folder."""
    _warn_of_unreadable_folders(pattern)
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
        return []  # the folder is unreadable, which was warned of, or is gone
    except OSError as error:
        raise DataError(f"can't read {folder}: {error.strerror}") from None


def _warn_of_unreadable_folders(pattern: str) -> None:
    """Warn of folders that the pattern searches but the user can't read; glob skips them."""
    parent = os.path.dirname(pattern)
    searched = {pattern if pattern.endswith("**") else parent}
    while glob.has_magic(parent) and "**" not in os.path.basename(parent):
        searched.add(parent := os.path.dirname(parent))
    for searched_pattern in searched:
        for folder in glob.iglob(os.path.join(searched_pattern or os.curdir, ""), recursive=True):
            if not os.access(folder, os.R_OK | os.X_OK) and not folder.endswith("lost+found/"):
                warn(f"{pattern} may match files in {folder}, which this user may not read")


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
