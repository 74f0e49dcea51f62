"""Hive partitions: columns that are stored in folder names, as in `year=2024/label=cat/`."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from shardpipes.core.arrow import arrow_module
from shardpipes.storage.files import File
from shardpipes.storage.urls import is_url, is_web, redacted

_NULL = "__HIVE_DEFAULT_PARTITION__"
_is_pair = re.compile(r"[^=]+=").match
_levels = re.compile(f"[/{re.escape(os.sep)}]").split
_has_pattern = re.compile(r"[*?\[{]").search


def keys_above(locations: Sequence[str], *, listed: bool) -> int:
    """Count the `key=value` folders above the data set, such as `lr=0.1` in `/runs/lr=0.1/data`.

    They are not partitions. `listed` is true if the user gave a list of paths. The `key=value`
    folders at the end of its common prefix are then partitions, as in pyarrow, unless they belong
    to the working directory.
    """
    paths = list(map(_fixed_levels, locations))
    folders = _shared(paths)
    if listed:
        relative = not any(is_url(location) or os.path.isabs(location) for location in locations)
        working_depth = len(_shared([folders, _fixed_levels(os.curdir)])) if relative else 0
        if len(paths) == 1 and folders and "." in folders[-1] and not _is_pair(folders[-1]):
            folders.pop()  # a file's name
        while len(folders) > working_depth and _is_pair(folders[-1]):
            folders.pop()
    return len(list(filter(_is_pair, folders)))


def _fixed_levels(location: str) -> list[str]:
    """Return the components of a path, up to the first with a glob or brace pattern.

    An existing local folder is no pattern, even if its name looks like one.
    """
    url = is_url(location)
    path = redacted(location) if url else os.path.abspath(location)
    names = _levels(_text(path) if is_web(location) else path)
    for depth, name in enumerate(names):
        if _has_pattern(name) and (url or not os.path.lexists(os.sep.join(names[: depth + 1]))):
            return names[:depth]
    return names


def _shared(paths: Sequence[list[str]]) -> list[str]:
    """Return the leading components that all the paths have in common."""
    levels = zip(*paths, strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]


class Partitions:
    """The value of each partition key for each file.

    A key's values are int32 if they all come back from that type as written, and otherwise strings.
    """

    def __init__(self, files: Sequence[File], above: int | None) -> None:
        pairs = [[] if above is None else _pairs(file) for file in files]
        # The keys that become columns by default, which are those after the first `above`.
        self.implied = list(
            dict.fromkeys(key for file_pairs in pairs for key, _ in file_pairs[above:])
        )
        by_file = list(map(dict, pairs))
        keys = dict.fromkeys(key for file_pairs in by_file for key in file_pairs)
        self.values: dict[str, Any] = {}
        # The strings that are numbers in another spelling, as "01" is, if no two are one number.
        self.as_numbers: dict[str, Any] = {}
        arrow = arrow_module()
        for key in keys:
            texts = arrow.array([file_pairs.get(key) for file_pairs in by_file], arrow.string())
            self.values[key] = texts
            with suppress(arrow.ArrowInvalid):
                numbers = texts.cast(arrow.int32())
                if numbers.cast(arrow.string()).equals(texts):
                    self.values[key] = numbers
                elif len(numbers.unique()) == len(texts.unique()):
                    self.as_numbers[key] = numbers


def _pairs(file: File) -> list[tuple[str, str | None]]:
    """Return the key and value of each `key=value` folder in the file's path."""
    if "=" not in (path := _text(str(file)) if is_web(file.url) else str(file)):
        return []
    parts = (name.partition("=") for name in _levels(path)[:-1] if _is_pair(name))
    return [(_text(key), None if value == _NULL else _text(value)) for key, _, value in parts]


def _text(name: str) -> str:
    """Undo URL quoting. Bytes that are not UTF-8 are escaped, so that names stay distinct."""
    return unquote(os.fsencode(name), errors="backslashreplace")
