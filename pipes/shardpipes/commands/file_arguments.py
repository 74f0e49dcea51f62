"""The arguments that name files and their format, for `count`, `index` and `peek`."""

import argparse
import json
from collections.abc import Callable, Iterable
from typing import cast

from shardpipes.errors import DataError
from shardpipes.formats.files import RecordFiles
from shardpipes.formats.mds import Mds
from shardpipes.formats.table import FLAGS, FORMATS, configured, format_of, guess_record_format
from shardpipes.index.folder import is_index_file
from shardpipes.index.record_batches import ArrowFiles
from shardpipes.sources.files.arrow import arrow_files
from shardpipes.sources.files.choosing import files_to_read
from shardpipes.sources.files.mds_shards import find_shards
from shardpipes.storage.compression import strip_compression
from shardpipes.storage.files import is_companion
from shardpipes.storage.paths import File, expand
from shardpipes.storage.store import Store


def add_file_arguments(parser: argparse.ArgumentParser, more_formats: Iterable[str] = ()) -> None:
    parser.add_argument("paths", nargs="+", help="paths, folders, globs, brace ranges or URLs")
    formats = dict.fromkeys([*FORMATS, *more_formats])
    parser.add_argument("--format", choices=formats, help="default: by the files' suffix")
    for field, (flag, settings) in FLAGS.items():
        parser.add_argument(flag, dest=field, default=None, **settings)
    parser.add_argument("--storage-options", type=json.loads, metavar="JSON", help="for fsspec")
    parser.add_argument("--cache-limit", type=int, metavar="BYTES")


def formats_in(arguments: argparse.Namespace) -> set[str]:
    """Return the formats that the known suffixes of the named files stand for."""
    store = Store(arguments.storage_options)
    listed = expand(arguments.paths, storage_options=store.storage_options)
    names = [file.name for file in listed if not is_index_file(file)]
    # Beside other data, a .json file is a count file or a description.
    data_names = [name for name in names if not strip_compression(name).lower().endswith(".json")]
    return set(filter(None, map(format_of, data_names))) or set(filter(None, map(format_of, names)))


def named_files(
    arguments: argparse.Namespace, is_data: Callable[[File], bool] = lambda file: True
) -> RecordFiles | ArrowFiles:
    """Return the files that the arguments name, in the given or guessed format.

    Index files, and files for which `is_data` is false, are left out.
    """
    store = Store(arguments.storage_options, arguments.cache_limit)
    formats = {arguments.format} if arguments.format else formats_in(arguments)
    if formats == {"arrow"}:
        return ArrowFiles(arrow_files(arguments.paths, store, all_splits=True), store)
    if formats == {"mds"}:
        format = cast(Mds, configured("mds", vars(arguments)))
        shards = find_shards(arguments.paths, format, store, all_splits=True, decodes=False)
        return RecordFiles(*shards, store)

    def listed(suffixes: tuple[str, ...]) -> tuple[File, ...]:
        expanded = files_to_read(arguments.paths, suffixes, store, all_splits=True)
        if files := tuple(file for file in expanded if is_data(file) and not is_index_file(file)):
            return files
        raise DataError("the paths name a count file or an index, and no data")

    if name := arguments.format:
        files = listed(FORMATS[name].suffixes)
    else:
        files = listed(())
        data_files = [file for file in files if not is_companion(file)]
        name = guess_record_format(file.name for file in data_files or files)
        if len(data_files) < len(files) and FORMATS[name].suffixes:
            files = listed(FORMATS[name].suffixes)  # skip a README, as the reader does
    return RecordFiles(files, configured(name, vars(arguments)), store)
