"""`IterableWrapper` and `FileLister`."""

import copy
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from shardpipes.core.run import Run
from shardpipes.core.traits import Trait
from shardpipes.core.view import View
from shardpipes.errors import DataError
from shardpipes.factories import source
from shardpipes.pipe import Pipe
from shardpipes.sources.memory import Indexed

T = TypeVar("T")


def IterableWrapper(iterable: Iterable[T], deepcopy: bool = True) -> Pipe[T]:
    """`sp.source`, with each item copied so that later stages may change it in place."""
    return source(iterable).map(copy.deepcopy) if deepcopy else source(iterable)


@dataclass(frozen=True, eq=False)
class _Listing(Indexed):
    """Paths. The shard crosses the stages that expand them, as it does for a reader."""

    name = "FileLister"

    def own_traits(self) -> Trait:
        return super().own_traits() | Trait.READS_FILES

    def open_view(self, run: Run) -> View:
        return super().open_view(run).arranged(lanes=None)


def FileLister(
    root: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = ".",
    masks: str | Sequence[str] = "",
    *,
    recursive: bool = False,
    abspath: bool = False,
) -> Pipe[str]:
    """The paths of the files in `root` whose names match one of `masks`, sorted."""
    roots = [root] if isinstance(root, str | os.PathLike) else list(root)
    patterns = ([masks] if isinstance(masks, str) else list(masks)) if masks else ["*"]
    paths = []
    for folder in roots:
        if not os.path.exists(folder):
            raise DataError(f"{folder} does not exist")
        found = (
            Path(folder).glob("**/*" if recursive else "*")
            if os.path.isdir(folder)
            else [Path(folder)]
        )
        paths += sorted(
            os.path.abspath(path) if abspath else str(path)
            for path in found
            if path.is_file() and any(fnmatchcase(path.name, pattern) for pattern in patterns)
        )
    if not paths:
        raise DataError(f"no file in {roots} matches {patterns}")
    return Pipe(_Listing((), paths, (1,) * len(paths)))
