"""Finding a data set's configs, files and features, through the public calls of `datasets`."""

import os
from dataclasses import fields
from typing import Any

from shardpipes import checks
from shardpipes.datasets.hub.description import Description

_NOT_OPTIONS = ("name", "version", "data_dir", "data_files", "description", "features")


def local_folder(name: str | os.PathLike[str]) -> str | None:
    """Return the absolute path of the folder `name`, or None if it is a name on the Hub."""
    path = os.path.expanduser(name)
    return os.path.realpath(path) if os.path.isdir(path) else None


def describe(name: str, config: str | None, commit: str | None) -> Description:
    """Describe a config of the repository `name` at `commit`, or with no commit, of a folder."""
    datasets = checks.optional_module("datasets", "hub")
    builder = datasets.load_dataset_builder(name, config, revision=commit)
    root = name if commit is None else f"hf://datasets/{name}@{commit}"
    return Description(
        name,
        commit,
        builder.config.name,
        list(builder.builder_configs),
        builder.name,
        _options(builder.config),
        builder.info.features.to_dict() if builder.info.features else {},
        {
            str(split): [file.removeprefix(f"{root}/") for file in files]
            for split, files in builder.config.data_files.items()
        },
    )


def _options(config: Any) -> dict[str, Any]:
    return {
        field.name: getattr(config, field.name)
        for field in fields(config)
        if field.name not in _NOT_OPTIONS and getattr(config, field.name) != field.default
    }
