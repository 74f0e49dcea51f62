"""The features that a data set's files show, where its card declares none.

The beginning of the first file is copied to a temporary folder, for `datasets` to judge. It judges
by the same beginning when it loads the whole data set.
"""

import io
import json
import tarfile
import tempfile
from collections import deque
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shardpipes.core.arrow import arrow_module, retyped
from shardpipes.datasets.hub.csv_rows import INDEX
from shardpipes.datasets.hub.description import Description
from shardpipes.datasets.hub.errors import unsupported
from shardpipes.datasets.hub.features import Features, holds
from shardpipes.datasets.hub.opening import record_files, record_format
from shardpipes.datasets.hub.record_formats import UNPARSED_MEMBERS, extension_of
from shardpipes.formats import parquet
from shardpipes.formats.files import RecordFiles
from shardpipes.formats.tar import regular_files
from shardpipes.sources.files.choosing import files_to_read
from shardpipes.storage.store import Store

# How much `datasets` judges by.
_JSON_BYTES, _CSV_ROWS, _TAR_SAMPLES = 10 << 20, 10_000, 5
_MOST_BYTES = 64 << 20


def record_features(datasets: Any, description: Description) -> Features:
    """Return the features of JSON, CSV, text or tar files."""
    if description.format == "text":
        return {"text": {"dtype": "string", "_type": "Value"}}
    format, store = record_format(description), Store(cache_limit=0)
    write = {"json": _json_sample, "csv": _csv_sample, "webdataset": _tar_sample}
    splits = list(description.splits)
    for split in reversed(splits) if description.format == "webdataset" else splits:
        for location in description.locations(split):
            with tempfile.TemporaryDirectory() as folder:
                data = record_files([location], format, store)
                if options := write[description.format](data, description, Path(folder)):
                    try:
                        features = _features_in(datasets, Path(folder), options)
                    except Exception:
                        deque(_first_rows(data), 0)  # A bad record raises with its file and line.
                        raise
                    _check_columns(description, data, features)
                    return features
    return {}


def _features_in(datasets: Any, folder: Path, options: dict[str, Any]) -> Features:
    card = json.dumps({"configs": [{"config_name": "default", **options}]})
    (folder / "README.md").write_text(f"---\n{card}\n---\n")
    builder = datasets.load_dataset_builder(str(folder), cache_dir=str(folder / ".cache"))
    rows = builder.as_streaming_dataset("train")
    features = rows.features
    if features is None:
        table = next(iter(rows.with_format("arrow").iter(1 << 30)))
        features = datasets.Features.from_arrow_schema(table.schema)
    return dict(features.to_dict())


def _check_columns(description: Description, data: RecordFiles, features: Features) -> None:
    """Raise if `datasets` makes other rows of JSON than the stored ones, as of agents' traces."""
    if description.format == "json" and not next(data.items(0)).keys() <= features.keys():
        raise unsupported(description.name, "JSON records that `datasets` rearranges")


def _first_rows(data: RecordFiles) -> Iterator[Any]:
    """Yield rows of the only file, at least as many as a sample has."""
    rows = data.items(0)
    return (next(rows) for _ in takewhile(lambda one: one[0] < _MOST_BYTES, _records(data)))


def _records(data: RecordFiles) -> Iterator[tuple[int, bytes]]:
    """Yield each record of the only file, after the offset at which it ends."""
    for chunk in data.scan(0):
        yield from zip(
            (chunk.ends + chunk.offset).tolist(), chunk.records(slice(None)), strict=True
        )


def _json_sample(data: RecordFiles, description: Description, folder: Path) -> dict[str, Any]:
    """Write the first records into `folder`, and return their config. It is empty if none exist."""
    lines = []
    for end, record in _records(data):
        line = record.removeprefix(b"\xef\xbb\xbf").translate(None, b"\r\n").strip()
        lines.append(line if line.startswith(b"{") else b'{"text": %b}' % line)
        if end >= _JSON_BYTES:
            break
    (folder / "rows.jsonl").write_bytes(b"\n".join(lines))
    return {"data_files": "rows.jsonl"} if lines else {}


def _csv_sample(data: RecordFiles, description: Description, folder: Path) -> dict[str, Any]:
    stop = 0
    for stop, _ in islice(_records(data), _CSV_ROWS):
        if stop >= _MOST_BYTES:
            break
    with data.reading(0) as read, (folder / "rows.csv").open("wb") as out:
        while more := read(stop - out.tell()):
            out.write(more)
    options = {key: value for key, value in description.options.items() if "encoding" not in key}
    if INDEX not in data.layout(0).names:
        options["index_col"] = False  # or a comma at the end of each row would shift the columns
    return {"data_files": "rows.csv", **options} if stop else {}


def _tar_sample(data: RecordFiles, description: Description, folder: Path) -> dict[str, Any]:
    samples = [record for _, record in islice(_records(data), _TAR_SAMPLES)]
    stream = io.BytesIO(b"".join(samples) + bytes(1024))
    with tarfile.open(folder / "rows.tar", "w") as archive:
        for name, _, size in regular_files(stream):
            if extension_of(name) not in UNPARSED_MEMBERS:
                member = tarfile.TarInfo(name)
                member.size = size
                archive.addfile(member, stream)
        return {"data_files": "rows.tar"} if archive.getmembers() else {}


def with_stored_types(datasets: Any, description: Description) -> Description:
    """Add the features of Parquet or Arrow files if none are declared, and the columns to cast."""
    firsts = [
        description.locations(split)[0] for split, paths in description.splits.items() if paths
    ]
    schemas = [_schema(description.format, location) for location in firsts]
    features = description.features
    if schemas and not features:
        features = datasets.Features.from_arrow_schema(schemas[0]).to_dict()
    if columns := description.options.get("columns"):
        features = {name: features[name] for name in columns if name in features}
    wanted = datasets.Features.from_dict(features).arrow_schema
    stored = [{field.name: _as_python(field.type) for field in schema} for schema in schemas]
    casts = [
        field.name
        for field in wanted
        if holds(features[field.name], "Json")
        or any(types.get(field.name) != _as_python(field.type) for types in stored)
    ]
    return replace(description, features=features, casts=casts)


def _schema(format: str, location: str) -> Any:
    store = Store()
    [file] = files_to_read([location], (), store)
    if format == "parquet":
        return parquet.opened(file, store).parquet.schema_arrow
    ipc = arrow_module("ipc")
    with parquet.errors_naming(file), store.open_ranges(file) as stream:
        has_footer = stream.read(6) == b"ARROW1"
        stream.seek(0)
        return (ipc.open_file if has_footer else ipc.open_stream)(stream).schema


def _as_python(arrow_type: Any) -> str:
    """Return a text that is equal for Arrow types whose values are the same in Python."""

    def widened(leaf: Any) -> Any:
        if hasattr(leaf, "storage_type"):
            return retyped(leaf.storage_type, widened)
        return arrow_module().int64() if arrow_module().types.is_integer(leaf) else leaf

    return str(retyped(arrow_type, widened)).replace("large_", "")
