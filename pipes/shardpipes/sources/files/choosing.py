"""Choosing the files of a reader.

A list or a glob gives the files that it names. A folder stands for one whole data set, so it is
refused if reading its files would lose, repeat or leak samples.
"""

import re
import reprlib

from shardpipes.errors import DataError
from shardpipes.index import written
from shardpipes.sources.files import lake_tables, splits
from shardpipes.sources.files.descriptions import without_descriptions
from shardpipes.storage.compression import strip_compression
from shardpipes.storage.files import File, Folder, hidden, is_companion, is_scratch
from shardpipes.storage.listing import with_sizes
from shardpipes.storage.paths import Paths, expand
from shardpipes.storage.store import Store


def files_to_read(
    paths: Paths, suffixes: tuple[str, ...], store: Store, *, all_splits: bool = False
) -> tuple[File, ...]:
    """List `paths` for a reader of files with `suffixes`, and check the folders among them.

    With `all_splits`, a folder may hold several splits.
    """

    def choose(folder: Folder) -> list[File]:
        lake_tables.check_live(folder, store)
        written.check_whole(folder, store)
        _check_no_strays(folder, suffixes, store)
        folder = folder._replace(data=without_descriptions(folder, store))
        if not all_splits:
            splits.check_one_split(folder)
        return folder.data

    return expand(paths, storage_options=store.storage_options, suffixes=suffixes, choose=choose)


def _check_no_strays(folder: Folder, suffixes: tuple[str, ...], store: Store) -> None:
    """Raise if a file that the suffixes leave out looks like more of the data.

    That is one like `b.jsonl.1` or `b.jsonl.part`, or a numbered one with no suffix, such as
    `part-00001`. One like `a.jsonl.bak` or `a.tar.json` belongs to the data file that it is named
    after, if that is there.
    """
    if not (suffixes and folder.others):
        return
    inner_suffix = re.compile(f"(?:{'|'.join(map(re.escape, suffixes))})(?![a-z])", re.IGNORECASE)
    taken = {strip_compression(folder.path_of(file)) for file in folder.data}

    def is_stray(file: File) -> bool:
        name = strip_compression(file.name)
        if match := inner_suffix.search(name):
            base = folder.path_of(file).removesuffix(file.name) + name[: match.end()]
            if base in taken and not re.fullmatch(r"(\.\w+)?\W[\d-]+", name[match.end() :]):
                return False
        elif "." in name or not any(map(str.isdigit, name)):
            return False
        parts = folder.path_of(file).split("/")
        return not (is_companion(file) or any(hidden(part) or is_scratch(part) for part in parts))

    suspects = with_sizes(list(filter(is_stray, folder.others)), store.storage_options or {})
    if strays := sorted(folder.path_of(file) for file in suspects if file.size):
        raise DataError(
            f"{folder} has files that look like data, but don't end in {' or '.join(suffixes)}: "
            f"{reprlib.repr(strays)}. To read them, rename them or list them in the paths. To "
            f"leave them out, use the glob {folder.glob(folder.pattern_of(folder.data))}."
        )
