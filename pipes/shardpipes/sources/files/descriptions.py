"""Leaving out the JSON files that describe a folder's data, such as `dataset_info.json`."""

import re

from shardpipes.errors import DataError
from shardpipes.storage.files import File, Folder, is_companion
from shardpipes.storage.store import Store

# Only files with such names are looked into, as a look at a remote file costs a request.
_GENERAL_NAME = re.compile(r"(config|counts|index|info|meta(data)?|schema|state|stats)\.json")
_SPECIAL_NAME = re.compile(r"(dataset_(infos?|dict)|.*counts.*)\.json")
_HEAD_BYTES = 1 << 16
# How the descriptions of known writers begin, and what to say if a folder has no other data.
_KNOWN = {
    rb'{\s*"format":\s*\d+,\s*"reader":': "a count file",
    rb'{\s*("version":\s*2,\s*)?"shards":': "the index of MosaicML's MDS shards",
    rb'{\s*"chunks":': "the index of LitData's chunks",
    rb'{\s*"_data_files":': "the state of a Hugging Face data set from save_to_disk",
}
# The shards of those writers, which a reader that takes any suffix must not take for lines.
_DESCRIBED = re.compile(r"\.mds(\.\w+)?$|^chunk-\d+-\d+.*\.bin$|^data-\d+-of-\d+\.arrow$")


def without_descriptions(folder: Folder, store: Store) -> list[File]:
    """Return the folder's data files, less those that are one JSON object under a usual name.

    An object under a general name such as `metadata.json` is the data itself, if there is no other.
    """
    named = [file for file in folder.data if file.url.endswith(".json")]
    heads = {
        file: store.fetch(file, 0, min(file.size, _HEAD_BYTES)).lstrip()
        for file in named
        if _GENERAL_NAME.fullmatch(file.name) or _SPECIAL_NAME.fullmatch(file.name)
    }
    known = {file: kind for file, head in heads.items() if (kind := _kind(file, head))}
    general = {
        file
        for file, head in heads.items()
        if _is_one_object(head) and _GENERAL_NAME.fullmatch(file.name)
    }
    if not (known or general):
        return folder.data
    rest = [file for file in folder.data if not (file in known or _DESCRIBED.search(file.name))]
    rest = rest if known else folder.data
    if any(file not in general and not is_companion(file) for file in rest):
        return [file for file in rest if file not in general]
    if known and all(map(is_companion, rest)):
        file, kind = max(known.items(), key=lambda item: item[0].name)
        raise DataError(f"the folder {folder} has no data files for this reader: {file} is {kind}")
    return rest


def _kind(file: File, head: bytes) -> str | None:
    """Say which known writer's description the file is, or return None."""
    if not _is_one_object(head):
        return None
    if file.name.startswith(("dataset_info", "dataset_dict")):
        return "the description of a Hugging Face data set"
    return next((kind for start, kind in _KNOWN.items() if re.match(start, head)), None)


def _is_one_object(head: bytes) -> bool:
    """Whether a file that starts with `head` is a JSON object, and not an array or JSON Lines."""
    return head.startswith(b"{") and b"\n{" not in head
