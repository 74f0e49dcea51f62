"""Finding the Arrow files that are data, in folders that Hugging Face's `datasets` wrote.

`save_to_disk` lists them in `state.json`. Beside them may lie the shards of an earlier save, and
the cached results of `map` and `shuffle`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from shardpipes.errors import DataError
from shardpipes.storage.files import File, Folder
from shardpipes.storage.listing import with_sizes
from shardpipes.storage.store import Store

STATE_FILE, SPLITS_FILE = "state.json", "dataset_dict.json"
_CACHED = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
SAVED_SHARD = re.compile(r"data-\d{5}-of-\d{5}\.arrow")


def data_of(folder: Folder, store: Store, all_splits: bool) -> list[File]:
    """Return the Arrow files of `folder` that are its data, in the order in which they were saved.

    With `all_splits`, a saved `DatasetDict` may have several splits.
    """
    # Each folder's path, which is empty or ends in "/", and its files by name.
    homes: dict[str, dict[str, File]] = defaultdict(dict)
    for file in folder.data:
        homes[folder.path_of(file).removesuffix(file.name)][file.name] = file
    records = [
        (folder.path_of(file).removesuffix(file.name), file)
        for file in sorted(folder.others, key=lambda file: file.url)
        if file.name in (STATE_FILE, SPLITS_FILE) and "/." not in f"/{folder.path_of(file)}"
    ]
    states = {home: file for home, file in records if file.name == STATE_FILE}
    homes = {home: homes[home] for home in sorted({*homes, *states})}
    for home, file in records:
        if file.name == SPLITS_FILE and (splits := split_names(file, store)):
            kept = [f"{home}{split}/" for split in splits]
            if len(kept) > 1 and not all_splits:
                raise DataError(
                    f"the folder {folder} holds several splits, {splits}, so held-out samples "
                    f"could be trained on. Read one, such as {f'{folder}/{kept[0][:-1]}'!r}, or "
                    "give a list of their folders."
                )
            for missing in sorted({*kept} - homes.keys()):
                raise DataError(f"{file} lists a split whose folder {missing} has no data")
            # An earlier save may have left other splits.
            homes = {at: own for at, own in homes.items() if not at.startswith(home) or at in kept}
    data = []
    for home, files in homes.items():
        listed = listed_names(states[home], store, files.__contains__) if home in states else None
        data += _unlisted(files) if listed is None else [files[name] for name in listed]
    if not data:
        raise DataError(f"the folder {folder} has no data files")
    return data


def _field(file: File, name: str, store: Store) -> list[Any] | None:
    """Return the list `name` of a JSON object, or None if the file is about something else."""
    with store.open(with_sizes([file], store.storage_options or {})[0]) as stream:
        text = stream.read()
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise DataError(f"{file} is cut off or damaged: {error}") from None
    if not (isinstance(fields, dict) and isinstance(fields.get(name), list)):
        return None
    if fields.get("_indices_data_files"):
        raise DataError(
            f"{file} selects rows through a file of indices, as early versions of `datasets` did; "
            "save the data set again, after flatten_indices()"
        )
    return list(fields[name])


def split_names(record: File, store: Store) -> list[str]:
    """Return the splits that a `dataset_dict.json` names. Each is a folder beside it."""
    return _field(record, "splits", store) or []


def listed_names(state: File, store: Store, exists: Callable[[str], object]) -> list[str] | None:
    """Return the names of a state's data files, or None if it is about something else."""
    if (entries := _field(state, "_data_files", store)) is None:
        return None
    names = [str(entry.get("filename") if isinstance(entry, dict) else entry) for entry in entries]
    for name in names:
        if not exists(name):
            raise DataError(f"{state} lists the file {name!r}, which is missing")
    return names


def _unlisted(files: dict[str, File]) -> list[File]:
    """Return the files of a folder that has no state, without cached results."""
    # An interrupted save closes its shards, so only the missing state tells that they lack rows.
    for name in filter(SAVED_SHARD.fullmatch, files):
        raise DataError(
            f"{files[name]} has no {STATE_FILE} beside it, which save_to_disk writes last, so "
            "rows may be missing. Save the data set again or, to read the shards as they are, use "
            "a glob such as 'folder/data-*.arrow'."
        )
    data = [file for name, file in files.items() if not _CACHED.fullmatch(name)]
    return data or list(files.values())
