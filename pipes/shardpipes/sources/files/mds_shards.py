"""Finding MDS shards through the `index.json` files that list them.

Parallel writers each fill a subfolder with an index of its own, and `merge_index` adds one above
them all. So an index stands for its whole folder, and those below it are ignored.
"""

import glob
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

import msgspec

from shardpipes.errors import DataError
from shardpipes.formats.mds import Mds, Shard
from shardpipes.formats.mds_values import Column, sample_decoder
from shardpipes.index.counts import Counts, FileCount
from shardpipes.index.folder import is_index_file
from shardpipes.sources.files import splits
from shardpipes.storage.compression import strip_compression
from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import File, Folder, is_companion
from shardpipes.storage.hub.addresses import address_of
from shardpipes.storage.paths import Paths, expand, names_of
from shardpipes.storage.sidecar import find_file
from shardpipes.storage.store import Store
from shardpipes.storage.urls import is_url, is_web, redacted, without_query

T = TypeVar("T")

_INDEX = "index.json"
_THREADS = 64
_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class _Stored(msgspec.Struct):
    """One form of a shard, compressed or not."""

    basename: str
    bytes: int
    hashes: dict[str, str] = {}


class _Entry(msgspec.Struct):
    """A shard's entry in an index. MosaicML's other formats lack the lists of columns."""

    format: str
    samples: _Size
    raw_data: _Stored
    zip_data: _Stored | None = None
    column_names: list[str] = []
    column_encodings: list[str] = []
    column_sizes: list[_Size | None] = []


class _Index(msgspec.Struct):
    """The content of `index.json`."""

    version: int
    shards: list[_Entry]


class _Listed(NamedTuple):
    """A shard, the index that lists it, and the size of each form, the preferred first."""

    shard: Shard
    origin: File
    forms: dict[str, int]

    @property
    def key(self) -> str:
        """What identifies the shard in any form."""
        return _key_of(next(iter(self.forms)))


def _key_of(url: str) -> str:
    return strip_compression(unquote(without_query(url)) if is_web(url) else url)


# Returns the shards of the index at a URL, by their keys. There are none if it is missing.
_ListedIn = Callable[[str], dict[str, _Listed]]


def find_shards(
    paths: Paths, format: Mds, store: Store, *, all_splits: bool = False, decodes: bool = True
) -> tuple[tuple[File, ...], Mds]:
    """Return the shards that `paths` stand for, and `format` with their descriptions.

    With `all_splits`, a folder may hold several splits. If it `decodes`, the encodings are checked.
    """
    options = store.storage_options or {}

    @cache
    def listed_in(url: str) -> dict[str, _Listed]:
        index = find_file(url, options)
        return {one.key: one for one in (_read(index, store) if index else ())}

    def distinct(location: str) -> dict[str, _Listed]:
        # A glob may match both levels of indexes, or an index and its shards.
        found: dict[str, _Listed] = {}
        for one in _in_location(location, store, listed_in, all_splits):
            found.setdefault(one.key, one)
        return found

    locations = names_of(paths, store.storage_options or {})
    listed: dict[str, _Listed] = {}
    for found in _mapped(distinct, locations, locations):
        for key in sorted(found.keys() & listed.keys()):
            raise DataError(f"{redacted(key)} is listed twice, which would repeat its samples")
        listed |= found
    if not listed:
        raise DataError(f"the paths name no MDS shard, and no {_INDEX} that lists one")
    for one in listed.values() if decodes else ():
        one.shard.new_hash()  # raises if its library is missing
        try:
            sample_decoder(one.shard.columns, format.columns)
        except ValueError as error:
            raise DataError(f"{one.origin}: {error}") from None
    files = _files_of(list(listed.values()), store)
    store.keep_copies(files)
    shards = {file.url: one.shard for file, one in zip(files, listed.values(), strict=True)}
    return files, replace(format, shards=shards)


def stated_counts(files: tuple[File, ...], format: Mds) -> Counts:
    """Return the counts that the indexes state."""
    shards = [format.shards[file.url] for file in files]
    return Counts(files, [FileCount(one.size, one.samples, one.size) for one in shards], _INDEX)


def _mapped(work: Callable[[Any], T], arguments: list[Any], urls: Iterable[str]) -> Iterator[T]:
    """Map `work`, in threads if it asks for `urls` one by one. The Hub's come from one listing."""
    remote = list(filter(is_url, urls))
    if not remote or any(map(address_of, remote)):
        return map(work, arguments)
    return in_threads(work, arguments, _THREADS, _THREADS)


def _in_location(
    location: str, store: Store, listed_in: _ListedIn, all_splits: bool
) -> Iterator[_Listed]:
    """Yield the shards of one folder, index, shard or glob."""
    options = store.storage_options or {}
    # The index is asked for by name, as a web server need not list its folders.
    if _may_be_folder(location) and (index := find_file(_below(location, _INDEX), options)):
        files: Sequence[File] = [index]
    else:
        suffixes, choose = (*Mds.suffixes, _INDEX), partial(_top_indexes, all_splits=all_splits)
        files = expand(location, storage_options=options, suffixes=suffixes, choose=choose)
        store.prefetch(file for file in files if file.name == _INDEX)
    for file in files:
        if file.name == _INDEX:
            yield from _read(file, store)
        elif not (is_companion(file) or is_index_file(file)):
            yield _named(file, listed_in)


def _may_be_folder(url: str) -> bool:
    if not is_url(url):
        return os.path.isdir(url)
    path = without_query(url)
    is_pattern = "*" in path if is_web(url) else glob.has_magic(path)
    return not (is_pattern or strip_compression(path).endswith((*Mds.suffixes, _INDEX)))


def _below(folder: str, path: str, up: int = 0) -> str:
    """Return the URL of `path` in `folder`, or in the folder that is `up` levels above it."""
    if not is_url(folder):
        return os.path.abspath(os.path.join(folder, *[os.pardir] * up, path))
    plain = without_query(folder)
    home = plain.rstrip("/").rsplit("/", min(up, plain.rstrip("/").count("/") - 2))[0]
    return f"{home}/{quote(path) if is_web(folder) else path}{folder[len(plain) :]}"


def _top_indexes(folder: Folder, all_splits: bool) -> list[File]:
    """Return the indexes below `folder` that have no other above them."""
    indexes = {
        folder.path_of(file)[: -len(_INDEX)]: file for file in folder.data if file.name == _INDEX
    }

    def homes_above(path: str) -> list[str]:
        starts = (path[:end] for end in range(len(path)) if not end or path[end - 1] == "/")
        return [start for start in starts if start in indexes]

    shards = [file for file in folder.data if not file.name.endswith(_INDEX)]
    for file in shards:
        if not homes_above(folder.path_of(file)):
            raise _unlisted_error(file)
    if not all_splits:
        splits.check_one_split(folder._replace(data=shards))
    return [file for home, file in indexes.items() if not homes_above(home)]


def _named(file: File, listed_in: _ListedIn) -> _Listed:
    """Look up a shard that the paths name, in the index of its folder or of the one above."""
    for up in (1, 2):
        if one := listed_in(_below(file.url, _INDEX, up)).get(_key_of(file.url)):
            for url, size in one.forms.items():
                if File(url, size, "").name == file.name:
                    return one._replace(forms={file.url: size})
    raise _unlisted_error(file)


def _unlisted_error(file: File) -> DataError:
    return DataError(
        f"no {_INDEX} lists {file}. Either it is no MDS shard, or its writer, which adds the "
        "index last, has not finished"
    )


def _read(index: File, store: Store) -> Iterator[_Listed]:
    """Yield the shards that an index lists."""
    with store.open(index) as stream:
        text = stream.read()
    try:
        content = msgspec.json.decode(text, type=_Index)
    except (msgspec.DecodeError, ValueError) as error:
        raise DataError(f"{index} is damaged, or no index of MDS shards: {error}") from None
    if content.version != 2:
        raise DataError(f"{index} has version {content.version}, but only 2 can be read")
    shared: dict[tuple[Column, ...], tuple[Column, ...]] = {}
    for entry in content.shards:
        if entry.format != "mds":
            raise DataError(
                f"{index} lists shards in the format {entry.format!r}, not 'mds'. Give "
                "sp.read_jsonl or sp.read_csv a glob of those shards"
            )
        lists = entry.column_names, entry.column_encodings, entry.column_sizes
        if {len(one) for one in lists} != {len(entry.column_names)} or not entry.column_names:
            raise DataError(
                f"{index} is damaged: the columns of {entry.raw_data.basename} don't fit"
            )
        columns = tuple(map(Column, *lists))
        # StreamingDataset unpacks shards in place, and may delete the compressed ones.
        forms = {}
        for stored in filter(None, (entry.zip_data, entry.raw_data)):
            path = stored.basename.replace("\\", "/")
            if path.startswith("/") or ".." in path.split("/"):
                raise DataError(f"{index} lists {stored.basename!r}, which is outside its folder")
            forms[_below(index.url, path, 1)] = stored.bytes
        raw = entry.raw_data
        shard = Shard(entry.samples, raw.bytes, raw.hashes, shared.setdefault(columns, columns))
        yield _Listed(shard, index, forms)


def _files_of(listed: list[_Listed], store: Store) -> tuple[File, ...]:
    """Find each shard's file, and check its size."""
    options = store.storage_options or {}
    remote = [url for url in (next(iter(one.forms)) for one in listed) if is_url(url)]
    try:  # This lists a bucket's folder once, in place of a request for each shard.
        known = (
            {file.url: file for file in expand(remote, storage_options=options)} if remote else {}
        )
    except DataError:
        known = {}

    def file_of(one: _Listed) -> File:
        for url, size in one.forms.items():
            if file := known.get(url) or find_file(url, options):
                if file.size != size:
                    raise DataError(
                        f"{file} is cut off or has changed: it has {file.size} bytes, but "
                        f"{one.origin} says {size}"
                    )
                return file
        raise DataError(
            f"{one.origin} lists the shard {redacted(next(iter(one.forms)))}, which is missing"
        )

    return tuple(_mapped(file_of, listed, {*remote} - known.keys()))
