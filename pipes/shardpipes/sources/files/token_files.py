"""Listing the files of `read_tokens`, and finding and checking the layout of each."""

import hashlib
import os
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardpipes.errors import DataError
from shardpipes.formats import megatron, tokens
from shardpipes.formats.files import fingerprint
from shardpipes.formats.table import SELF_COUNTING
from shardpipes.formats.tokens import TokenFile
from shardpipes.sources.files.choosing import files_to_read
from shardpipes.storage import progress
from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import File
from shardpipes.storage.paths import Paths
from shardpipes.storage.sidecar import find_sidecar
from shardpipes.storage.store import Store

REMOTE_THREADS = 64

_SUFFIXES, _INDEX = SELF_COUNTING["tokens"].suffixes, ".idx"
_READ_SEPARATELY = "Read each kind by itself, and join the pipes with concat."


class TokenFiles(NamedTuple):
    """Files of one type of token, which are read as if laid end to end."""

    parts: tuple[TokenFile, ...]
    store: Store
    fingerprint: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.parts[0].dtype


def token_files(paths: Paths, dtype: np.dtype[Any] | None, store: Store) -> TokenFiles:
    """List the token files and read their headers. Raise if they can't be read together."""
    listed = files_to_read(paths, (*_SUFFIXES, _INDEX), store)
    files = tuple(file for file in listed if not file.name.endswith(_INDEX))
    indexes = {_stem(file): file for file in listed if file.name.endswith(_INDEX)}
    for stem in sorted(indexes.keys() - map(_stem, files)):
        if megatron.header_of(indexes[stem], store.fetch):
            raise DataError(f"{indexes[stem]} is listed without the .bin that has its tokens")
    if not files:
        raise DataError("the paths name only .idx files, and no tokens")

    examine = progress.counted(partial(_examine, indexes, dtype, store))
    remote = any(file.remote for file in files)
    results = in_threads(examine, files, REMOTE_THREADS, 4096) if remote else map(examine, files)
    with progress.showing("counting", "file", len(files)):
        parts, digests = zip(*results, strict=True)
    _check_alike(parts)
    heads = hashlib.blake2b(b"".join(digests), digest_size=8).hexdigest()
    return TokenFiles(parts, store, f"{fingerprint(files)}, {parts[0].dtype.name} #{heads}")


def _stem(file: File) -> str:
    return os.path.splitext(str(file))[0]


def _examine(
    indexes: dict[str, File], dtype: np.dtype[Any] | None, store: Store, file: File
) -> tuple[TokenFile, bytes]:
    """Return a file's layout, and a hash of its first bytes.

    The hash goes into the fingerprint, as shards of other data often have the same name and size.
    """
    head = store.fetch(file, 0, min(file.size, tokens.HEAD_BYTES))
    part = tokens.by_header(file, head)
    if part is None and file.name.endswith(".bin"):
        index = indexes.get(_stem(file)) or find_sidecar(file, _INDEX, store.storage_options or {})
        part = megatron.by_index(file, index, store.fetch) if index else None
    part = part or tokens.raw(file, dtype)
    if dtype is not None and dtype != part.dtype and dtype.name != part.dtype.name:
        raise DataError(f"{file} holds {part.dtype.name}, not {dtype.name}; leave dtype= out")
    if (first := head[part.offset :]) == bytes(len(first)):
        part = part._replace(starts_with_zeros=True)
    return part, hashlib.blake2b(head, digest_size=8).digest()


def _check_alike(parts: tuple[TokenFile, ...]) -> None:
    """Raise if a file differs in kind from the others, as any file would pass for raw tokens."""
    first = parts[0]
    raw = [part.file for part in parts if not (part.offset or part.boundaries)]
    if any(part.file.name.lower().endswith(_SUFFIXES) for part in parts):
        for file in raw:
            if not file.name.lower().endswith(_SUFFIXES):
                raise DataError(f"{file} is not named as the token files are; leave it out")
    if 0 < len(raw) < len(parts):
        raise DataError(
            f"{raw[0]} is cut off, or of another kind: unlike other files, it has no header and no "
            f".idx. {_READ_SEPARATELY}"
        )
    tokenizers = {part.tokenizer: part.file for part in reversed(parts) if part.tokenizer}
    if len(tokenizers) > 1:
        (other, other_file), (one, one_file) = list(tokenizers.items())[:2]
        raise DataError(
            f"{one_file} was written with the tokenizer {one}, but {other_file} with {other}, so "
            "one id could stand for two tokens. Read only one tokenizer's shards, or write the "
            "others anew."
        )
    for part in parts:
        if part.dtype != first.dtype:
            raise DataError(
                f"{first.file} holds {first.dtype}, but {part.file} holds {part.dtype}. "
                + _READ_SEPARATELY
            )
