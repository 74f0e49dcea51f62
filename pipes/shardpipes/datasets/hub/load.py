"""The function `sp.datasets.load`."""

import os
from typing import Any, Unpack, overload

from shardpipes import checks
from shardpipes.datasets.hub.describe import describe, local_folder
from shardpipes.datasets.hub.description import Description
from shardpipes.datasets.hub.splits import split_pipe
from shardpipes.datasets.prebuilt import Options
from shardpipes.pipe import Pipe


@overload
def load(
    name: str | os.PathLike[str],
    config: str | None = None,
    *,
    split: str,
    revision: str | None = None,
    **options: Unpack[Options],
) -> Pipe[dict[str, Any]]: ...


@overload
def load(
    name: str | os.PathLike[str],
    config: str | None = None,
    *,
    split: None = None,
    revision: str | None = None,
    **options: Unpack[Options],
) -> dict[str, Pipe[dict[str, Any]]]: ...


def load(
    name: str | os.PathLike[str],
    config: str | None = None,
    *,
    split: str | None = None,
    revision: str | None = None,
    **options: Unpack[Options],
) -> Pipe[dict[str, Any]] | dict[str, Pipe[dict[str, Any]]]:
    """A data set of the Hugging Face Hub, or a folder in its layout or from `save_to_disk`.

    Rows are dicts, as `datasets.load_dataset` gives them, but media stay undecoded for `decode`.

    Args:
        name: "owner/name" on the Hub, or a local folder.
        config: One of the data set's configs. It may be left out if there is a default.
        split: Such as "train". Without it, the result is a dict with a pipe for each split.
        revision: A branch, tag or commit on the Hub.
        **options: `shuffle` (off by default), `seed`, and the arguments of `sharding_filter`.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "train.jsonl").write_text('{"text": "good", "stars": 5}')
        ...     list(sp.datasets.load(folder, split="train"))
        [{'text': 'good', 'stars': 5}]
    """
    description = description_of(name, config, revision)
    if split is not None:
        return split_pipe(description, split, **options)
    return {split: split_pipe(description, split, **options) for split in description.splits}


def description_of(
    name: str | os.PathLike[str], config: str | None, revision: str | None
) -> Description:
    """Describe a config of a folder, or of a repository at the commit that `revision` names."""
    if (folder := local_folder(name)) is not None:
        if revision is not None:
            raise ValueError(f"revision= is for a data set on the Hub, but {folder} is a folder")
        return describe(folder, config, None)
    hub = checks.optional_module("huggingface_hub", "hub")
    commit = hub.HfApi().dataset_info(os.fspath(name), revision=revision).sha
    return describe(os.fspath(name), config, commit)
