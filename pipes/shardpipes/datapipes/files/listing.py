"""Listing the files of folders, for `FileLister` and the other listers."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeAlias

from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import SourceTrait, Traits
from shardpipes.core.view import View
from shardpipes.datapipes.files.saving import HELPER_PREFIX
from shardpipes.errors import DataError
from shardpipes.sources.memory import Indexed
from shardpipes.storage.listing import files_from, files_in
from shardpipes.storage.urls import is_url, redacted

Root: TypeAlias = str | os.PathLike[str]
Masks: TypeAlias = str | Sequence[str]


@dataclass(frozen=True, eq=False)
class _Listing(Indexed):
    """A source of file paths.

    The planner moves the shard before the stages that expand the paths, as it does for a reader.
    """

    name = "FileLister"

    def own_traits(self) -> Traits:
        return super().own_traits() | {SourceTrait.READS_FILES, SourceTrait.NAMES_FILES}

    def file_names(self) -> Sequence[str]:
        return [os.path.basename(redacted(path)) for path in self.data]

    def open_view(self, run: Run) -> View:
        return super().open_view(run).arranged(lanes=None)


def absolute(root: Root, path: Path) -> str:
    return os.path.abspath(path)


def under_root(root: Root, path: Path) -> str:
    """Return the path with its root as the user wrote it, including any leading `./`."""
    return os.fspath(root) if path == Path(root) else os.path.join(root, path.relative_to(root))


@dataclass(frozen=True)
class Lister:
    """A function that returns the sorted files of one root whose names match a mask."""

    masks: Masks
    recursive: bool = False
    # Makes the path to yield, from its root and the path that pathlib gives.
    format_path: Callable[[Root, Path], str] = under_root

    def __call__(self, root: Root) -> list[str]:
        if not os.path.exists(root):
            raise DataError(f"{redacted(str(root))} does not exist")
        pattern = "**/*" if self.recursive else "*"
        candidates = Path(root).glob(pattern) if os.path.isdir(root) else [Path(root)]
        return sorted(
            self.format_path(root, path)
            for path in candidates
            if self.accepts(path.name) and path.is_file()
        )

    @property
    def patterns(self) -> list[str]:
        masks = self.masks or "*"
        return [masks] if isinstance(masks, str) else list(masks)

    def arguments(self) -> dict[str, Any]:
        """The options that decide which files are listed. A saved state must match them."""
        masks = sorted(set(self.patterns))
        return {"masks": None if "*" in masks else masks, "recursive": bool(self.recursive) or None}

    def accepts(self, name: str) -> bool:
        matches = any(fnmatchcase(name, pattern) for pattern in self.patterns)
        return matches and not name.startswith(HELPER_PREFIX)

    def source(self, root: Root | Iterable[Root]) -> Stage:
        """List the roots at once, and return a counted source of their files."""
        roots = [root] if isinstance(root, str | os.PathLike) else list(root)
        if not (paths := [path for folder in roots for path in self(folder)]):
            shown = [redacted(str(folder)) for folder in roots]
            raise DataError(f"no file in {shown} matches {self.patterns}")
        return _Listing((), paths, (1,) * len(paths))


@dataclass(frozen=True, kw_only=True)
class UrlLister(Lister):
    """A `Lister` that takes URLs too. A mask may also match a whole URL."""

    options: Mapping[str, Any] = field(repr=False)
    by_prefix: bool = False  # whether a root is the start of a name, as in S3, and not a folder

    def __call__(self, root: Root) -> list[str]:
        url = os.fspath(root)
        if not is_url(local := url.removeprefix("file://")):
            return [url.removesuffix(local) + path for path in super().__call__(local)]
        urls = (files_from if self.by_prefix else files_in)(url, self.options)
        return [
            file_url
            for file_url in urls
            if self.accepts(file_url.rpartition("/")[2]) or self.accepts(file_url)
        ]
