"""`shardpipes peek`, which prints the first records of files, their fields and their size."""

import argparse
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from shardpipes import checks
from shardpipes.commands import preview_dataset
from shardpipes.commands.file_arguments import add_file_arguments
from shardpipes.commands.preview import Preview
from shardpipes.core.stage import Source
from shardpipes.formats.table import SELF_COUNTING
from shardpipes.pipe import Pipe
from shardpipes.showing.calls import call_of
from shardpipes.showing.lengths import StandInSource
from shardpipes.showing.text import Brief, clipped, printable, with_noun

_RECORDS = Brief(characters=80, members=16)
_LONGEST_LINE, _MOST_FIELDS = 1000, 50
_BATCH_SIZE, _SKETCHED_LENGTH = 32, 1 << 16


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("peek", help="show the first records of files or a Hub data set")
    add_file_arguments(parser, more_formats=SELF_COUNTING)
    parser.add_argument("-n", type=int, default=5, help="records to show; default: 5")
    parser.add_argument("--counts", metavar="FILE", help="as the reader's counts=")
    parser.add_argument("--index", metavar="DIR", help="as the reader's index=")
    parser.add_argument("--dtype", help="of raw tokens, as read_tokens(dtype=)")
    for name in ("config", "split", "revision"):
        parser.add_argument(f"--{name}", help=f"of a data set, as sp.datasets.load({name}=)")
    parser.set_defaults(run=_peek)


def _peek(arguments: argparse.Namespace) -> int:
    checks.integer("-n", arguments.n)
    with warnings.catch_warnings(record=True) as caught:  # warnings may quote the data too
        warnings.simplefilter("always", UserWarning)
        lines = list(_report(preview_dataset.dataset_or_files(arguments)))
    notes = dict.fromkeys(str(warning.message).removeprefix("shardpipes: ") for warning in caught)
    lines += [line for note in notes for line in ("", f"note: {note}")]
    text = "\n".join(printable(clipped(line, _LONGEST_LINE)) for line in lines)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _report(preview: Preview) -> Iterator[str]:
    size = tqdm.format_sizeof(sum(file.size for file in preview.files), "B")
    yield from preview.heading or [call_of(preview.source)]
    yield f"size: {size} in {with_noun(len(preview.files), 'file')}; {preview.amount}"
    yield from ("", "first records:")
    yield from (f"  {_RECORDS.repr(record)}" for record in preview.records)
    yield from ("", "fields:")
    fields = list((preview.fields or _fields_of(preview.records)).items())
    yield from (f"  {clipped(name, 80)}: {type_name}" for name, type_name in fields[:_MOST_FIELDS])
    if len(fields) > _MOST_FIELDS:
        yield f"  and {len(fields) - _MOST_FIELDS:,} more"
    yield from ("", f"promises, after .shuffle().sharding_filter().batch({_BATCH_SIZE}):")
    yield from (f"  {line}" for line in _promises(preview.source))


def _fields_of(records: list[Any]) -> dict[str, str]:
    """Return the names of the types that each field has in `records`."""
    type_names: dict[str, list[str]] = {}
    for record in records:
        for name, value in record.items() if isinstance(record, Mapping) else [("(whole)", record)]:
            type_names.setdefault(str(name), []).append(
                "None" if value is None else type(value).__name__
            )
    return {
        name: " | ".join(dict.fromkeys(seen)) + ", in some records" * (len(seen) < len(records))
        for name, seen in type_names.items()
    }


def _promises(source: Source) -> list[str]:
    """Return the numbered promises that `explain()` gives for a typical pipe over `source`.

    They depend on the kind of source and not on its length, so a made-up length avoids a scan.
    """
    pipe: Pipe[Any] = Pipe(
        StandInSource((), source, _SKETCHED_LENGTH) if source.counted else source
    )
    lines = pipe.shuffle().sharding_filter().batch(_BATCH_SIZE).explain().splitlines()
    return [line for line in lines if line[0].isdigit()]
