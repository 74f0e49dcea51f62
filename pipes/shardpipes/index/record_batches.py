"""The common schema of Arrow IPC files, and where their record batches lie.

An IPC file does not state its row counts, so its headers are walked. The result is kept in the
cache, or in the folder that `shardpipes index` writes (see docs/reference/files.md).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from shardpipes.errors import DataError
from shardpipes.formats import arrow_ipc
from shardpipes.formats.arrow_ipc import Layout, Part
from shardpipes.formats.arrow_types import common_schema, same_names, storable
from shardpipes.index import naming, packs
from shardpipes.index.folder import Manifest, manifest_file
from shardpipes.order.keys import derive
from shardpipes.storage import progress
from shardpipes.storage.cache import build_once, cache_root
from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import File
from shardpipes.storage.store import Store

T = TypeVar("T")

FORMAT = 1
READER = "read_arrow"
_THREADS = 32
_CACHED_BYTES = 64 << 20  # a smaller local file is walked as fast as its layout is loaded


class _Header(msgspec.Struct):
    """The fields that the manifest of any index has."""

    format: int
    reader: str


class _Manifest(Manifest, kw_only=True):
    """The one file of an index of Arrow files. It has no packs, and other readers can refuse it."""

    layouts: dict[str, Layout]  # by `naming.short_names`


class RecordBatches:
    """The parts of a set of Arrow IPC files. `files` and `sizes` give each one's file and rows."""

    def __init__(self, layouts: list[Layout]) -> None:
        self.layouts = layouts
        self.parts: list[Part] = [part for layout in layouts for part in layout.parts]
        self.files = np.repeat(np.arange(len(layouts)), [len(layout.parts) for layout in layouts])
        self.sizes = np.array([part.rows for part in self.parts], np.int64)
        self.data_bytes = sum(part.data_bytes for part in self.parts)


@dataclass(frozen=True, eq=False)
class ArrowFiles:
    """Arrow IPC files, which are examined when that is first needed."""

    files: tuple[File, ...]
    store: Store
    indexed: list[Layout] | None = None  # from `index=`

    @cached_property
    def batches(self) -> RecordBatches:
        return RecordBatches(self.indexed or layouts_of(self.files, self.store))

    @cached_property
    def _schema_messages(self) -> dict[bytes, File]:
        """Each distinct schema, with the first file that has it.

        Files without rows are ignored, as their writer had to guess the types.
        """
        files, layouts = self.files, self.batches.layouts
        used = [index for index, layout in enumerate(layouts) if layout.parts] or [0]
        distinct: dict[bytes, File] = {}

        def read(index: int) -> bytes:
            return arrow_ipc.schema_message(files[index], self.store, layouts[index])

        for index, message in zip(used, _mapped(read, used, files), strict=True):
            distinct.setdefault(message, files[index])
        return distinct

    def schema(self, columns: Sequence[str] | None) -> Any:
        """Return the schema of `columns`, or of all columns, with types that fit every file."""
        messages = self._schema_messages.items()
        schemas = [(arrow_ipc.schema_of(file, message), file) for message, file in messages]
        if not (names := columns or same_names(schemas)):
            raise DataError(f"{schemas[0][1]} has no columns")
        fields = [
            ([field.with_type(storable(field.type)) for field in schema], file)
            for schema, file in schemas
        ]
        return common_schema(fields, names)

    def manifest(self) -> bytes:
        """Return the content of the files' index."""
        named = dict(zip(naming.short_names(self.files), self.batches.layouts, strict=True))
        return packs.dumps(_Manifest(FORMAT, READER, {}, [], [], layouts=named))


def _mapped(
    work: Callable[[Any], T], arguments: Sequence[Any], files: Sequence[File]
) -> Iterator[T]:
    """Map `work` over `arguments`, in threads if the files are remote, and show slow progress."""
    with progress.showing("counting", "file", len(arguments)):
        if any(file.remote for file in files):
            yield from in_threads(progress.counted(work), arguments, _THREADS, 4 * _THREADS)
        else:
            yield from map(progress.counted(work), arguments)


def layouts_of(files: Sequence[File], store: Store) -> list[Layout]:
    """Return each file's layout. A large or remote file is walked once for each machine."""
    return list(_mapped(partial(_cached_layout, store=store), files, files))


def _cached_layout(file: File, store: Store) -> Layout:
    if file.version and (file.remote or file.size >= _CACHED_BYTES):
        name = f"{derive(FORMAT, file.size, packs.version_of(file)):016x}"
        path = cache_root() / "index" / READER / name

        def build(unfinished: Path) -> None:
            unfinished.write_bytes(msgspec.json.encode(arrow_ipc.layout_of(file, store)))

        with suppress(OSError):  # the cache may be full or read-only
            try:
                return msgspec.json.decode(build_once(path, build).read_bytes(), type=Layout)
            except msgspec.DecodeError:
                path.unlink()
    return arrow_ipc.layout_of(file, store)


def stored_layouts(location: Any, files: Sequence[File], store: Store) -> list[Layout]:
    """Return each file's layout from the folder that `index=` names."""
    source, again = manifest_file(location, store), "run `shardpipes index` again"
    with store.open(source) as stream:
        text = stream.read()
    try:
        header = packs.loads(text, _Header)
        known = (header.format, header.reader) == (FORMAT, READER)
        find = naming.finder(packs.loads(text, _Manifest).layouts if known else {})
    except ValueError as error:
        raise DataError(f"{source} is damaged ({error}); {again}") from None
    if header.reader != READER:
        raise DataError(f"{source} was made for {header.reader}, but this is {READER}; {again}")
    if header.format != FORMAT:
        raise DataError(f"{source} has format {header.format}; upgrade shardpipes to read it")
    layouts = []
    for file in files:
        if (layout := find(file)) is None:
            raise DataError(f"{source} lacks {file}; {again}")
        if layout.size != file.size:
            raise DataError(f"{file} has changed since {source} was made; {again}")
        layouts.append(layout)
    return layouts
