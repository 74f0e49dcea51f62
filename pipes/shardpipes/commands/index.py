"""`shardpipes index`, which writes the folder of record offsets for a reader's `index=`."""

import argparse
import json
from typing import Any, BinaryIO

from shardpipes import checks
from shardpipes.commands.file_arguments import add_file_arguments, named_files
from shardpipes.core.ranks import World
from shardpipes.errors import explaining_full_disk
from shardpipes.index.building import IndexBuilder
from shardpipes.index.folder import MANIFEST
from shardpipes.index.record_batches import ArrowFiles
from shardpipes.storage.outputs import Output
from shardpipes.storage.remote_output import output_at
from shardpipes.storage.urls import redacted
from shardpipes.workers.cores import cores_of_rank


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("index", help="find the records of files, for index=")
    add_file_arguments(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="a folder's path or URL"
    )
    parser.add_argument(
        "--output-storage-options",
        type=json.loads,
        metavar="JSON",
        help="for the output; default: --storage-options",
    )
    parser.add_argument("--jobs", type=int, help="processes; default: this rank's share of cores")
    parser.set_defaults(run=_index, cache_limit=0)  # each file is read only once


def _index(arguments: argparse.Namespace) -> int:
    options = arguments.output_storage_options
    if options is None:
        options = arguments.storage_options
    output = output_at(arguments.output, options)
    if arguments.output.startswith("memory://"):
        raise ValueError("--output can't be a memory:// URL, which only one process sees")
    jobs = checks.optional_integer("--jobs", arguments.jobs) or cores_of_rank()
    data, world = named_files(arguments), World.current()
    if isinstance(data, ArrowFiles):
        _index_arrow(data, output, world.rank, redacted(arguments.output))
        return 0
    with explaining_full_disk(output.scratch, "Make room, and run the command again."):
        builder = IndexBuilder(data, output)
        scanned = builder.run(world.rank, world.size, jobs)
        entries = [entry for entry in builder.finish() if entry is not None]
    if left := len(data.files) - len(entries):
        print(f"rank {world.rank} scanned {scanned} files; {left} are left to the other ranks")
    else:
        print(
            f"{sum(entry.records for entry in entries)} records in {len(entries)} files, of which "
            f"{scanned} were scanned here; pass index={redacted(arguments.output)!r}"
        )
    return 0


def _index_arrow(data: ArrowFiles, output: Output, rank: int, shown: str) -> None:
    """Write the index of Arrow files. Only their headers are read, so one rank does it all."""
    if rank:
        print(f"rank {rank} scanned 0 files; Arrow files are left to rank 0")
        return
    manifest = data.manifest()

    def write(out: BinaryIO) -> str:
        out.write(manifest)
        return MANIFEST

    with explaining_full_disk(output.scratch, "Make room, and run the command again."):
        output.make_folder()
        output.put(write)
    print(f"{data.batches.sizes.sum()} rows in {len(data.files)} files; pass index={shown!r}")
