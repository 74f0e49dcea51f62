"""Iterating the members of tar, zip and rar archives as `(name, file)`.

`place.carry` says which member is next, as `SeekingReplay` describes. In a tar it is the offset at
which the member before it ends, and in other archives it is the member's number.
"""

import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

from shardpipes import checks
from shardpipes.datapipes.files.handles import LazyFile, naming
from shardpipes.datapipes.files.inner import inner_stream
from shardpipes.formats.tar import regular_files
from shardpipes.formats.tar_headers import BLOCK
from shardpipes.stages.replay import SeekingReplay
from shardpipes.storage.compression import unpacked

Members = Iterator[tuple[str, LazyFile]]

# A larger member is not held in memory, but found again in the archive when it is read.
HELD_BYTES = 256 << 20


def in_tar(path: str, file: LazyFile, place: SeekingReplay) -> Members:
    with naming(path), file.stored() as stored, unpacked(stored) as stream:
        stream.seek(offset := place.carry or 0)
        found = regular_files(stream, offset)
        while member := next(found, None):
            (name, start, size), place.carry = member, offset
            if size > HELD_BYTES:
                yield name, LazyFile(partial(inner_stream, path, file, unpacked, start, size))
            elif len(content := stream.read(size)) == size:
                yield name, LazyFile.of(content)
            if place.carry == offset:
                offset = start + size + -size % BLOCK
            else:
                stream.seek(offset := place.carry)
                found = regular_files(stream, offset)


def in_zip(path: str, file: LazyFile, place: SeekingReplay) -> Members:
    return _in_zip_like(zipfile.ZipFile, (), path, file, place)


def in_rar(path: str, file: LazyFile, place: SeekingReplay) -> Members:
    rarfile = checks.optional_module("rarfile", "rar")
    # Without errors="strict", rarfile treats damage as the end of the archive.
    strict = partial(rarfile.RarFile, errors="strict")
    return _in_zip_like(strict, (rarfile.Error,), path, file, place)


def _in_zip_like(
    archive_type: Any,
    errors: tuple[type[Exception], ...],
    path: str,
    file: LazyFile,
    place: SeekingReplay,
) -> Members:
    """Iterate an archive with `ZipFile`'s interface. `errors` are what it raises for damage."""
    with naming(path, *errors), file.stored() as stored, archive_type(stored) as archive:
        listed, number = archive.infolist(), place.carry or 0
        while number < len(listed):
            member, place.carry = listed[number], number
            if member.file_size > HELD_BYTES:
                enter = partial(_open_member, archive_type, number)
                opener = partial(inner_stream, path, file, enter, errors=errors)
                yield member.filename, LazyFile(opener)
            elif not member.is_dir():
                yield member.filename, LazyFile.of(archive.read(member))
            number = number + 1 if place.carry == number else place.carry


def _open_member(archive_type: Any, number: int, stored: BinaryIO) -> Any:
    """Open the archive's member with this number."""
    archive = archive_type(stored)
    return archive.open(archive.infolist()[number])
