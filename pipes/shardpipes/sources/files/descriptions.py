"""Leaving out the files that describe a folder's data, such as `dataset_info.json` or a README."""

import re
from functools import cache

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
    rb'{\s*("version":\s*2,\s*)?"shards":': "the index of MosaicML's MDS shards, for sp.read_mds",
    rb'{\s*"chunks":': "the index of LitData's chunks",
    rb'{\s*"_data_files":': "the state of Hugging Face's save_to_disk, for sp.read_arrow",
}
# The shards of those writers, which a reader that takes any suffix must not take for lines.
_DESCRIBED = re.compile(r"\.mds(\.\w+)?$|^chunk-\d+-\d+.*\.bin$|^data-\d+-of-\d+\.arrow$")
_NOTE = re.compile(
    r"/(readme|licen[cs]e|copying|(md5|sha\d+)sums)(\.(md|rst|txt))?|/.*\.(md5|sha\d+)",
    re.IGNORECASE,
)


def without_notes(folder: Folder) -> list[File]:
    """Return the folder's data files, less checksums and its own README and licence.

    Readers that take any suffix need this. Such files are the data if there is no other.
    """
    start = len(folder.url)
    return [file for file in folder.data if not _NOTE.fullmatch(file.url, start)] or folder.data


def without_descriptions(folder: Folder, store: Store) -> list[File]:
    """Return the folder's data files, less those that are one JSON object under a usual name.

    An object under a general name such as `metadata.json` is data itself, if there is no other, or
    if the other files are single objects too.
    """
    named = {
        file: re.sub(r"\d+", "", file.name)
        for file in folder.data
        if file.url.endswith(".json")
        and (_GENERAL_NAME.fullmatch(file.name) or _SPECIAL_NAME.fullmatch(file.name))
    }
    if not named:
        return folder.data
    head = cache(lambda file: store.fetch(file, 0, min(file.size, _HEAD_BYTES)).lstrip())
    other = next((file for file in folder.data if not (file in named or is_companion(file))), None)

    def is_description(file: File) -> bool:
        if _kind(file, head(file)):
            return True
        if not (other and _GENERAL_NAME.fullmatch(file.name) and _is_one_object(head(file))):
            return False
        if file.size > _HEAD_BYTES and b"\n" not in head(file):  # it may be a long first line
            return False
        return not (other.url.endswith(".json") and _is_one_object(head(other)))

    # If one file of a name is data then all are, which saves a look into each.
    example = {name: file for file, name in named.items()}
    left_out = {
        file for file in named if is_description(example[named[file]]) and is_description(file)
    }
    rest = [file for file in folder.data if file not in left_out]
    if known := {file: kind for file in left_out if (kind := _kind(file, head(file)))}:
        rest = [file for file in rest if not _DESCRIBED.search(file.name)]
        if all(map(is_companion, rest)):
            file = max(known, key=lambda file: (file.name, file.url))
            raise DataError(
                f"the folder {folder} has no data files for this reader: {file} is {known[file]}"
            )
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
