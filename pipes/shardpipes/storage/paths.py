"""Expanding the paths that a user gives into files, in the same order on every machine."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any, TypeAlias

from braceexpand import braceexpand

from shardpipes.errors import DataError
from shardpipes.storage import progress
from shardpipes.storage.files import Chooser, File, without_scratch
from shardpipes.storage.hub.addresses import address_of
from shardpipes.storage.listing import remote_files
from shardpipes.storage.local import local_files
from shardpipes.storage.sidecar import find_file
from shardpipes.storage.urls import is_url, redacted

__all__ = ["File", "Paths", "expand", "expand_braces", "locations_of", "names_of"]

Location: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Location | Iterable[Location]

MAX_BRACE_NAMES = 1_000_000


def expand(
    paths: Paths,
    *,
    storage_options: Mapping[str, Any] | None = None,
    suffixes: Sequence[str] = (),
    choose: Chooser = attrgetter("data"),
) -> tuple[File, ...]:
    """The files of a path, folder, glob, brace range or URL, or of a list of them.

    A folder gives only its files that end in one of `suffixes`. If `suffixes` is empty, it gives
    all of them. `choose` may check each folder, and leave out more.
    """
    options, wanted = storage_options or {}, tuple(suffix.lower() for suffix in suffixes)
    names = names_of(paths, options)
    files: list[File] = []
    with progress.showing("listing", "file"):
        remote = remote_files([name for name in names if is_url(name)], options, wanted, choose)
        for name in names:
            listed = remote[name] if name in remote else local_files(name, wanted, choose)
            files += without_scratch(listed, name if name in remote else os.path.abspath(name))
    if len({file.url for file in files}) < len(files):
        seen = set()
        for file in files:
            if file.url in seen:
                raise DataError(f"{file} is listed twice, which would repeat its samples")
            seen.add(file.url)
    return tuple(files)


def locations_of(paths: Paths) -> list[str]:
    """Validate `paths`, and return them as a list of strings, with `~` expanded."""
    if isinstance(paths, set | frozenset):
        raise TypeError("paths can't be a set, whose order differs between processes; sort it")
    single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    items: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    locations = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"a path must be a str or a Path, not {type(item).__name__}")
        location = os.fsdecode(item)
        if not location:
            raise DataError("a path is empty; write '.' for the current folder")
        if location.startswith("pipe:"):
            raise DataError("a path can't be a shell command; give the URL itself")
        locations.append(location.removeprefix("file://"))
    if not locations:
        raise DataError("the list of paths is empty")
    return [name if is_url(name) else os.path.expanduser(name) for name in locations]


def names_of(paths: Paths, options: Mapping[str, Any]) -> list[str]:
    """Return the locations with their braces expanded, unless a Hub file has that very name."""

    def is_on_hub(location: str) -> bool:
        address = address_of(location) if "{" in location else None
        return bool(address and "{" not in address.root and find_file(location, options))

    return [
        name
        for location in locations_of(paths)
        for name in ([location] if is_on_hub(location) else expand_braces(location))
    ]


def expand_braces(location: str) -> list[str]:
    """Expand brace ranges such as `{0..9}`. A local path that exists is taken literally."""
    if "{" not in location or os.path.lexists(location):
        return [location]
    # Count first, as braceexpand builds a whole range in memory before it yields anything.
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}", location)
    count = math.prod(abs(int(a) - int(b)) // (int(step or 1) or 1) + 1 for a, b, step in ranges)
    if count <= MAX_BRACE_NAMES:
        try:
            names = list(islice(braceexpand(location, escape=False), MAX_BRACE_NAMES + 1))
        except ValueError:  # unbalanced braces
            return [location]
        if len(names) <= MAX_BRACE_NAMES:
            return names
    raise DataError(f"{redacted(location)} expands to more than {MAX_BRACE_NAMES:,} names")
