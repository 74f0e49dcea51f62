"""Folders of images, clips or documents: a row for each file, or for each in a metadata file."""

import hashlib
import pickle
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shardpipes import readers
from shardpipes.core.traits import SourceTrait, Traits
from shardpipes.datasets.hub.casts import Cast
from shardpipes.datasets.hub.description import Description
from shardpipes.datasets.hub.features import Features
from shardpipes.datasets.hub.opening import record_files, text_format
from shardpipes.errors import DataError
from shardpipes.sources.files.choosing import files_to_read
from shardpipes.sources.memory import Indexed
from shardpipes.storage.files import File
from shardpipes.storage.listing import stat_file
from shardpipes.storage.store import Store

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_NAME = re.compile(r"(?:(.+)_)?file_name(s?)")


class _Stored(NamedTuple):
    """The rows of a split."""

    data: bytes  # their pickles, joined
    edges: Any  # the offsets between those
    counts: list[int]  # the rows of each metadata file


class MediaRows:
    """A sequence of a split's rows, whose media are paths. The metadata is read at first use.

    The rows are in one bytes object, which forked workers share without copying it.
    """

    def __init__(self, description: Description, split: str) -> None:
        self.folder, self._description = description.root, description
        self._column = description.format.removesuffix("folder")
        names = description.options.get("metadata_filenames") or METADATA_FILES
        paths = description.splits[split]
        self._media = [path for path in paths if posixpath.basename(path) not in names]
        self.metadata = [path for path in paths if posixpath.basename(path) in names]
        if description.options.get("drop_metadata"):
            self.metadata = []
        self.digest = hashlib.sha256(ascii(paths).encode()).hexdigest()[:16]
        self._cast = Cast.of(description.features)

    def __len__(self) -> int:
        return len(self._stored.edges) - 1

    def __getitem__(self, index: int) -> dict[str, Any]:
        data, edges, _ = self._stored
        return self._cast(pickle.loads(data[edges[index] : edges[index + 1]]))

    def names(self) -> list[str]:
        """Name each row by its file's path, or by its metadata file and its number there."""
        if not self.metadata:
            return self._media
        counts = zip(self.metadata, self._stored.counts, strict=True)
        return [f"{path}:{number}" for path, count in counts for number in range(count)]

    @cached_property
    def _stored(self) -> _Stored:
        parts = [*map(self._rows_of_metadata, self.metadata)] or [map(self._row_of, self._media)]
        pickled = [list(map(pickle.dumps, rows)) for rows in parts]
        pickles = list(chain.from_iterable(pickled))
        return _Stored(b"".join(pickles), np.cumsum([0, *map(len, pickles)]), [*map(len, pickled)])

    def _row_of(self, path: str) -> dict[str, Any]:
        location = f"{self.folder}/{path}"
        row: dict[str, Any] = {self._column: location}
        if "names" in self._description.features.get("label", ()):
            row["label"] = posixpath.basename(posixpath.dirname(location))
        return row

    def _rows_of_metadata(self, path: str) -> Iterator[Any]:
        location = f"{self.folder}/{path}"
        rows: Any
        if path.endswith(".parquet"):
            rows = readers.read_parquet([location], partitioning=None).unsharded()
        else:
            # A CSV file needs the types of its cells. Its media have other names in the features.
            format, features = ("csv", self._values()) if path.endswith(".csv") else ("json", {})
            rows = record_files([location], text_format(format, {}, features), Store()).items(0)
        return (self._with_paths(row, location) for row in rows)

    def _values(self) -> Features:
        return {name: one for name, one in self._description.features.items() if "dtype" in one}

    def _with_paths(self, value: Any, metadata: str) -> Any:
        """Replace each field such as `mask_file_name`, at any depth, by `mask` with a full path."""
        if isinstance(value, list):
            return [self._with_paths(item, metadata) for item in value]
        if not isinstance(value, dict):
            return value
        fields = {}
        for name, content in value.items():
            if match := _FILE_NAME.fullmatch(name):
                fields[match[1] or self._column + match[2]] = _beside(metadata, content)
            else:
                fields.setdefault(name, self._with_paths(content, metadata))
        return fields


def _beside(metadata: str, name: Any) -> Any:
    """Return the location of the file or files that a row of `metadata` names."""
    if name is None or isinstance(name, list):
        return name and [_beside(metadata, one) for one in name]
    path = posixpath.normpath(str(name).replace("\\", "/"))
    if "://" in str(name) or path.startswith("/") or path.split("/")[0] == "..":
        raise DataError(
            f"{metadata} names the file {name!r}, which is not a path inside its own folder"
        )
    return f"{posixpath.dirname(metadata)}/{path}"


@dataclass(frozen=True, eq=False)
class MediaFolder(Indexed):
    """The source over a `MediaRows`."""

    name = "load"

    def own_traits(self) -> Traits:
        return super().own_traits() | {SourceTrait.NAMES_FILES}

    def file_names(self) -> Sequence[str]:
        return list(self.data.names())

    def outline(self) -> str:
        return f"{len(self.data)} rows #{self.data.digest}"

    def fingerprint(self, *, sampled: bool) -> str:
        return self.outline()

    def files_read(self, *, expanded: bool) -> tuple[Sequence[File], Store] | None:
        return (self._metadata_files, Store()) if self.data.metadata else None

    @cached_property
    def _metadata_files(self) -> Sequence[File]:
        locations = [f"{self.data.folder}/{path}" for path in self.data.metadata]
        return files_to_read(locations, (), Store())


def with_bytes(root: str, value: Any) -> Any:
    """Return `value` with the content of its media, which are files below the URL `root`."""
    if isinstance(value, list):
        return [with_bytes(root, item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"bytes", "path"} or not str(value["path"]).startswith(f"{root}/"):
        return {name: with_bytes(root, content) for name, content in value.items()}
    try:
        file = stat_file(value["path"], {})
    except FileNotFoundError:
        raise DataError(f"the metadata names {value['path']}, which does not exist") from None
    with Store().open(file) as stream:
        return value | {"bytes": stream.read()}
