"""The configs, splits and first rows of a data set that `sp.datasets.load` reads, for `peek`."""

import argparse
import mimetypes
import os
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from shardpipes.commands.preview import Preview, preview_of, source_preview
from shardpipes.core.stage import Source
from shardpipes.datasets.hub import saved
from shardpipes.datasets.hub.description import Description
from shardpipes.datasets.hub.errors import ConfigError
from shardpipes.datasets.hub.features import item_of, kind_of
from shardpipes.datasets.hub.load import description_of
from shardpipes.datasets.hub.splits import split_source, table_cast
from shardpipes.errors import DataError
from shardpipes.formats.table import FLAGS, format_of
from shardpipes.showing.text import with_noun
from shardpipes.sources.files.choosing import files_to_read
from shardpipes.sources.files.source import Files
from shardpipes.sources.files.splits import SeveralSplits
from shardpipes.sources.memory import Indexed
from shardpipes.storage.local import walk
from shardpipes.storage.store import Store

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CARD = re.compile(r"\s*---\s(?:(?!\n---).)*?^(configs|dataset_info):", re.DOTALL | re.MULTILINE)
_FLAGS_OF_FILES = ("format", "counts", "index", "dtype", *FLAGS)
_FILES_EXAMINED, _NAMES_SHOWN = 1000, 10


def dataset_or_files(arguments: argparse.Namespace) -> Preview:
    """Preview a data set if the paths name one, and otherwise their files."""
    [path, *more] = arguments.paths
    as_files = more or any(vars(arguments)[flag] is not None for flag in _FLAGS_OF_FILES)
    if arguments.config or arguments.split or arguments.revision:
        if as_files:
            raise ValueError(
                "--config, --split and --revision go with one name or folder, and with no flag "
                "that is about files, such as --format"
            )
        return _preview(arguments)
    if as_files or not os.path.isdir(path):
        return (_preview if not as_files and _is_hub_name(path) else preview_of)(arguments)
    is_dataset = _is_dataset(path)
    first, second = (_preview, preview_of) if is_dataset else (preview_of, _preview)
    try:
        return first(arguments)
    except (DataError, ImportError) as error:
        if is_dataset or isinstance(error, SeveralSplits):
            with suppress(ValueError, ImportError):  # the first error fits the folder better
                return second(arguments)
        raise


def _is_hub_name(path: str) -> bool:
    """Whether `path` is like "owner/name", and not like a mistyped path of a local file."""
    is_local = os.path.exists(path.partition("/")[0]) or format_of(path) is not None
    return _HUB_NAME.fullmatch(path) is not None and not is_local


def _is_dataset(folder: str) -> bool:
    """Whether `folder` is from `save_to_disk`, has a card that describes it, or is mostly media."""
    card = os.path.join(folder, "README.md")
    with suppress(OSError), open(card, encoding="utf-8", errors="replace") as file:
        if _CARD.match(file.read(1 << 20)):
            return True
    kinds = [mimetypes.guess_type(file.name)[0] for file in islice(walk(folder), _FILES_EXAMINED)]
    media = sum(str(kind).startswith(("image/", "audio/", "video/")) for kind in kinds)
    return saved.is_saved(folder) or 2 * media > len(kinds)


def _preview(arguments: argparse.Namespace) -> Preview:
    [name] = arguments.paths
    try:
        description = description_of(name, arguments.config, arguments.revision)
    except ConfigError as error:
        if arguments.config:
            raise
        description = description_of(name, error.configs[0], arguments.revision)
    splits = description.splits
    split = arguments.split or ("train" if "train" in splits else next(iter(splits)))
    source = split_source(description, split)
    preview = _first_rows(source, description.locations(split), arguments.n)
    config = f"{description.config!r}, " * (len(description.configs) > 1)
    revision = f", revision={arguments.revision!r}" * bool(arguments.revision)
    return replace(
        preview,
        heading=[
            f"sp.datasets.load({name!r}, {config}split={split!r}{revision})",
            *_contents(description),
        ],
        records=list(map(table_cast(description), preview.records)),
        fields={column: _type_name(one) for column, one in description.features.items()},
    )


def _first_rows(source: Source, locations: list[str], n: int) -> Preview:
    if isinstance(source, Indexed):
        files = files_to_read(locations, (), Store()) if locations else ()
        rows = [source.data[index] for index in range(min(n, len(source.data)))]
        return Preview(source, files, with_noun(len(source.data), "row"), rows)
    if isinstance(source, Files):  # the cache would fetch files to their end
        source = replace(source, data=replace(source.data, store=Store(cache_limit=0)))
    return source_preview(source, n)


def _contents(description: Description) -> list[str]:
    splits = (f"{name} ({with_noun(len(one), 'file')})" for name, one in description.splits.items())
    commit = [f"commit: {description.commit}"] if description.commit else []
    return [*commit, f"configs: {', '.join(description.configs)}", f"splits: {', '.join(splits)}"]


def _type_name(feature: Any) -> str:
    kind = kind_of(feature)
    if kind == "List":
        return f"list of {_type_name(item_of(feature))}"
    if kind == "Struct":
        return "{" + ", ".join(f"{name}: {_type_name(one)}" for name, one in feature.items()) + "}"
    if kind == "ClassLabel":
        names = feature["names"]
        shown = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        return f"int, one of {len(names):,} classes: {shown}"
    return str(feature["dtype"] if kind == "Value" else kind)
