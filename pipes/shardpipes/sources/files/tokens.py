"""The source over token files. Each sample is a window of consecutive tokens.

The files are read as if laid end to end. A window belongs to the file in which it starts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from shardpipes import checks
from shardpipes.core import buffers
from shardpipes.core.places import in_files
from shardpipes.core.run import Run
from shardpipes.core.stage import Source
from shardpipes.core.traits import Behaviour, SourceTrait, Traits
from shardpipes.core.view import Arrangement, Shortcuts, View
from shardpipes.errors import DataError
from shardpipes.formats.tokens import Bitmap, DocumentStarts, token_type
from shardpipes.formats.zeroed_tokens import EndCheck
from shardpipes.order.keys import Positions, span
from shardpipes.order.routing import edges_of
from shardpipes.sources.files.token_files import REMOTE_THREADS, TokenFiles, token_files
from shardpipes.sources.files.windows import WindowReader, Windows
from shardpipes.storage.daemon_pool import in_threads
from shardpipes.storage.files import File
from shardpipes.storage.paths import Paths
from shardpipes.storage.store import Store

_MOST_CHECKED_AT_START = 1000  # files

_FIELDS = "input_ids", "position_ids"
_TOKENS_AT_ONCE = 1 << 14  # the tokens that are made into rows together


@dataclass(frozen=True, eq=False)
class Tokens(Source):
    """The source of `read_tokens`. Local and remote files are read in the same order."""

    data: TokenFiles
    length: int
    overlap: int
    positions: bool

    name = "read_tokens"

    @classmethod
    def checked(
        cls, paths: Paths, length: Any, dtype: Any, overlap: Any, positions: Any, store: Store
    ) -> "Tokens":
        """Check the arguments of `read_tokens`, examine the files, and return the source."""
        length, overlap = checks.integer("length", length), checks.integer("overlap", overlap, 0)
        if overlap >= length:
            raise ValueError(f"overlap must be less than length={length}, not {overlap}")
        positions = checks.flag("positions", positions)
        data = token_files(paths, None if dtype is None else token_type(dtype), store)
        for part in data.parts:
            if positions and part.boundaries is None:
                raise DataError(
                    f"positions=True needs to know where documents start, which {part.file} does "
                    "not say. Shards from sp.write do, and Megatron's with their .idx."
                )
        if (total := sum(part.tokens for part in data.parts)) < length:
            raise DataError(
                f"the files hold {total} tokens, too few for one window of length={length}; "
                f"the first is {data.parts[0].file}"
            )
        _check_ends(data, length, positions)
        return cls((), data, length, overlap, positions)

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, SourceTrait.HAS_PARTS, SourceTrait.READS_FILES}

    def arguments(self) -> dict[str, Any]:
        return {"length": self.length, "overlap": self.overlap or None}

    def outline(self) -> str:
        return self.data.fingerprint

    def files_read(self, *, expanded: bool) -> tuple[Sequence[File], Store]:
        return self._files, self.data.store

    @cached_property
    def _files(self) -> list[File]:
        return [part.file for part in self.data.parts]

    def column_types(self) -> dict[Any, Any]:
        return dict.fromkeys(_FIELDS if self.positions else [None], f"int64[{self.length}] on cpu")

    def open_view(self, run: Run) -> View:
        reader = WindowReader(self.data, self.length, self._step, self.positions)
        # Split by file only on request, as an unshuffled order would then depend on the layout.
        arrangement = Arrangement(self._sizes, lanes="per consumer" if run.by == "file" else None)
        view = View(
            int(self._sizes.sum()),
            partial(self._take, reader),
            arrangement=arrangement,
            shortcuts=Shortcuts(partial(_gather, reader)),
        )
        return in_files(view, lambda part, at: f"window {at} of {self.data.parts[part].file}")

    @property
    def _step(self) -> int:
        return self.length - self.overlap

    @cached_property
    def _sizes(self) -> Positions:
        """How many windows start in each file."""
        edges = edges_of(np.array([part.tokens for part in self.data.parts]))
        windows = max((int(edges[-1]) - self.overlap) // self._step, 0)
        return np.diff(np.minimum(-(-edges // self._step), windows))

    def _take(self, reader: WindowReader, windows: Positions) -> Iterator[Any]:
        starts = np.arange(0, windows.size, max(_TOKENS_AT_ONCE // self.length, 1))
        batches = reader.batches(windows, np.append(starts, windows.size))
        return chain.from_iterable(map(_rows, batches))


def _check_ends(data: TokenFiles, length: int, positions: bool) -> None:
    """Raise if a file ends in zeros.

    That takes a read of each file. So if they are remote or many, `WindowReader` examines one only
    when it reads a zero token there. That would not reveal zeros in a bitmap of document starts.
    """
    check = EndCheck(data.parts, data.store.fetch, length, positions)
    remote = []
    for file, part in enumerate(data.parts):
        is_cheap = len(data.parts) <= _MOST_CHECKED_AT_START and not part.file.remote
        if is_cheap or (positions and isinstance(part.boundaries, Bitmap)):
            if part.file.remote:
                remote.append(file)
            else:
                check(file)
    list(in_threads(check, remote, REMOTE_THREADS, 4096))


def _rows(windows: Windows) -> list[Any]:
    """Return a row for each window. Each has its own memory, as a buffer or a cache may keep it."""
    rows = [row.astype(np.int64) for row in windows.tokens]
    if windows.marks is None:
        return rows
    position_ids = map(
        np.copy, _position_ids(windows.marks, np.empty(windows.marks.shape, np.int64))
    )
    return [dict(zip(_FIELDS, row, strict=True)) for row in zip(rows, position_ids, strict=True)]


def _gather(reader: WindowReader, windows: Positions, sizes: list[int]) -> Iterator[Any]:
    return map(_collated, reader.batches(windows, edges_of(np.array(sizes))))


def _collated(windows: Windows) -> Any:
    """Return the windows as one batch, as `default_collate` would make it from their rows."""
    ids = _int64_like(windows.tokens)
    np.copyto(ids.numpy(), windows.tokens, "unsafe")
    if windows.marks is None:
        return ids
    _position_ids(windows.marks, (position_ids := _int64_like(windows.marks)).numpy())
    return dict(zip(_FIELDS, (ids, position_ids), strict=True))


def _int64_like(array: Any) -> torch.Tensor:
    pooled = buffers.empty(array.shape, torch.int64, 8 * array.size)
    return torch.from_numpy(np.empty(array.shape, np.int64)) if pooled is None else pooled


def _position_ids(marks: DocumentStarts, out: Positions) -> Positions:
    """Fill `out` with position ids, which restart at 0 in each document and in each row."""
    marks[:, 0] = True
    starts, length = np.flatnonzero(marks), marks.shape[1]
    latest = (starts % length).repeat(np.diff(starts, append=marks.size))
    np.subtract(span(0, length), latest.reshape(marks.shape), out=out)
    return out
