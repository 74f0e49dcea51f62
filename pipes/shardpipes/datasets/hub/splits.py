"""Making the pipe of one split from a description."""

from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from shardpipes.core.stage import Source
from shardpipes.datasets.hub import conversions
from shardpipes.datasets.hub.casts import Cast
from shardpipes.datasets.hub.description import Description
from shardpipes.datasets.hub.media_folders import MediaFolder, MediaRows, with_bytes
from shardpipes.datasets.hub.opening import MEDIA_FOLDERS, file_source
from shardpipes.datasets.prebuilt import Options, prebuilt
from shardpipes.pipe import Pipe
from shardpipes.sources.memory import Indexed

_DOWNLOADS_AT_ONCE = 16


def split_pipe(
    description: Description, split: str, **options: Unpack[Options]
) -> Pipe[dict[str, Any]]:
    """Return a split as a prebuilt data set."""
    return prebuilt(split_rows(description, split), **options)


def split_rows(description: Description, split: str) -> Pipe[dict[str, Any]]:
    """Return the rows of a split, with no shuffle and no shard."""
    pipe: Pipe[dict[str, Any]] = Pipe(split_source(description, split))
    if description.casts:
        pipe = pipe.map(table_cast(description))
    if description.format in MEDIA_FOLDERS and description.commit is not None:
        pipe = pipe.map(partial(with_bytes, description.root), num_threads=_DOWNLOADS_AT_ONCE)
    return pipe


def split_source(description: Description, split: str) -> Source:
    """Return the source of a split's pipe."""
    locations = description.locations(split)
    conversions.check_whole(description.name, split, locations)
    source: Source
    if not locations:
        source = Indexed((), ())
    elif description.format in MEDIA_FOLDERS:
        source = MediaFolder((), MediaRows(description, split))
    else:
        source = file_source(description, split)
    return replace(source, description=description)


def table_cast(description: Description) -> Cast:
    """Return the function that casts a row of Parquet or Arrow files, if `casts` names columns."""
    features = description.features
    return Cast.of(
        {name: features[name] if name in description.casts else None for name in features}
    )
