"""`shardpipes peek`."""

import argparse
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from shardpipes import checks
from shardpipes.commands.file_arguments import add_file_arguments
from shardpipes.commands.first_look import Look, first_look
from shardpipes.core.stage import Source
from shardpipes.formats.table import SELF_COUNTING
from shardpipes.pipe import Pipe
from shardpipes.showing.calls import call_of
from shardpipes.showing.lengths import Sketch
from shardpipes.showing.text import Brief, clipped, counted, printable

_RECORDS = Brief(characters=80, members=16)
_LONGEST_LINE, _MOST_FIELDS = 1000, 50
_BATCH_SIZE, _SKETCHED_LENGTH = 32, 1 << 16


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("peek", help="show files' first records, fields, size, promises")
    add_file_arguments(parser, more_formats=SELF_COUNTING)
    parser.add_argument("-n", type=int, default=5, help="records to show; default: 5")
    parser.add_argument("--counts", metavar="FILE", help="as the reader's counts=")
    parser.add_argument("--index", metavar="DIR", help="as the reader's index=")
    parser.add_argument("--dtype", help="of raw tokens, as read_tokens(dtype=)")
    parser.set_defaults(run=_peek)


def _peek(arguments: argparse.Namespace) -> int:
    checks.integer("-n", arguments.n)
    with warnings.catch_warnings(record=True) as caught:  # they may quote the data too
        warnings.simplefilter("always", UserWarning)
        lines = list(_report(first_look(arguments)))
    notes = dict.fromkeys(str(one.message).removeprefix("shardpipes: ") for one in caught)
    lines += [line for note in notes for line in ("", f"note: {note}")]
    text = "\n".join(printable(clipped(line, _LONGEST_LINE)) for line in lines)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _report(look: Look) -> Iterator[str]:
    size = tqdm.format_sizeof(sum(file.size for file in look.files), "B")
    yield call_of(look.source)
    yield f"size: {size} in {counted(len(look.files), 'file')}; {look.amount}"
    yield from ("", "first records:")
    yield from (f"  {_RECORDS.repr(record)}" for record in look.records)
    yield from ("", "fields:")
    fields = list((look.fields or _fields_of(look.records)).items())
    yield from (f"  {clipped(name, 80)}: {kind}" for name, kind in fields[:_MOST_FIELDS])
    if len(fields) > _MOST_FIELDS:
        yield f"  and {len(fields) - _MOST_FIELDS:,} more"
    yield from ("", f"promises, after .shuffle().sharding_filter().batch({_BATCH_SIZE}):")
    yield from (f"  {line}" for line in _promises(look.source))


def _fields_of(records: list[Any]) -> dict[str, str]:
    kinds: dict[str, list[str]] = {}
    for record in records:
        for name, value in record.items() if isinstance(record, Mapping) else [("(whole)", record)]:
            kinds.setdefault(str(name), []).append(
                "None" if value is None else type(value).__name__
            )
    return {
        name: " | ".join(dict.fromkeys(seen)) + ", in some records" * (len(seen) < len(records))
        for name, seen in kinds.items()
    }


def _promises(source: Source) -> list[str]:
    """They follow from the kind of source, and not from its length."""
    pipe: Pipe[Any] = Pipe(Sketch((), source, _SKETCHED_LENGTH) if source.counted else source)
    lines = pipe.shuffle().sharding_filter().batch(_BATCH_SIZE).explain().splitlines()
    return [line for line in lines if line[0].isdigit()]
