"""Finding a data set's configs, files and features, through the public calls of `datasets`."""

import os
import re
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shardpipes import checks
from shardpipes.datasets.hub import conversions, inference, saved
from shardpipes.datasets.hub.description import Description, root_of
from shardpipes.datasets.hub.errors import explained, unknown_config, unsupported
from shardpipes.datasets.hub.media_folders import METADATA_FILES
from shardpipes.datasets.hub.opening import MEDIA_FOLDERS, TABLES, checked_options
from shardpipes.errors import DataError
from shardpipes.sources.files.splits import SPLIT_WORDS
from shardpipes.storage.urls import is_url, redacted

_NOT_OPTIONS = ("name", "version", "data_dir", "data_files", "description", "features")
_POINTER = re.compile(rb"version \S+\r?\noid sha256:[0-9a-f]{64}\r?\nsize \d+\s*")
_MOST_POINTER_BYTES = 200


def local_folder(name: str | os.PathLike[str]) -> str | None:
    """Return the absolute path of the folder `name`, or None if it is a name on the Hub."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"name must be 'owner/name' or a folder, not {type(name).__name__}")
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return os.path.realpath(path)
    if os.path.isfile(path) or is_url(path):
        raise DataError(
            f"name must be 'owner/name' or a local folder; give {redacted(path)} to a reader such "
            "as sp.read_parquet or sp.read_jsonl"
        )
    if not isinstance(name, str) or path[:1] in "./" or path.count("/") > 1:
        raise DataError(f"there is no folder {path!r}, and a name on the Hub is 'owner/name'")
    return None


def describe(name: str, config: str | None, commit: str | None) -> Description:
    """Describe a config of the repository `name` at `commit`, or with no commit, of a folder."""
    if not isinstance(config, str | None):
        raise TypeError(f"config must be the name of a config, or None, not {config!r}")
    if commit is None and saved.is_saved(name):
        return saved.describe_saved(name, config)
    datasets = checks.optional_module("datasets", "hub")
    # With an empty cache, `datasets` can't answer a failure with a copy that it made earlier.
    with explained(name), tempfile.TemporaryDirectory() as cache:
        builder, description = _listed(_Builders(datasets, name, commit, cache), config)
        if commit is None and description.format not in MEDIA_FOLDERS:
            _refuse_pointers(description)
        if description.format == "arrow":
            description = saved.with_saved_files(description)
        if description.format in TABLES:
            return inference.with_stored_types(datasets, description)
        if description.format in MEDIA_FOLDERS:
            return _media_folder(builder, description)
        if description.features and description.format != "webdataset":
            return description
        return replace(description, features=inference.record_features(datasets, description))


class _Builders:
    """The builders of `datasets` for one data set."""

    def __init__(self, datasets: Any, name: str, commit: str | None, cache: str) -> None:
        self._datasets, self.name, self.commit, self._cache = datasets, name, commit, cache

    def of(self, config: str | None, **options: Any) -> Any:
        return self._datasets.load_dataset_builder(
            self.name, config, revision=self.commit, cache_dir=self._cache, **options
        )

    def configs(self) -> list[str]:
        return list(self._datasets.get_dataset_config_names(self.name, revision=self.commit))

    def splits_of(self, builder: Any) -> dict[str, list[str]]:
        """Return each split's paths. A file that several patterns match is listed once."""
        root, splits = f"{root_of(self.name, self.commit)}/", {}
        for split, files in builder.config.data_files.items():
            paths = [file.removeprefix(root) for file in files]
            for file, path in zip(files, paths, strict=True):
                if file == path or ".." in path.split("/"):
                    raise unsupported(self.name, f"a data file outside itself, {redacted(file)}")
                if path.lower().endswith(".zip"):
                    raise unsupported(self.name, f"data in the zip archive {path}")
            splits[str(split)] = list(dict.fromkeys(paths))
        return splits


def _listed(builders: _Builders, config: str | None) -> tuple[Any, Description]:
    """Return the builder of `config`, and a description with only the features of the card."""
    name, unknown = builders.name, False
    try:
        builder = builders.of(config)
    except ValueError as error:
        if "config" not in str(error).lower() or config in (configs := builders.configs()):
            raise
        if config is None and len(configs) == 1:
            raise
        if configs != ["default"]:
            raise unknown_config(name, config, configs) from None
        builder, unknown = builders.of(None), True  # a conversion's configs are in no card
    chosen, configs = builder.config.name, list(builder.builder_configs)
    splits = builders.splits_of(builder)
    paths = [path for files in splits.values() for path in files]
    if configs == ["default"] and not builder.info.features and conversions.is_conversion(paths):
        everything = builders.splits_of(builders.of(None, data_files=conversions.PATTERN))
        converted = conversions.configs_of(everything["train"])
        configs = list(converted)
        chosen = config or (configs[0] if len(configs) == 1 else "default")
        unknown, splits = chosen not in converted, converted.get(chosen, {})
    if unknown:
        raise unknown_config(name, config, configs)
    options = checked_options(name, builder.name, _options(builder.config))
    features = builder.info.features.to_dict() if builder.info.features else {}
    return builder, Description(
        name, builders.commit, chosen, configs, builder.name, options, features, splits
    )


def _refuse_pointers(description: Description) -> None:
    """Raise for a clone that lacks its large files, as the lines in their place would be rows."""
    for split in description.splits:
        for path in map(Path, description.locations(split)):
            if path.stat().st_size <= _MOST_POINTER_BYTES and _POINTER.fullmatch(path.read_bytes()):
                raise DataError(
                    f"{path} is a Git LFS pointer, and holds no data; run `git lfs pull` in "
                    f"{description.name}"
                )


def _options(config: Any) -> dict[str, Any]:
    return {
        field.name: getattr(config, field.name)
        for field in fields(config)
        if field.name not in _NOT_OPTIONS and getattr(config, field.name) != field.default
    }


def _media_folder(builder: Any, description: Description) -> Description:
    """Keep only the media and the metadata, and add the features that follow from them."""
    metadata = description.options.get("metadata_filenames") or METADATA_FILES

    def is_read(path: str) -> bool:
        suffix = os.path.splitext(path)[1].lower()
        return suffix in builder.EXTENSIONS or os.path.basename(path) in metadata

    builder.as_streaming_dataset()  # This sets the features, and reads no media.
    features = builder.info.features.to_dict()
    # With the files directly in `train/` and `test/`, the splits would become the classes.
    names = features.get("label", {}).get("names")
    if names and not builder.config.features and {*names} <= {*SPLIT_WORDS, *description.splits}:
        del features["label"]
    splits = {split: list(filter(is_read, paths)) for split, paths in description.splits.items()}
    return replace(description, features=features, splits=splits)
