"""Deleting the cached copies of a changed file, unless a running job still reads them.

The server no longer has those bytes, so such a job could not fetch them again. Each process
therefore writes the versions that it listed to a file, which it keeps locked until it ends.
"""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from filelock import FileLock, Timeout

from shardpipes.storage.cache import cache_root, lock_for, machine
from shardpipes.storage.files import File


def keep_copies(files: Iterable[File]) -> None:
    """Keep these versions of remote files until this process ends, or lists newer ones."""
    if lines := "".join("{} {}\n".format(*_digests(file)) for file in files if file.remote):
        with suppress(OSError):  # a reader reports a cache that can't be written
            path, _ = _own_list(_lists_folder(), os.getpid())
            with path.open("a") as out:
                out.write(lines)


def delete_old_copies(file: File, target: Path) -> None:
    """Record that `target` holds bytes of `file`, and delete the copies of unused versions.

    Call it only after a download, which shows that this version is the server's.
    """
    url, version = _digests(file)
    record = target.with_name(f".{url}.copies")
    with suppress(OSError):  # the record may belong to another user
        text = record.read_text() if record.exists() else ""
        if text and not text.startswith(version):
            kept = {version, *_versions_in_use(url)}
            for line, other, name in re.findall(r"((\w+) (\w+-\d+)\n)", text):
                if other not in kept:
                    target.with_name(name).unlink(missing_ok=True)
                    text = text.replace(line, "")
            record.write_text(text)
        if target.name not in text:
            with record.open("ab", buffering=0) as out:
                out.write(f"{version} {target.name}\n".encode())


def version_name(file: File) -> str:
    """Return a name for this version of a remote file."""
    return "-".join(_digests(file))


def kept_versions() -> set[str]:
    """Return the `version_name` of every file that a running process has listed."""
    texts = (path.read_text() for path in _running_lists(_lists_folder()))
    return {line.replace(" ", "-") for text in texts for line in text.splitlines()}


def _digests(file: File) -> list[str]:
    """Return hashes of the file's URL, which may hold credentials, and of its version."""
    values = file.cache_url, (file.size, file.version.strip('"'))
    return [sha256(ascii(value).encode()).hexdigest()[:16] for value in values]


def _lists_folder() -> Path:
    return cache_root() / "listed" / machine()


@lru_cache(1)
def _own_list(folder: Path, pid: int) -> tuple[Path, FileLock]:
    """Return the path of this process's list, and the lock that it holds on it."""
    _running_lists(folder)
    lock = lock_for(path := folder / uuid.uuid4().hex)
    lock.acquire()
    return path, lock


def _running_lists(folder: Path) -> list[Path]:
    """Return the lists of the processes that are running, and delete the others."""
    running = []
    for path in folder.glob("[!.]*"):
        try:
            with (lock := lock_for(path, wait=False)):
                path.unlink(missing_ok=True)
                os.unlink(lock.lock_file)
        except (Timeout, PermissionError):
            running.append(path)
    return running


def _versions_in_use(url: str) -> Iterator[str]:
    """Yield the version of `url` that each running process has listed last."""
    for path in _running_lists(_lists_folder()):
        _, found, rest = path.read_text().rpartition(f"{url} ")
        if found:
            yield rest.partition("\n")[0]
