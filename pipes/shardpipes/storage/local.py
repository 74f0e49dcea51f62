"""Listing local files."""

import glob
import os
import stat
from collections.abc import Iterator

from shardpipes.errors import DataError
from shardpipes.storage.files import File, chosen, hidden


def local_files(name: str, suffixes: tuple[str, ...]) -> list[File]:
    path = os.path.abspath(name)
    matches = [path]
    if not os.path.lexists(path):
        if not glob.has_magic(name):
            raise DataError(f"there is no file or folder {path}")
        found = map(os.path.abspath, glob.glob(name, recursive=True))
        matches = sorted({match for match in found if not hidden(os.path.basename(match))})
        if "**" in name and not name.endswith(os.sep):
            # The pattern descends by itself.
            matches = [match for match in matches if not os.path.isdir(match)]
        if not matches:
            raise DataError(f"no file matches {path}")
    files = []
    for match in matches:
        status = _status(match)
        if stat.S_ISDIR(status.st_mode):
            files += chosen(walk(match), match, suffixes)
        else:
            files.append(_local_file(match, status))
    return files


def walk(folder: str, above: frozenset[str] = frozenset()) -> Iterator[File]:
    """The visible files below a local folder, in no order. Links are followed, but not loops."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for name in os.listdir(folder):
        if not hidden(name):
            path = os.path.join(folder, name)
            status = _status(path)
            if stat.S_ISDIR(status.st_mode):
                yield from walk(path, above | {real})
            else:
                yield _local_file(path, status)


def _status(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        raise DataError(f"can't read {path}: {error.strerror}") from None


def _local_file(path: str, status: os.stat_result) -> File:
    if not stat.S_ISREG(status.st_mode):
        raise DataError(f"{path} is not a regular file; give a stream to sp.source instead")
    return File(path, status.st_size, str(status.st_mtime_ns))
