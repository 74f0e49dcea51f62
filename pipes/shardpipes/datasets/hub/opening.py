"""The source for a split of each format of files."""

from typing import Any

from shardpipes import readers
from shardpipes.core.graph import sources
from shardpipes.core.stage import Source
from shardpipes.datasets.hub import csv_rows
from shardpipes.datasets.hub.casts import Cast
from shardpipes.datasets.hub.description import Description
from shardpipes.datasets.hub.downloads import DownloadedFiles
from shardpipes.datasets.hub.errors import unsupported
from shardpipes.datasets.hub.features import MEDIA, Features
from shardpipes.datasets.hub.record_formats import JsonRows, TarRows, TextRows
from shardpipes.formats.base import MAX_RECORD_BYTES, Format
from shardpipes.formats.files import RecordFiles
from shardpipes.sources.files import opening
from shardpipes.sources.files.choosing import files_to_read
from shardpipes.sources.files.source import Access, Files
from shardpipes.sources.files.uncounted import UncountedFiles
from shardpipes.storage.compression import compressed
from shardpipes.storage.store import Store

TABLES = ("parquet", "arrow")
MEDIA_FOLDERS = ("imagefolder", "audiofolder", "videofolder", "pdffolder")
# The formats that are read, with the options of a card that each obeys.
_OPTIONS: dict[str, tuple[str, ...]] = {
    "parquet": ("columns", "filters"),
    "arrow": (),
    "json": ("field", "encoding", "encoding_errors"),
    "csv": csv_rows.OPTIONS,
    "text": ("sample_by", "keep_linebreaks", "encoding", "encoding_errors"),
    "webdataset": (),
    **dict.fromkeys(MEDIA_FOLDERS, ("drop_labels", "drop_metadata", "metadata_filenames")),
}
# These options change no row.
_TUNING = (
    *("batch_size", "block_size", "chunksize", "decode_num_threads", "engine", "float_precision"),
    *("memory_map", "use_threads", "verbose"),
)


def checked_options(name: str, format: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that decide the rows. Raise for a format or option that is not read."""
    if format not in _OPTIONS:
        raise unsupported(name, f"files in the format {format!r}")
    deciding = {option: value for option, value in options.items() if option not in _TUNING}
    if others := sorted(deciding.keys() - _OPTIONS[format]):
        raise unsupported(name, f"a card that sets {others[0]}={options[others[0]]!r}")
    return deciding


def file_source(description: Description, split: str) -> Source:
    """Return the source over a split of a data set that is not a folder of media."""
    options, locations = description.options, description.locations(split)
    if description.format == "parquet":
        pipe = readers.read_parquet(locations, partitioning=None, **options)
        return sources(pipe._graph)[0]
    if description.format == "arrow":
        return sources(readers.read_arrow(locations)._graph)[0]
    data = record_files(locations, record_format(description), Store())
    small = sum(file.size for file in data.files) <= opening.MOST_INDEXED_BYTES
    if not small or any(compressed(file.name) for file in data.files):
        return UncountedFiles((), data, Access.UNCOUNTED)
    if not data.remote:
        return Files((), data, Access.INDEXED)
    names = description.name, description.config, split
    return DownloadedFiles((), data, Access.INDEXED, split=names)


def record_files(locations: list[str], format: Format, store: Store) -> RecordFiles:
    """Look up the sizes of the files at `locations`."""
    return RecordFiles(files_to_read(locations, (), store), format, store)


def record_format(description: Description) -> Format:
    """Return the format that gives the rows of JSON, CSV, text or tar files."""
    options, features = description.options, description.features
    if description.format == "webdataset":
        media = tuple(column for kind in MEDIA for column in description.columns_of(kind))
        return TarRows(
            MAX_RECORD_BYTES, columns=tuple(features), media=media, cast=Cast.of(features)
        )
    try:
        return text_format(description.format, options, features)
    except (ValueError, TypeError, AttributeError) as error:
        raise unsupported(
            description.name, f"a card with the options {options} ({error})"
        ) from None


def text_format(format: str, options: dict[str, Any], features: Features) -> Format:
    """Return the format "csv", "json" or "text", with the options of a card."""
    if format == "csv":
        return csv_rows.CsvRows.of(options, features)
    shared = MAX_RECORD_BYTES, options.get("encoding", "utf-8")
    errors, cast = options.get("encoding_errors", "strict"), Cast.of(features)
    if format == "json":
        return JsonRows(*shared, options.get("field"), cast, errors=errors)
    sample_by, keeps = options.get("sample_by", "line"), options.get("keep_linebreaks", False)
    if sample_by not in ("line", "paragraph", "document"):
        raise ValueError("sample_by is unknown")
    return TextRows(*shared, sample_by, keeps, next(iter(features), "text"), cast, errors=errors)
