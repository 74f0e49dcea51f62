"""The writer of tar shards in WebDataset's convention."""

import re
import tarfile
from numbers import Integral
from typing import Any

import torch

from shardpipes.formats.tar import split_name
from shardpipes.formats.tar_headers import BLOCK
from shardpipes.writing.members import encoded
from shardpipes.writing.shards import RecordWriter, WriterSettings
from shardpipes.writing.values import UnwritableSample, fields_of

# Matches fields such as `__key__` and `__url__`, which are not stored as members.
_is_metadata = re.compile(r"__.*__").fullmatch
# Matches names that would unpack outside the folder, or that a reader would treat as metadata.
_is_misplaced = re.compile(r"^[/\\]|(^|[/\\])\.\.[/\\]|\0|^(\./)*__[^/]*__(/|$)").search


class TarWriter(RecordWriter):
    """A writer that stores each field of a sample as a member named `<key>.<field>`."""

    trailer = bytes(2 * BLOCK)

    def __init__(self, settings: WriterSettings) -> None:
        super().__init__(settings)
        self._numbers = iter(settings.numbers)
        self._last_key: str | None = None
        self._extensions: dict[str, tuple[str, ...]] = {}  # by key, in this shard

    def add(self, sample: Any) -> None:
        key = fields_of(sample).get("__key__", f"{next(self._numbers):09}")
        key = key.tolist() if isinstance(key, torch.Tensor) else key
        if not isinstance(key, str | Integral):
            raise UnwritableSample(f"its __key__ must be a str or an int, not {key!r}")
        # `.webdataset()` puts a dot in front of each extension.
        names = [name for name in sample if not _is_metadata(name)]
        extensions = tuple(name.removeprefix(".").lower() for name in names)
        self._check(key := str(key), extensions)
        members = zip(extensions, map(sample.__getitem__, names), strict=True)
        self._add_record(b"".join(part for field in members for part in _member(key, *field)))
        if self._records == 1:
            self._extensions.clear()
        self._last_key, self._extensions[key] = key, extensions

    def _check(self, key: str, extensions: tuple[str, ...]) -> None:
        """Refuse a sample that a reader would drop, or merge with another sample."""
        if not extensions:
            raise UnwritableSample("it has no field to store, and would be lost")
        if len(set(extensions)) < len(extensions):
            raise UnwritableSample(
                f"its fields {list(extensions)} differ only in case, which readers ignore"
            )
        earlier = self._extensions.get(key)
        if key == self._last_key or (earlier and set(earlier).isdisjoint(extensions)):
            raise UnwritableSample(
                f"an earlier sample has the __key__ {key!r} too, and a reader would take them for "
                "one. Give each its own, or leave __key__ out"
            )


def _member(key: str, extension: str, value: Any) -> tuple[bytes, bytes, bytes]:
    """Return the header, content and padding of one member."""
    name = f"{key}.{extension}"
    if not extension or split_name(name) != (key, extension) or _is_misplaced(name):
        raise UnwritableSample(
            f"{name!r} can't be a member's name. A __key__ is a relative path with no '..', and no "
            "dot in its last part; a field's name has no slash"
        )
    try:
        content = encoded(extension, value)
    except ImportError:
        raise
    except Exception as error:  # each codec has error types of its own
        type_name = type(value).__name__
        raise UnwritableSample(
            f"the field {extension!r}, a {type_name}, can't be encoded: {error}"
        ) from error
    header = tarfile.TarInfo(name)
    header.size = len(content)
    return header.tobuf(tarfile.PAX_FORMAT, "utf-8"), content, bytes(-len(content) % BLOCK)
