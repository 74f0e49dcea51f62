"""Downloading a data set's file into its folder, once per machine, and verifying its checksum."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from shardpipes import settings
from shardpipes.datasets.catalogue import Download
from shardpipes.errors import DataError
from shardpipes.storage.cache import cache_root, partial_for, writer_slot
from shardpipes.storage.retries import Outage
from shardpipes.storage.transfer import download
from shardpipes.storage.urls import is_url, redacted, without_query

# How long each host is retried at first, so that a host that is down does not delay the next.
_FIRST_SECONDS = 2
_QUIET_SECONDS = 0.5  # a shorter download shows no progress bar

Root = str | os.PathLike[str] | None


def folder_for(name: str, root: Root) -> Path:
    """Return the folder for the downloads of the data set `name`."""
    if root is not None and not isinstance(root, str | os.PathLike):
        raise TypeError(f"root must be a path, not {type(root).__name__}")
    if root is not None and is_url(os.fspath(root)):
        raise ValueError("root must be a local folder; for a URL, set SHARDPIPES_MIRROR")
    return (
        (cache_root() if root is None else Path(root).expanduser().absolute()) / "datasets" / name
    )


def fetch(folder: Path, choices: Sequence[Download]) -> Path:
    """Return the path of one of the alternatives `choices`, downloading it if none is present."""
    if path := _present(folder, choices):
        return path
    try:
        with writer_slot(folder / choices[0].name) as slot:
            if path := _present(folder, choices):
                return path
            problems = [
                f"{folder / name} is there, but its checksum is not the published one"
                for name in dict.fromkeys(file.name for file in choices)
                if (folder / name).exists()
            ]
            if path := _from_any_host(folder, choices, problems, slot):
                return path
    except OSError as error:
        problems = [f"can't write in {folder}: {os.strerror(error.errno or 0)}"]
    first = choices[0]
    origin = f"Download {first.urls[0]}" if first.urls else "No public source is known. Get it"
    raise DataError(
        f"{folder.name} needs {first.name}. {origin} and put it at {folder / first.name}"
        + (f" ({first.checksum})." if first.checksum else ".")
        + "".join(f"\n  {problem}" for problem in problems)
    )


def _from_any_host(
    folder: Path, choices: Sequence[Download], problems: list[str], slot: str
) -> Path | None:
    """Download from the first host that works, or add the failures to `problems`.

    Each host is tried briefly first. Those with an outage are then tried again, and share
    `retry_seconds`.
    """
    hosts, failures = _addresses(folder.name, choices), {}
    for patient in (False, True):
        seconds = settings.current.retry_seconds / (len(hosts) or 1) if patient else _FIRST_SECONDS
        again = []
        for url, file in hosts:
            try:
                partial = partial_for(folder / file.name, slot)
                _download(url, partial, file, choices, seconds)
                return partial.replace(folder / file.name)
            except (DataError, FileNotFoundError) as error:
                failures[url] = str(error)
                # The folder may have been deleted meanwhile.
                if isinstance(error, Outage | FileNotFoundError):
                    folder.mkdir(parents=True, exist_ok=True)
                    again.append((url, file))
        hosts = again
    problems += failures.values()
    return None


def _present(folder: Path, choices: Sequence[Download]) -> Path | None:
    """Return the first of `choices` that is in `folder` with the right checksum, or None."""
    paths = (folder / name for name in dict.fromkeys(file.name for file in choices))
    return next((path for path in paths if _verified(path, path.name, choices)), None)


def _verified(path: Path, name: str, choices: Sequence[Download]) -> bool:
    """Whether `path` has the checksum of any of the `choices` that are called `name`."""
    if not path.is_file() or not path.stat().st_size:
        return False
    return any(_matches(path, file.checksum) for file in choices if file.name == name)


def _matches(path: Path, checksum: str) -> bool:
    if not checksum:
        return True
    algorithm, _, expected = checksum.partition(":")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest() == expected


def _addresses(name: str, choices: Sequence[Download]) -> list[tuple[str, Download]]:
    """Return each URL to try, with its file. SHARDPIPES_MIRROR replaces the published URLs."""
    mirror = os.environ.get("SHARDPIPES_MIRROR")
    if not mirror:
        return [(url, file) for file in choices for url in file.urls]
    if not is_url(mirror):
        mirror = f"file://{os.path.abspath(mirror)}"
    base = without_query(mirror)
    urls = {f"{base.rstrip('/')}/{name}/{file.name}{mirror[len(base) :]}": file for file in choices}
    return list(urls.items())


def _download(
    url: str, partial: Path, file: Download, choices: Sequence[Download], seconds: float
) -> None:
    """Download `url` to `partial`, and resume it if a checksum can confirm the result."""
    if partial.exists() and file.checksum:
        # What a killed process left may be whole, or from another host; the checksum decides.
        try:
            if not _verified(partial, file.name, choices):
                _complete(url, partial, file, choices, seconds)
            return
        except DataError:
            if partial.exists():
                raise  # the host can't be reached, and the bytes are kept for the next try
    partial.unlink(missing_ok=True)
    _complete(url, partial, file, choices, seconds)


def _complete(
    url: str, partial: Path, file: Download, choices: Sequence[Download], seconds: float
) -> None:
    """Download the rest of the partial file, and verify it."""
    with tqdm(
        desc=f"{partial.parent.name}/{file.name}",
        total=file.size,
        unit="B",
        unit_scale=True,
        mininterval=0.5,
        delay=_QUIET_SECONDS,
    ) as bar:

        def report(size: int) -> None:
            if file.size and size > 2 * file.size:
                partial.unlink()
                raise DataError(
                    f"{redacted(url)} is far larger than the published {file.size} bytes"
                )
            bar.update(size - bar.n)

        download(url, partial, report, seconds)
    if not _verified(partial, file.name, choices):
        partial.unlink()
        raise DataError(f"{redacted(url)} does not have the published checksum")
