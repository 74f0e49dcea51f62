"""Describing what `save_to_disk` wrote, which `load_dataset` itself refuses or misreads."""

import json
import os
import re
from functools import cache
from typing import Any

from msgspec.structs import replace

from shardpipes.datasets.hub.description import Description
from shardpipes.datasets.hub.errors import unknown_config
from shardpipes.datasets.hub.features import holds
from shardpipes.errors import DataError
from shardpipes.sources.files.arrow import arrow_files
from shardpipes.sources.files.saved_datasets import (
    SAVED_SHARD,
    SPLITS_FILE,
    STATE_FILE,
    listed_names,
    split_names,
)
from shardpipes.storage.sidecar import find_file
from shardpipes.storage.store import Store

_INFO_FILE = "dataset_info.json"


def is_saved(folder: str) -> bool:
    """Whether `folder` holds a saved `DatasetDict` or `Dataset`, or what is left of one."""
    names = set(os.listdir(folder))
    # An interrupted save leaves nothing but its shards, which may lack rows.
    is_interrupted = bool(names) and all(map(SAVED_SHARD.fullmatch, names))
    return SPLITS_FILE in names or {STATE_FILE, _INFO_FILE} <= names or is_interrupted


def describe_saved(folder: str, config: str | None) -> Description:
    """Describe a saved folder. Its states list the files, so stray cache files are left out."""
    if config not in (None, "default"):
        raise unknown_config(folder, config, ["default"])
    try:
        if record := find_file(os.path.join(folder, SPLITS_FILE), {}):
            places = {split: f"{split}/" for split in split_names(record, Store())}
        else:  # the stored name may be a selection, such as "train[:10%]"
            name = re.match(r"[\w.]+", _read(folder, STATE_FILE).get("_split") or "train")
            places = {name[0] if name else "train": ""}
        features = _read(folder, next(iter(places.values()), "") + _INFO_FILE).get("features") or {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(
            f"{folder} is not a whole folder from save_to_disk ({type(error).__name__}: {error}); "
            "save or copy it again"
        ) from None
    splits = {
        split: [place + file.name for file in arrow_files(f"{folder}/{place}", Store())]
        for split, place in places.items()
    }
    casts = [name for name, feature in features.items() if holds(feature, "Json")]
    return Description(folder, None, "default", ["default"], "arrow", {}, features, splits, casts)


def with_saved_files(description: Description) -> Description:
    """Correct what `datasets` found among Arrow files, where they are an uploaded saved folder.

    It takes cached results and the shards of an earlier save for data, and joins the splits whose
    names it does not know.
    """
    root, store = description.root, Store()

    @cache
    def shards_in(home: str) -> dict[str, None]:
        """Return the paths that a folder's state lists, as an ordered set."""
        state = find_file(f"{root}/{home}{STATE_FILE}", {})
        names = state and listed_names(
            state, store, lambda name: find_file(f"{root}/{home}{name}", {})
        )
        return dict.fromkeys(home + name for name in names or ())

    def kept(paths: list[str]) -> list[str]:
        homes = {path: path[: path.rfind("/") + 1] for path in paths}
        # A card that names none of a folder's shards has chosen the other files on purpose.
        saved = {home for path, home in homes.items() if path in shards_in(home)}
        return [path for path, at in homes.items() if at not in saved or path in shards_in(at)]

    splits = {split: kept(paths) for split, paths in description.splits.items()}
    if description.configs == ["default"] and (record := find_file(f"{root}/{SPLITS_FILE}", {})):
        own = {split: shards_in(f"{split}/").keys() for split in split_names(record, store)}
        for paths in splits.values():
            if all(own.values()) and sum(not one.isdisjoint(paths) for one in own.values()) > 1:
                return replace(description, splits={split: [*own[split]] for split in own})
    return replace(description, splits=splits)


def _read(folder: str, path: str) -> Any:
    with open(os.path.join(folder, path), "rb") as file:
        return json.load(file)
