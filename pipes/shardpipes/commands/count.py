"""`shardpipes count`."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shardpipes.sources import counts
from shardpipes.sources.formats.base import MAX_RECORD_BYTES, Format
from shardpipes.sources.formats.csv import Csv
from shardpipes.sources.formats.jsonl import JsonLines
from shardpipes.sources.formats.lines import Lines
from shardpipes.sources.formats.tar import Tar
from shardpipes.sources.records import RecordFiles
from shardpipes.storage.compression import strip_compression
from shardpipes.storage.paths import File, expand
from shardpipes.storage.store import Store

_FORMATS: dict[str, type[Format]] = {"lines": Lines, "jsonl": JsonLines, "csv": Csv, "tar": Tar}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("count", help="count the records of files, for counts=")
    parser.add_argument("paths", nargs="+", help="paths, folders, globs, brace ranges or URLs")
    parser.add_argument("-o", "--output", type=Path, default=Path("counts.json"))
    parser.add_argument("--format", choices=_FORMATS, help="default: by the files' suffix")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--no-header", action="store_true", help="as read_csv(header=False)")
    parser.add_argument("--no-quoting", action="store_true", help="as read_csv(quoting=False)")
    parser.add_argument("--delimiter")
    parser.add_argument("--skip-lines", type=int, default=0)
    parser.add_argument("--max-record-bytes", type=int, default=MAX_RECORD_BYTES)
    parser.add_argument("--storage-options", type=json.loads, metavar="JSON", help="for fsspec")
    parser.add_argument("--cache-limit", type=int, metavar="BYTES")
    parser.set_defaults(run=_count)


def _count(arguments: argparse.Namespace) -> int:
    store = Store(arguments.storage_options, arguments.cache_limit)
    suffixes = _FORMATS[arguments.format].suffixes if arguments.format else ()
    listed = expand(arguments.paths, storage_options=store.storage_options, suffixes=suffixes)
    files = tuple(file for file in listed if file.url != os.path.abspath(arguments.output))
    if len(files) < len(listed) and not counts.is_count_file(arguments.output):
        raise ValueError(
            f"{arguments.output} is one of the files to count; choose another --output"
        )
    data = RecordFiles(files, _format(arguments.format or _guess(files), arguments), store)
    found = []
    for index in tqdm(range(len(files)), "counting", unit="file", disable=None):
        store.prefetch(files[index + 1 : index + 3])
        found.append(counts.count(data, index))
    arguments.output.write_bytes(counts.dumps(data, found))
    total = sum(one.records for one in found)
    print(f"{total} records in {len(files)} files; pass counts={str(arguments.output)!r}")
    return 0


def _guess(files: tuple[File, ...]) -> str:
    kinds = set()
    for suffix in {os.path.splitext(strip_compression(file.name))[1].lower() for file in files}:
        if suffix == ".parquet":
            raise ValueError("Parquet files hold their own counts, and need no counts=")
        named = (name for name, format in _FORMATS.items() if suffix in format.suffixes)
        kinds.add(next(named, "lines"))
    if len(kinds) != 1:
        raise ValueError(f"the files look like {sorted(kinds)}; say which with --format")
    return kinds.pop()


def _format(name: str, given: argparse.Namespace) -> Format:
    if name == "tar":
        return Tar(given.max_record_bytes)
    text = (given.max_record_bytes, given.encoding)
    if name == "csv":
        return Csv(
            *text, not given.no_header, given.delimiter, not given.no_quoting, given.skip_lines
        )
    return JsonLines(*text) if name == "jsonl" else Lines(*text)
