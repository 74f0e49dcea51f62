"""The function `sp.datasets.load`."""

import os
from typing import Any, Unpack, overload

from shardpipes.core.recipes import with_recipe
from shardpipes.core.stage import Stage
from shardpipes.datasets.hub.describe import describe, local_folder
from shardpipes.datasets.hub.description import Description
from shardpipes.datasets.hub.pinning import described, list_files
from shardpipes.datasets.hub.splits import split_rows
from shardpipes.datasets.prebuilt import Options, prebuilt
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
        revision: A branch, tag or commit on the Hub. All ranks get one commit for it, and a
            loader that resumes goes back to the commit of its state.
        **options: `shuffle` (off by default), `seed`, and the arguments of `sharding_filter`.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "train.jsonl").write_text('{"text": "good", "stars": 5}')
        ...     list(sp.datasets.load(folder, split="train"))
        [{'text': 'good', 'stars': 5}]
    """
    if (folder := checked_folder(name, revision)) is not None:
        description = describe(folder, config, None)
        splits = description.splits if split is None else [split]
        rows = {split: split_rows(description, split) for split in splits}
    else:
        splits = description_of(name, config, revision).splits if split is None else [split]
        rows = {
            split: Pipe(with_recipe(_rows_on_hub, os.fspath(name), config, split, revision))
            for split in splits
        }
    pipes = {split: prebuilt(pipe, **options) for split, pipe in rows.items()}
    return pipes if split is None else pipes[split]


def description_of(
    name: str | os.PathLike[str], config: str | None, revision: str | None
) -> Description:
    """Describe a config of a folder, or of a repository at the commit that `revision` names."""
    if (folder := checked_folder(name, revision)) is not None:
        return describe(folder, config, None)
    return described(os.fspath(name), config, revision)


def checked_folder(name: str | os.PathLike[str], revision: str | None) -> str | None:
    """Check `revision`, and return the absolute path of `name` if that is a folder."""
    if revision is not None and not (revision and isinstance(revision, str)):
        raise TypeError(f"revision must be the name of a branch, tag or commit, not {revision!r}")
    if (folder := local_folder(name)) is not None and revision is not None:
        raise ValueError(f"revision= is for a data set on the Hub, but {folder} is a folder")
    return folder


def _rows_on_hub(name: str, config: str | None, split: str, revision: str | None) -> Stage:
    description = described(name, config, revision)
    list_files(description, split)
    return split_rows(description, split)._graph
