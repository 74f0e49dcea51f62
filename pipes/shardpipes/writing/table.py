"""The writer of each format that `sp.write` can produce."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardpipes.core.stage import Stage
from shardpipes.formats.table import FORMATS, SELF_COUNTING
from shardpipes.writing.jsonl import JsonLinesWriter
from shardpipes.writing.parquet import ParquetWriter
from shardpipes.writing.shards import ShardWriter
from shardpipes.writing.tar import TarWriter
from shardpipes.writing.tokens import TokenWriter, options_from

# The keys are the names in `formats/table.py`. Shards get the first of their format's suffixes.
WRITERS: dict[str, type[ShardWriter]] = {
    "jsonl": JsonLinesWriter,
    "parquet": ParquetWriter,
    "tar": TarWriter,
    "tokens": TokenWriter,
}


class OutputFormat(NamedTuple):
    """The writer of a job's shards, and the reader that the job's count file is made for."""

    writer: type[ShardWriter]
    reader: str
    reader_options: dict[str, Any]


def _by_ending() -> dict[str, OutputFormat]:
    outputs = {}
    for name, writer in WRITERS.items():
        format = SELF_COUNTING.get(name) or FORMATS[name]
        output = OutputFormat(writer, format.reader, format.options())
        for compression in ("", *writer.compressions):
            outputs[format.suffixes[0] + compression] = output
    return outputs


def output_format(
    suffix: str, options: Mapping[str, Any], pipe: Stage
) -> tuple[OutputFormat, dict[str, Any]]:
    """Return the format for a pattern that ends in `suffix`, and its writer's options.

    Those are the user's `options`, which are checked, and any that follow from the `pipe`.
    """
    outputs = _by_ending()
    output = next((outputs[ending] for ending in outputs if suffix.endswith(ending)), None)
    if output is None:
        raise ValueError(f"the pattern must end in one of {', '.join(outputs)}, not {suffix!r}")
    for name in options:
        if name not in output.writer.options:
            raise ValueError(f"{name}= means nothing for shards that end in {suffix}")
    options = {**(options_from(pipe) if output.writer is TokenWriter else {}), **options}
    for name, example in output.writer.required_options.items():
        if name not in options:
            raise ValueError(f"shards that end in {suffix} need {name}=, such as {example}")
    return output, options
