"""Recognising the folder of a Delta, Iceberg or Hudi table.

Such a table keeps the files of its earlier versions, and only its records say which are live. Its
folder is read only if the records show that every file is.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from shardpipes.errors import DataError
from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import HUDI_PREFIX, File, Folder
from shardpipes.storage.listing import files_below, with_sizes
from shardpipes.storage.local import walk
from shardpipes.storage.store import Store
from shardpipes.storage.urls import is_url, redacted

_DELTA_LOG = re.compile(r"(.*)/_delta_log/[^/]+")
_DELTA_COMMIT = re.compile(r"\d+\.json")
_ICEBERG_METADATA = re.compile(r"(.*)/metadata/v?(\d+)[^/]*\.metadata\.json(\.gz)?")
# The look-behinds keep a host or a bucket from being taken for such a folder.
_PARTITIONS = re.compile(r"(?<!/)(/[^/=]+=[^/]*)+$")
_DATA_FOLDER = re.compile(r"(?<!/)/data$")
_THREADS = 16


def check_live(folder: Folder, store: Store) -> None:
    """Raise if `folder` holds a table, or a partition of one, with rows that may not be live."""
    delta: dict[str, list[File]] = {}
    iceberg: dict[str, list[tuple[int, File]]] = {}
    for file in (*folder.others, *_records_above(folder, store)):
        if f"/{HUDI_PREFIX}" in file.url[len(folder.url) :]:
            raise _error(folder, "a Hudi", "Export its live rows with Hudi's own reader.")
        if match := _DELTA_LOG.fullmatch(file.url):
            delta.setdefault(match[1], []).append(file)
        elif match := _ICEBERG_METADATA.fullmatch(file.url):
            iceberg.setdefault(match[1], []).append((int(match[2]), file))
    for table, log in delta.items():
        read = {file.name for file in folder.data if file.url.startswith(f"{table}/")}
        if read and not read <= _delta_files(log, store):
            raise _error(
                folder,
                "a Delta",
                "Give the reader the live files: deltalake.DeltaTable("
                f"{redacted(table)!r}).file_uris(). If the table has deletion vectors, those still "
                "hold deleted rows, so export its rows with deltalake.",
            )
    for table, versions in iceberg.items():
        _, latest = max(versions, key=lambda version: version[0])
        is_whole = len(folder.url) <= len(f"{table}/data")
        files = folder.data if is_whole else _files_below(f"{table}/data", store)
        count = sum(file.url.startswith(f"{table}/") for file in files)
        if count and count != _iceberg_count(latest, store):
            raise _error(
                folder,
                "an Iceberg",
                "Give the reader the live files: [task.file.file_path for task in pyiceberg.table."
                f"StaticTable.from_metadata({str(latest)!r}).scan().plan_files()]. If a task has "
                "delete_files, its file still holds deleted rows, so export with pyiceberg.",
            )


def _error(folder: Folder, kind: str, remedy: str) -> DataError:
    return DataError(
        f"{folder} has files of {kind} table, which may hold deleted rows and old versions of "
        f"rows. {remedy} To read every file, use the glob "
        f"{folder.glob(folder.pattern_of(folder.data))}."
    )


def _records_above(folder: Folder, store: Store) -> Iterator[File]:
    """Yield the records of a table whose partition, or whose `data` folder, is `folder`."""
    # On the Hub, most data sets have a `data` folder, and the look would only cost time.
    if folder.data[0].url.endswith(".parquet") and not folder.url.startswith("hf://"):
        if (top := _PARTITIONS.sub("", folder.url)) != folder.url:
            yield from _files_below(f"{top}/_delta_log", store)
        if _DATA_FOLDER.search(top):
            yield from _files_below(f"{top.removesuffix('data')}metadata", store)


def _files_below(url: str, store: Store) -> list[File]:
    """Return the files below a folder, or none if it is absent or may not be listed."""
    with suppress(DataError):
        return files_below(url, store.storage_options or {}) if is_url(url) else list(walk(url))
    return []


def _content(file: File, store: Store) -> bytes:
    [file] = with_sizes([file], store.storage_options or {})
    return store.fetch(file, 0, file.size)


def _delta_files(log: list[File], store: Store) -> set[str]:
    """Return the names of the files that a Delta log shows to be live in all their rows.

    Checkpoints are not read, so a file is left out if the commit that added it has expired.
    """
    commits = sorted((file for file in log if _DELTA_COMMIT.fullmatch(file.name)), key=str)
    live: set[str] = set()
    try:
        for text in in_threads(lambda file: _content(file, store), commits, _THREADS, _THREADS):
            for action in map(json.loads, filter(bytes.strip, text.splitlines())):
                if change := action.get("add") or action.get("remove"):
                    name = os.path.basename(unquote(change["path"]))
                    if action.get("add") and not change.get("deletionVector"):
                        live.add(name)
                    else:
                        live.discard(name)
    except (json.JSONDecodeError, AttributeError, KeyError):
        return set()
    return live


def _iceberg_count(metadata: File, store: Store) -> int | None:
    """Count an Iceberg table's live files. Return None if unknown, or if they hold deleted rows."""
    text = _content(metadata, store)
    with suppress(ValueError, KeyError, TypeError):
        table = json.loads(text)
        summaries = {one["snapshot-id"]: one["summary"] for one in table["snapshots"]}
        summary = summaries[table["current-snapshot-id"]]
        return None if int(summary["total-delete-files"]) else int(summary["total-data-files"])
    return None
