"""The arguments that name files and their format, for `count`, `index` and `peek`."""

import argparse
import json
from collections.abc import Callable, Iterable

from shardpipes.errors import DataError
from shardpipes.formats.files import RecordFiles
from shardpipes.formats.table import FLAGS, FORMATS, configured, guess_record_format
from shardpipes.index.folder import is_index_file
from shardpipes.sources.files.choosing import files_to_read
from shardpipes.storage.files import is_companion
from shardpipes.storage.paths import File
from shardpipes.storage.store import Store


def add_file_arguments(parser: argparse.ArgumentParser, more_formats: Iterable[str] = ()) -> None:
    parser.add_argument("paths", nargs="+", help="paths, folders, globs, brace ranges or URLs")
    formats = dict.fromkeys([*FORMATS, *more_formats])
    parser.add_argument("--format", choices=formats, help="default: by the files' suffix")
    for field, (flag, settings) in FLAGS.items():
        parser.add_argument(flag, dest=field, default=None, **settings)
    parser.add_argument("--storage-options", type=json.loads, metavar="JSON", help="for fsspec")
    parser.add_argument("--cache-limit", type=int, metavar="BYTES")


def named_files(
    arguments: argparse.Namespace, is_data: Callable[[File], bool] = lambda file: True
) -> RecordFiles:
    """Return the files that the arguments name, in the given or guessed format.

    Index files, and files for which `is_data` is false, are left out.
    """
    store = Store(arguments.storage_options, arguments.cache_limit)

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
