"""Writing a stage as the call that made it, with its paths and the names of its functions."""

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
from shardpipes.sources.files.tables import Tables
from shardpipes.sources.files.tokens import Tokens
from shardpipes.sources.memory import Arrays, Indexed
from shardpipes.sources.stream import Stream
from shardpipes.stages.columns.pad_collate import pad_collate

_VALUES = Brief(characters=40, members=6)
_LONGEST_NAME, _LONGEST_PATH, _LONGEST_CALL = 60, 120, 400

_FUNCTION_FIELDS = ("fn", "key_fn", "other_key_fn", "merge_fn", "len_fn", "sort")
# Some methods only add a map or a filter with an internal function. This gives the method's name
# for the name of that function.
_METHODS = {
    "json_value": "parse_json_files",
    "looked_up": "zip_with_map",
    "open_lazily": "open_files",
    "routed_to": "demux",
    "rows_to_columns": "rows2columnar",
}


def call_of(stage: Stage) -> str:
    """The stage as a short call, such as "map(tokenize)". This never raises."""
    try:
        text = _source_call(stage) if isinstance(stage, Source) else _stage_call(stage)
    except Exception:  # even asking a user's object for its name runs the user's code
        text = f"{stage.name}(...)"
    return printable(clipped(text, _LONGEST_CALL))


def _stage_call(stage: Stage) -> str:
    name, positional, arguments = stage.name, [], stage.shown_arguments()
    for function in filter(callable, map(vars(stage).get, _FUNCTION_FIELDS)):
        if not _is_internal(function):
            positional.append(_name_of(function))
            continue
        name = _METHODS.get(_name_of(function), name)
        bound = function.args if isinstance(function, partial) else ()
        user_functions = [_name_of(arg) for arg in bound if callable(arg) and not _is_internal(arg)]
        positional += user_functions or [_name_of(function)] * (name in ("map", "filter"))
    for keyword in ("size", "unique"):
        if callable(given := getattr(stage, keyword, None)):
            positional.append(f"{keyword}={_name_of(given)}")
            arguments.pop(keyword, None)
    arguments.pop("sort_key", None)  # It only says that there is one, and the function is shown.
    if Behaviour.RESAMPLES in stage.traits:
        arguments.pop("weights", None)  # the stage's arguments hold only their hash
    if not getattr(stage, "enabled", True):
        arguments["enabled"] = False
    return _format_call(name, positional, arguments)


def _source_call(source: Source) -> str:
    arguments = source.arguments()
    if isinstance(source, Files):
        arguments.pop("options", None)  # the options of a user's format may hold a secret
        positional = [_paths(source.data.files)]
    elif isinstance(source, Tables):
        filters = isinstance(source, Parquet) and source.filter is not None
        positional = [_paths(source.files)] + ["filters=..."] * filters
        arguments["columns"] = source.columns and list(source.columns)
    elif isinstance(source, Tokens):
        positional = [_paths([part.file for part in source.data.parts])]
    elif isinstance(source, Arrays):
        positional = [
            clipped(", ".join(source.names or map(_name_of, source.arrays)), _LONGEST_PATH)
        ]
    elif isinstance(source, Indexed) and SourceTrait.READS_FILES in source.traits:
        positional = [_paths(source.data)]
    elif isinstance(source, Indexed | Stream) and not _is_prebuilt(source):
        positional = [_name_of(source.data)]
    else:
        folder = getattr(getattr(source, "data", None), "folder", None)
        positional = [_paths([folder]) if folder else source.outline()]
    return _format_call(source.name, positional, arguments)


def _format_call(name: str, positional: list[str], arguments: dict[str, Any]) -> str:
    named = [
        f"{key}={_VALUES.repr(value)}" for key, value in arguments.items() if value is not None
    ]
    return f"{name}({', '.join(positional + named)})"


def _paths(files: Sequence[object]) -> str:
    """The first and the last path. `str` of a listed file omits the credentials in its URL."""
    first, last = str(files[0]), str(files[-1])
    if os.path.dirname(first) == os.path.dirname(last):
        last = os.path.basename(last)
    first, last = (repr(clipped(path, _LONGEST_PATH)) for path in (first, last))
    return first if len(files) == 1 else f"{len(files):,} files: {first} to {last}"


def _name_of(value: object) -> str:
    """The name of a function, or of any other value's type."""
    return clipped(label("", value)[1:-1], _LONGEST_NAME)


def _is_prebuilt(source: Source) -> bool:
    return type(source).__module__.startswith("shardpipes.datasets.")


def _is_internal(value: Any) -> bool:
    """Whether a function is one that shardpipes supplied, and not one that the user passed."""
    value = getattr(value, "__wrapped__", value)
    while isinstance(value, partial):
        value = value.func
    module = str(getattr(value, "__module__", ""))
    return module.startswith("shardpipes.") and value is not pad_collate
