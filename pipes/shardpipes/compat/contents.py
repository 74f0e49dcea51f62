"""Reading the content of `(path, file)` items."""

import json
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, cast

import numpy as np

from shardpipes.compat.handles import LazyFile
from shardpipes.errors import DataError
from shardpipes.order.keys import span
from shardpipes.sources.formats.base import MAX_RECORD_BYTES, read_record
from shardpipes.sources.formats.lines import Lines
from shardpipes.sources.formats.tar import Tar, members, split_name
from shardpipes.sources.records import Raw, RecordFiles
from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.cursor import Cursor, State
from shardpipes.stages.run import Run
from shardpipes.storage.compression import damage_errors, decompressed
from shardpipes.storage.paths import File
from shardpipes.storage.store import Store
from shardpipes.storage.urls import public

Item = tuple[str, Any]


def _record_file(path: str, file: LazyFile, format: Any) -> RecordFiles:
    return RecordFiles((File(path, 0, ""),), format, cast(Store, file))


def _parsed(path: str, file: LazyFile, format: Lines) -> Iterator[Any]:
    data = _record_file(path, file, replace(format, encoding=file.text_encoding or format.encoding))
    done = 0
    for chunk in data.scan(0):
        numbers = span(done, done := done + chunk.starts.size)
        yield from data.parse(Raw(chunk.records(slice(None)), np.zeros_like(numbers), numbers))


def lines(
    format: Lines, skip: int, ending: str, decode: bool, with_path: bool, item: Item
) -> Iterator[Any]:
    path, file = item[0], LazyFile.of(item[1])
    as_text = decode or file.text_encoding is not None
    # Latin-1 maps bytes to characters and back, whatever they are.
    parsed = _parsed(path, file, format if as_text else replace(format, encoding="latin-1"))
    for line in islice(parsed, skip, None):
        result = line + ending if as_text else (line + ending).encode("latin-1")
        yield (path, result) if with_path else result


def rows(format: Lines, as_tuple: bool, with_path: bool, item: Item) -> Iterator[Any]:
    for row in _parsed(item[0], LazyFile.of(item[1]), format):
        result = tuple(row) if as_tuple else row
        yield (item[0], result) if with_path else result


def json_value(options: dict[str, Any], item: Item) -> Item:
    path, file = item[0], LazyFile.of(item[1])
    with _naming(path), file.open() as stored:
        data = read_record(decompressed(stored, path))
        recoded = file.text_encoding not in (None, "utf-8")
        return path, json.loads(
            data.decode(str(file.text_encoding)) if recoded else data, **options
        )


def tar_members(item: Item) -> Iterator[Item]:
    path = item[0]
    data = _record_file(path, LazyFile.of(item[1]), Tar(MAX_RECORD_BYTES, by_member=True))
    for chunk in data.scan(0):
        for name, content in chain.from_iterable(map(members, chunk.records(slice(None)))):
            yield _member(path, name, content)


def zip_members(item: Item) -> Iterator[Item]:
    path = item[0]
    with _naming(path), LazyFile.of(item[1]).open() as stored, zipfile.ZipFile(stored) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield _member(path, member.filename, read_record(archive.open(member)))


def _member(archive: str, name: str, content: bytes) -> Item:
    return f"{public(archive)}/{posixpath.normpath(name).lstrip('/')}", LazyFile.of(content)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (ValueError, zipfile.BadZipFile) + damage_errors() as error:  # noqa: RUF005
        raise DataError(f"{public(path)} can't be read: {error}") from error


@dataclass(frozen=True, eq=False)
class WebDataset(Stage):
    """Groups neighbours by key. It reads one item ahead, so its state is from before that one."""

    name = "webdataset"

    @property
    def effect(self) -> Effect:
        # Whole archives may be shuffled and split under it, but not their members.
        below = self.parent
        while below.effect in (Effect.ONE_TO_ONE, Effect.FILTER):
            below = below.parent
        return Effect.EXPAND if below.effect is Effect.EXPAND else Effect.OPAQUE

    def open(self, run: Run, state: State) -> Cursor:
        parent = self.parent.cursor(run, state)
        before, identity = state, (0, 0)

        def samples() -> Iterator[dict[str, Any]]:
            nonlocal before, identity
            sample: dict[str, Any] = {}
            for path, content in parent.items:
                if split := split_name(path):
                    if sample and sample["__key__"] != split[0]:
                        yield sample
                        sample = {}
                    sample |= {"__key__": split[0], path[len(split[0]) :]: content}
                    identity = parent.sample() if run.identified else identity
                before = parent.state() if run.tracked else None
            if sample:
                yield sample

        return Cursor(samples(), lambda: before, lambda: identity)
