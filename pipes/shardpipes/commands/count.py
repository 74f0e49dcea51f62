"""`shardpipes count`, which writes the count file for a reader's `counts=`."""

import argparse
import os
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shardpipes.commands.file_arguments import add_file_arguments, named_files
from shardpipes.index import counts
from shardpipes.index.record_batches import ArrowFiles
from shardpipes.storage.paths import File


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("count", help="count the records of files, for counts=")
    add_file_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, default=Path("counts.json"))
    parser.set_defaults(run=_count)


def _count(arguments: argparse.Namespace) -> int:
    output: str = os.path.abspath(arguments.output)

    def is_data(file: File) -> bool:
        if file.url == output and not counts.is_count_file(arguments.output):
            raise ValueError(
                f"{arguments.output} is one of the files to count; choose another --output"
            )
        return file.url != output

    data = named_files(arguments, is_data)
    if isinstance(data, ArrowFiles):
        raise ValueError(
            "read_arrow takes no counts=. It counts its files itself, or takes index= from "
            "`shardpipes index`"
        )
    files, store = data.files, data.store
    file_counts = []
    for index in tqdm(range(len(files)), "counting", unit="file", disable=None):
        store.prefetch(files[index + 1 : index + 3])
        file_counts.append(counts.count(data, index))
    arguments.output.write_bytes(counts.dumps(data, file_counts))
    total = sum(file_count.records for file_count in file_counts)
    print(f"{total} records in {len(files)} files; pass counts={str(arguments.output)!r}")
    return 0
