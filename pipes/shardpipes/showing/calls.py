"""One stage as the call that made it, with its paths and the names of its functions."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import Behaviour, SourceTrait
from shardpipes.core.user_code import label
from shardpipes.showing.text import Brief, clipped, printable
from shardpipes.sources.files.parquet import Parquet
from shardpipes.sources.files.source import Files
from shardpipes.sources.files.tokens import Tokens
from shardpipes.sources.memory import Arrays, Indexed
from shardpipes.sources.stream import Stream
from shardpipes.stages.columns.collate import pad_collate

_VALUES = Brief(characters=40, members=6)
_LONGEST_NAME, _LONGEST_PATH, _LONGEST_CALL = 60, 120, 400

_FUNCTION_FIELDS = ("fn", "key_fn", "other_key_fn", "merge_fn", "len_fn", "sort")
# The methods that run as a map or a filter, by the function that they give it.
_METHODS = {
    "json_value": "parse_json_files",
    "looked_up": "zip_with_map",
    "open_lazily": "open_files",
    "routed_to": "demux",
    "rows_to_columns": "rows2columnar",
}


def call_of(stage: Stage) -> str:
    try:
        text = _source_call(stage) if isinstance(stage, Source) else _stage_call(stage)
    except Exception:  # even to ask a user's object for its name runs its code
        text = f"{stage.name}(...)"
    return printable(clipped(text, _LONGEST_CALL))


def _stage_call(stage: Stage) -> str:
    name, words, arguments = stage.name, [], stage.arguments()
    for function in filter(callable, map(vars(stage).get, _FUNCTION_FIELDS)):
        if not _is_internal(function):
            words.append(_name_of(function))
            continue
        name = _METHODS.get(_name_of(function), name)
        held = function.args if isinstance(function, partial) else ()
        own = [_name_of(one) for one in held if callable(one) and not _is_internal(one)]
        words += own or [_name_of(function)] * (name in ("map", "filter"))
    if callable(size := getattr(stage, "size", None)):
        words.append(f"size={_name_of(size)}")
        arguments.pop("size", None)
    if Behaviour.RESAMPLES in stage.traits:
        arguments.pop("weights", None)  # only their hash
    if not getattr(stage, "enabled", True):
        arguments["enabled"] = False
    return _written(name, words, arguments)


def _source_call(source: Source) -> str:
    arguments = source.arguments()
    if isinstance(source, Files):
        arguments.pop("options", None)  # a user's format may hold a key
        words = [_paths(source.data.files)]
    elif isinstance(source, Parquet):
        words = [_paths(source.files)] + ["filters=..."] * (source.filter is not None)
        arguments["columns"] = source.columns and list(source.columns)
    elif isinstance(source, Tokens):
        words = [_paths([part.file for part in source.data.parts])]
    elif isinstance(source, Arrays):
        words = [clipped(", ".join(source.names or map(_name_of, source.arrays)), _LONGEST_PATH)]
    elif isinstance(source, Indexed) and SourceTrait.READS_FILES in source.traits:
        words = [_paths(source.data)]
    elif isinstance(source, Indexed | Stream) and not _is_prebuilt(source):
        words = [_name_of(source.data)]
    else:
        folder = getattr(getattr(source, "data", None), "folder", None)
        words = [_paths([folder]) if folder else source.outline()]
    return _written(source.name, words, arguments)


def _written(name: str, words: list[str], arguments: dict[str, Any]) -> str:
    named = [f"{key}={_VALUES.repr(one)}" for key, one in arguments.items() if one is not None]
    return f"{name}({', '.join(words + named)})"


def _paths(files: Sequence[object]) -> str:
    """`str` of a listed file leaves out the credentials in its URL."""
    first, last = str(files[0]), str(files[-1])
    if os.path.dirname(first) == os.path.dirname(last):
        last = os.path.basename(last)
    first, last = (repr(clipped(one, _LONGEST_PATH)) for one in (first, last))
    return first if len(files) == 1 else f"{len(files):,} files: {first} to {last}"


def _name_of(value: object) -> str:
    return clipped(label("", value)[1:-1], _LONGEST_NAME)


def _is_prebuilt(source: Source) -> bool:
    return type(source).__module__.startswith("shardpipes.datasets.")


def _is_internal(value: Any) -> bool:
    """Whether the library put it there, and not the user."""
    value = getattr(value, "__wrapped__", value)
    while isinstance(value, partial):
        value = value.func
    module = str(getattr(value, "__module__", ""))
    return module.startswith("shardpipes.") and value is not pad_collate
