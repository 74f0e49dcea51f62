"""The table of file formats: their names, suffixes and command-line flags.

The commands and `sp.write` look formats up here, by name or by suffix.
"""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from shardpipes.formats.base import MAX_RECORD_BYTES, Format
from shardpipes.formats.csv import Csv
from shardpipes.formats.custom import Custom, RecordFormat
from shardpipes.formats.json_array import JsonArray
from shardpipes.formats.jsonl import JsonLines
from shardpipes.formats.lines import Lines
from shardpipes.formats.mds import Mds
from shardpipes.formats.tar import Tar
from shardpipes.storage.compression import strip_compression


class SelfCountingFormat(NamedTuple):
    """A format whose files state their own length, so that nothing scans them for records."""

    reader: str  # the name of the function in `readers.py`
    suffixes: tuple[str, ...]

    def options(self) -> dict[str, Any]:
        """No argument changes the counts of such files."""
        return {}


# The record formats, each with its reader's default arguments. `register` adds the user's.
# If several formats have the same suffix, it stands for the first of them.
FORMATS: dict[str, Format] = {
    "lines": Lines(MAX_RECORD_BYTES, "utf-8"),
    "jsonl": JsonLines(MAX_RECORD_BYTES, "utf-8"),
    "json": JsonArray(MAX_RECORD_BYTES, "utf-8", field=None),
    "csv": Csv(MAX_RECORD_BYTES, "utf-8", header=True, delimiter=None, quoting=True, skip_lines=0),
    "tar": Tar(MAX_RECORD_BYTES),
    "mds": Mds(MAX_RECORD_BYTES),
}
# These have sources of their own. `shardpipes count` refuses them, and `index` all but Arrow.
SELF_COUNTING = {
    "parquet": SelfCountingFormat("read_parquet", (".parquet", ".parq", ".pq")),
    "arrow": SelfCountingFormat("read_arrow", (".arrow", ".arrows", ".feather", ".ipc")),
    "tokens": SelfCountingFormat("read_tokens", (".bin", ".npy")),
}

# For each field of a format: its command-line flag, and the settings for argparse.
FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "encoding": ("--encoding", {}),
    "header": ("--no-header", {"action": "store_false", "help": "as read_csv(header=False)"}),
    "quoting": ("--no-quoting", {"action": "store_false", "help": "as read_csv(quoting=False)"}),
    "delimiter": ("--delimiter", {}),
    "skip_lines": ("--skip-lines", {"type": int}),
    "field": ("--field", {"help": "as read_json(field=), with --format json"}),
    "max_record_bytes": ("--max-record-bytes", {"type": int}),
}


def register(format: RecordFormat) -> None:
    """Make your format known to the commands that `shardpipes.cli.main` runs in this process.

    Args:
        format: The commands choose it by `--format` with its name, or by its suffixes, where no
            earlier format has them. It replaces one that was registered under the same name.

    Examples:
        >>> from shardpipes.cli import main
        >>> class Pairs(sp.formats.RecordFormat):
        ...     name, suffixes = "pairs", (".pairs",)
        ...     def record_size(self, data):
        ...         return 2
        ...     def decode(self, record):
        ...         return tuple(record)
        >>> sp.formats.register(Pairs())  # and then main(["count", "train/"])
    """
    custom = Custom.of(format, MAX_RECORD_BYTES)
    if not isinstance(FORMATS.get(format.name, custom), Custom):
        raise ValueError(f"{format.name!r} is the name of a built-in format; choose another")
    FORMATS[format.name] = custom


def format_of(file_name: str) -> str | None:
    """Return the name of the format that the file's suffix stands for, or None if there is none."""
    plain_name = strip_compression(file_name).lower()
    for table in (FORMATS, SELF_COUNTING):
        for name, format in table.items():
            if plain_name.endswith(format.suffixes):
                return name
    return None


def guess_record_format(file_names: Iterable[str]) -> str:
    """Return the name of the record format of these files. An unknown suffix means "lines"."""
    names = set()
    for file_name in file_names:
        name = format_of(file_name) or "lines"
        if name not in FORMATS:
            raise ValueError(
                f"the suffix of {file_name} stands for the format {name!r}. Such files hold their "
                f"own counts, so {SELF_COUNTING[name].reader} needs no counts= or index=. To "
                "read the files as another format, name it with --format"
            )
        names.add(name)
    return only_format(names)


def only_format(names: set[str]) -> str:
    """Return the one name in `names`, or raise an error that asks the user to choose."""
    if len(names) != 1:
        raise ValueError(f"the files look like {sorted(names)}; say which with --format")
    return next(iter(names))


def configured(name: str, flag_values: Mapping[str, Any]) -> Format:
    """Return the format `name`, with the values of the command-line flags that it takes.

    A flag whose value is None was not passed, and keeps its default.
    """
    accepted = FLAGS.keys() & {field.name for field in fields(FORMATS[name])}
    # The suffix .json alone stands for JSON Lines, which has no `field`.
    if flag_values.get("field") is not None and "field" not in accepted:
        raise ValueError(f"--field needs --format json; these files would be read as {name}")
    return replace(
        FORMATS[name], **{key: flag_values[key] for key in accepted if flag_values[key] is not None}
    )


def flags_of(format: Format) -> list[str]:
    """Return the command-line flags that select `format`, for a message that suggests a command."""
    default: Format
    if isinstance(format, Custom):
        name, default = format.user_format.name, Custom.of(format.user_format, MAX_RECORD_BYTES)
    else:
        name, default = next(row for row in FORMATS.items() if type(row[1]) is type(format))
    flags = [f"--format={name}"]
    for field, (flag, settings) in FLAGS.items():
        if (value := getattr(format, field, None)) != getattr(default, field, None):
            flags.append(flag if "action" in settings else f"{flag}={value}")
    return flags
