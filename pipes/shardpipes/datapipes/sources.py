"""`IterableWrapper` and `FileLister`."""

import copy
import os
from collections.abc import Iterable, Sequence
from typing import TypeVar

from shardpipes.datapipes.files.listing import Lister, absolute, as_pathlib
from shardpipes.factories import source
from shardpipes.pipe import Pipe
from shardpipes.torch_compat.torchdata_names import naming_listers_counterparts

T = TypeVar("T")


def IterableWrapper(iterable: Iterable[T], deepcopy: bool = True) -> Pipe[T]:
    """`sp.source`, with copies of the items. It gives a plain `Pipe`.

    Args:
        iterable: What `sp.source` takes.
        deepcopy: Copy each item, so that later stages may change it in place.

    Examples:
        >>> rows = [[1], [2]]
        >>> list(sp.IterableWrapper(rows).map(list.pop)), rows
        ([1, 2], [[1], [2]])
    """
    return source(iterable).map(copy.deepcopy) if deepcopy else source(iterable)


@naming_listers_counterparts
def FileLister(
    root: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = ".",
    masks: str | Sequence[str] = "",
    *,
    recursive: bool = False,
    abspath: bool = False,
) -> Pipe[str]:
    """The sorted paths of the files in folders. It gives a plain `Pipe`.

    Args:
        root: A folder or a file, or a list of them.
        masks: A pattern for names, such as "*.csv", or a list of them.
        recursive: Look in the folders inside too.
        abspath: Make the paths absolute.

    Examples:
        >>> from pathlib import Path
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     _ = Path(folder, "a.txt").write_text("hello")
        ...     [Path(path).name for path in sp.FileLister(folder, "*.txt")]
        ['a.txt']
    """
    return Pipe(Lister(masks, recursive, absolute if abspath else as_pathlib).source(root))
