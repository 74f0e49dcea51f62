"""Making the pipe of one split from a description."""

from typing import Any, Unpack

from shardpipes import readers
from shardpipes.datasets.hub.description import Description
from shardpipes.datasets.prebuilt import Options, prebuilt
from shardpipes.errors import DataError
from shardpipes.pipe import Pipe


def split_pipe(
    description: Description, split: str, **options: Unpack[Options]
) -> Pipe[dict[str, Any]]:
    """Return a split as a prebuilt data set."""
    locations = description.locations(split)
    if description.format == "parquet":
        return prebuilt(readers.read_parquet(locations, partitioning=None), **options)
    if description.format == "json":
        return prebuilt(readers.read_jsonl(locations), **options)
    raise DataError(f"{description.name} has the format {description.format}, which is not read")
