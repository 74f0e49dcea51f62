"""Matching an index or a count file with the listed files and the reader's options.

Files are named relative to their common folder, so that the data can be moved.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, TypeVar

from shardpipes.errors import DataError
from shardpipes.formats.base import Format
from shardpipes.storage.files import File

T = TypeVar("T")


def short_names(files: Sequence[File]) -> list[str]:
    """Return each file's path relative to the folder that all of them share."""
    paths = [_path(file).split("/") for file in files]
    folders = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, folders)))
    names = ["/".join(path[shared:]) for path in paths]
    if len(set(names)) < len(names):
        raise DataError("some of the URLs differ only in their query, so they can't be told apart")
    return names


def finder(named: Mapping[str, T]) -> Callable[[File], T | None]:
    """Return a function that looks a file up by the longest name that its path ends in."""
    depth = 1 + max((name.count("/") for name in named), default=0)

    def find(file: File) -> T | None:
        ending = _path(file).rsplit("/", depth)[-depth:]
        while ending and (name := "/".join(ending)) not in named:
            del ending[0]
        return named[name] if ending else None

    return find


def same_records(
    reader: str, options: Mapping[str, Any], format: Format, *, strict: bool = True
) -> bool:
    """Whether the stored `reader` and `options` split files into the same records as `format`.

    Delimiters are compared only if `strict`, and if both sides give one.
    """
    # A delimiter that is explicit on one side and inferred on the other makes no difference.
    both_named = options.get("delimiter") and format.options().get("delimiter")
    ignored = {} if both_named and strict else {"delimiter": None}
    return reader == format.reader and {**options, **ignored} == format.options() | ignored


def check_format(
    source: Any, reader: str, options: Mapping[str, Any], format: Format, command: str
) -> None:
    """Raise if `source` was made for another reader, or with other options, than `format`."""
    # An index is checked more strictly: reading reveals a wrong count, but not a wrong offset.
    if not same_records(reader, options, format, strict=command == "index"):
        raise DataError(
            f"{source} was made for {reader} with {options}, but this is {format.reader} with "
            f"{format.options()}; run `shardpipes {command}` with the same options"
        )


def _path(file: File) -> str:
    if file.remote:
        return f"{str(file).rpartition('/')[0]}/{file.name}"
    return file.url.replace(os.sep, "/")
